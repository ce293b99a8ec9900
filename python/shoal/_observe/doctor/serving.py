"""What holds up the calls that go to pools and queues."""

from collections.abc import Iterator, Sequence

from shoal._util.words import byte_size, counted, first_few, time_span

from ..records.serving import Member, Pool, Queue
from ..records.state import STARTING, Call, Process, State, names
from .kinds import Verdict
from .members import trouble_of
from .pace import QUIET_SECONDS, Pace, is_flowing
from .waits import WaitGraph
from .wording import are, at, awaited_in, capital, grouped, is_doing, whereabouts

_MOST_GROUPS = 3


class Serving:
    def __init__(self, state: State, graph: WaitGraph, *, is_asked: bool) -> None:
        """If it `is_asked` about a call, it explains even a wait that is in the ordinary run of things."""
        self._state, self._graph, self._is_asked = state, graph, is_asked
        self._pace = Pace(state)

    def verdicts(self, calls: list[Call]) -> Iterator[Verdict | None]:
        state = self._state
        awaited = {state.pool_awaited_by(call) for call in calls if not call.key_holder}
        involved = {worker for call in calls for worker in [call.key_holder, *call.missing]}
        for pool in state.pools:
            troubles = (
                trouble_of(state, self._pace, pool, member)
                for member in pool.members
                if not self._is_asked or pool in awaited or involved.intersection(member.workers)
            )
            yield from map(_as_one, grouped(filter(None, troubles), lambda trouble: trouble.kind))
        explained, held_key = set(), None
        for call in calls:
            if not self._is_asked and call.seconds < QUIET_SECONDS:
                continue
            if call.pool and call.failed and call.missing:
                yield self._of_failed(call)
            elif (place := (call.queue, bool(call.count), call.pool, call.key_holder)) in explained:
                continue
            elif waited_at := state.pool_awaited_by(call):
                explained.add(place)
                if not call.key_holder:
                    yield self._of_pool(waited_at, call)
                elif not held_key:  # of a kind, only the first verdict counts
                    yield (held_key := self._of_key(call))
            elif queue := state.queue_of(call):
                explained.add(place)
                yield self._of_queue(queue, call)

    def is_routine(self, verdict: Verdict) -> bool:
        """Whether it only describes work that an asynchronous loop has under way at any moment."""
        state, call = self._state, verdict.call
        if self._is_asked or not call or not (state.pools or state.queues):
            return False
        if verdict.kind == "starting":
            pools = set(map(state.pool_of, verdict.suspects))
            return all(pool and pool.members_in("serving") for pool in pools) and self._pace.is_run_moving
        if verdict.kind not in ("busy", "straggler"):
            return False
        if call.is_async:
            return self._pace.is_run_moving
        return all(map(self._pace.is_moving, state.among(call.missing)))

    def _of_failed(self, call: Call) -> Verdict | None:
        left = self._state.among(call.missing)
        if not left or any(map(self._pace.is_moving, left)):
            return None
        gone = self._state.among(call.finished)
        how = f"has failed, and {names(gone)} left it" if gone else "was cancelled"
        text = f"{call.title}, {how}, but {are(left)} still in it{at(left[0])}, and so taken from the pool."
        return Verdict("abandoned", f"{text} A deadline= would have that member replaced.", left, call)

    def _of_key(self, call: Call) -> Verdict | None:
        member = self._state.member_of(call.key_holder)
        workers = self._state.among(member.workers) if member else []
        if not member or not workers or self._is_usual(workers):
            return None
        others = f" So do {member.waiting - 1:,} more calls." if member.waiting > 1 else ""
        text = f"{call.title}, waits for {names(workers)}, which holds its key {call.key}.{others}"
        return Verdict("key-held", f"{text} {capital(self._doings(workers))}.", workers, call)

    def _of_pool(self, pool: Pool, call: Call) -> Verdict | None:
        waiting = f"{counted(pool.waiting, 'call')} {'waits' if pool.waiting == 1 else 'wait'}"
        if serving := self._workers_of(pool.members_in("serving")):
            if self._is_usual(serving):
                return None
            text = f"{waiting} for pool '{pool.name}', where no member has room: {self._doings(serving)}."
            return Verdict("pool-full", text, (), call)
        text = f"{waiting} for pool '{pool.name}', where no member serves yet"
        if unfed := self._workers_of(pool.members_in("awaiting-weights")):
            text += f": {are(unfed)} waiting for weights. Look at the source of its pushes."
            return Verdict("awaiting-weights", text, unfed, call)
        starting = self._workers_of(pool.members_in("starting"))
        return Verdict(
            "starting", f"{text}{f': {self._doings(starting)}' if starting else ''}.", starting, call
        )

    def _of_queue(self, queue: Queue, call: Call) -> Verdict | None:
        state, is_take = self._state, bool(call.count)
        end, role, verb = (queue.puts, "producer", "put") if is_take else (queue.takes, "taker", "taken")
        users = state.users_of(end)
        living = [user for user in users if not user.has_ended]
        if not self._is_asked and (living or not end.origins):
            # Those that have no call may be given one by any process.
            is_idle = not any(user.open_calls for user in living)
            if is_flowing(end) or self._is_usual(living) or (is_idle and self._pace.is_run_moving):
                return None
        waiter = state.process(call.caller)
        text = f"{capital(waiter.label) if waiter else 'A worker'} has waited {time_span(call.seconds)}"
        if is_take:
            text += (
                f" for {counted(call.count, 'item')} from queue '{queue.name}', which has {queue.items:,}."
            )
        else:
            held = f"{counted(queue.items, 'item')} and {byte_size(queue.bytes)}"
            text += f" to put into queue '{queue.name}', which is full with {held}."
        if living:
            last = (
                f"The last was {verb} {time_span(end.since_last)} ago"
                if end.items
                else f"None was {verb} yet"
            )
            text += f" {last}. Its {role}s: {self._doings(living)}."
        elif end.origins:
            text += f" No {role} is left{f': {names(users)} ended' if users else ''}."
            text += " Start another, or close() the queue."
        else:
            text += f" Nothing has ever been {verb}, so no {role} is known."
        return Verdict("starved" if is_take else "queue-full", text, living or users, call)

    def _is_usual(self, processes: Sequence[Process]) -> bool:
        return not self._is_asked and any(map(self._pace.is_moving, processes))

    def _workers_of(self, members: list[Member]) -> list[Process]:
        return self._state.among(worker for member in members for worker in member.workers)

    def _doings(self, processes: Sequence[Process]) -> str:
        groups = grouped(processes, lambda one: (one.mesh, one.phase, one.method, whereabouts(one)))
        return "; ".join(first_few([self._doing(group) for group in reversed(groups)], _MOST_GROUPS))

    def _doing(self, group: Sequence[Process]) -> str:
        first = group[0]
        if waits := self._graph.waits_of(first):
            return f"{are(group)} waiting for {awaited_in(self._state, waits[0].awaited)}{at(first)}"
        if first.phase in STARTING or not first.id:
            return is_doing(group)
        if first.open_calls:
            return f"{is_doing(group)}, {time_span(first.call_seconds)} into {first.method}()"
        return f"{are(group)} in no call{at(first) if first.tasks else ''}"


def _as_one(troubles: list[Verdict]) -> Verdict:
    """Of members that have the same kind."""
    first, others = troubles[0], [worker for trouble in troubles[1:] for worker in trouble.suspects]
    text = f"{first.text} (The same goes for {names(others)}.)" if others else first.text
    return Verdict(first.kind, text, [*first.suspects, *others], first.call)
