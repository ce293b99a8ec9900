"""Who waits for whom, through meshes, pools, queues and pushes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from ..records.serving import Member, Pool, QueueEnd
from ..records.state import Call, Process, Stack, State, only_waits, users_frames
from .pace import QUIET_SECONDS

# A task whose innermost frame is one of these waits for other tasks or futures, and for nothing of its own.
_JOINS = ("wait", "_wait", "wait_for", "_wait_for_one", "__aexit__", "_aexit")
_JOINING_FILES = ("/asyncio/tasks.py", "/asyncio/taskgroups.py")


class Wait(NamedTuple):
    process: Process
    inside: Call | None
    awaited: Call


_Node: TypeAlias = Call | Wait | Pool | Member | QueueEnd | Process
_Needs: TypeAlias = list[list[_Node]]  # it goes on only after one of each list has


class WaitGraph:
    """It leaves out a wait that it is unsure of, so that a cycle in it is a deadlock."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._needs_of = functools.cache(self._find_needs)
        self._pool_of = {member: pool for pool in state.pools for member in pool.members}
        self._blocked = functools.cache(self._find_blocked)
        self._push_on = functools.cache(self._find_push)
        self._made_by: dict[int, list[Call]] = {}
        for call in state.calls.values():
            self._made_by.setdefault(call.caller, []).append(call)
        # The other workers wait for nothing here, however many calls they have.
        self._may_wait = {worker.id for worker in state.workers.values() if worker.waiting_for}
        self._may_wait.update(self._made_by, *(call.missing for call in state.calls.values() if call.push))

    def holding_up(self, subject: Call) -> list[Call]:
        """The call, and every call that it may wait for, however indirectly. Oldest first."""
        found = _reachable([subject], self._next_to)
        return [call for call in self._state.calls.values() if call in found]

    def cycle_from(self, calls: list[Call]) -> list[Wait]:
        """Waits of which each is for the next, and the last for the first."""
        stuck = self._stuck_among(
            _reachable(calls, lambda node: (other for some in self._needs_of(node) for other in some))
        )

        def cause_of(node: _Node) -> _Node | None:
            return next((some[0] for some in self._needs_of(node) if stuck.issuperset(some)), None)

        path: dict[_Node, int] = {}
        node: _Node | None = next((call for call in calls if call in stuck), None)
        while node and node not in path:
            path[node] = len(path)
            node = cause_of(node)
        return [step for step in list(path)[path[node] :] if isinstance(step, Wait)] if node else []

    def waits_of(self, process: Process) -> list[Wait]:
        """Empty if it has anything else to do."""
        if blocked := self._blocked(process):
            return [blocked]
        if not _only_awaits(process, [task for task in process.tasks if users_frames(task)]):
            return []
        made = self._made_by.get(process.id, ())
        return [Wait(process, self._state.calls.get(call.parent), call) for call in made]

    @functools.cached_property
    def _calls_on(self) -> dict[int, list[Call]]:
        calls: defaultdict[int, list[Call]] = defaultdict(list)
        for call in self._state.calls.values():
            for worker in call.missing:
                calls[worker].append(call)
        return calls

    def _stuck_among(self, nodes: set[_Node]) -> set[_Node]:
        """Frees those that need nothing, and then each whose needs those meet."""
        unmet = {node: set(range(len(self._needs_of(node)))) for node in nodes}
        needed_by: defaultdict[_Node, list[tuple[_Node, int]]] = defaultdict(list)
        for node in nodes:
            for place, some in enumerate(self._needs_of(node)):
                for other in some:
                    needed_by[other].append((node, place))
        free = [node for node in nodes if not unmet[node]]
        while free:
            for node, place in needed_by.pop(free.pop(), ()):
                if place in unmet[node]:
                    unmet[node].remove(place)
                    free += [] if unmet[node] else [node]
        return {node for node in nodes if unmet[node]}

    def _next_to(self, node: _Node) -> Iterator[_Node]:
        yield from (other for some in self._needs_of(node) for other in some)
        if isinstance(node, Call):
            calls = self._state.calls
            for worker in self._state.among(node.missing):
                is_ahead = worker.open_calls and not worker.awaits_in(node.method)
                ids = worker.waiting_for, worker.call if is_ahead else 0
                yield from (calls[other] for other in ids if other in calls)
        elif isinstance(node, QueueEnd):
            yield from self._state.users_of(node)
        elif isinstance(node, Pool):
            yield from node.members
        elif isinstance(node, Member):
            yield from self._state.among(node.workers)
        elif isinstance(node, Process):
            yield from self._calls_on.get(node.id, ())

    def _find_needs(self, node: _Node) -> _Needs:
        needs: Iterable[Iterable[_Node]]
        match node:
            case Wait():
                needs = [[node.awaited]]
            case Call():
                needs = self._needs_of_call(node)
            case Pool():
                needs = [] if node.starting else [node.members_in("serving")]
            case Member():
                needs = self._needs_of_member(node)
            case QueueEnd():
                needs = [self._possible_users(node)] if node.since_last >= QUIET_SECONDS else []
            case Process():
                has_threads = any(map(users_frames, node.threads[1:]))
                needs = [] if has_threads else [self.waits_of(node)]
        return [some for some in map(list, needs) if some]

    def _needs_of_call(self, call: Call) -> Iterator[Iterable[_Node]]:
        state = self._state
        yield from ([state.calls[ahead]] for ahead in call.behind if ahead in state.calls)
        for worker in state.among(filter(self._may_wait.__contains__, call.missing)):
            yield self._needs_on(worker, call)
        if end := state.other_end_of(call):
            yield [end]
        if pool := state.pool_awaited_by(call):
            yield [state.member_of(call.key_holder) or pool]

    def _needs_on(self, worker: Process, call: Call) -> Iterable[_Node]:
        if blocked := self._blocked(worker):
            return [blocked]
        push = self._push_on(worker)
        if push and push is not call and not call.is_async:
            return [push]
        if push is call:
            methods = {other.method for other in self._calls_on[worker.id] if other.is_async}
            tasks = [
                task
                for task in worker.tasks
                if (frames := users_frames(task)) and methods.isdisjoint(frame.function for frame in frames)
            ]
        else:
            tasks = worker.tasks_in(call.method) if call.is_async else []
        if not _only_awaits(worker, tasks):
            return []
        # A call that a method makes from another task has no parent.
        made = self._made_by.get(worker.id, [])
        its = [one for one in made if one.parent == call.id] or [one for one in made if not one.parent]
        return [Wait(worker, call, child) for child in its]

    def _needs_of_member(self, member: Member) -> Iterator[Iterable[_Node]]:
        for worker in self._state.among(member.workers):
            if obstacle := self._blocked(worker) or self._push_on(worker):
                yield [obstacle]
        if 0 < self._pool_of[member].limit <= member.running:
            yield [call for worker in member.workers for call in self._calls_on.get(worker, ()) if call.pool]

    def _possible_users(self, end: QueueEnd) -> list[Process]:
        """Others may yet use it for the first time: any worker, or once one has, the rest of its mesh."""
        known = self._state.users_of(end)
        meshes = {user.mesh for user in known if user.id}
        others = [
            worker
            for worker in self._state.latest
            if (worker.mesh in meshes or not meshes) and not worker.has_ended and _has_work(worker)
        ]
        users = [user for user in known if not user.has_ended]
        if not known:
            # Those that wait at the queue themselves are starved by whoever should have come.
            others = [worker for worker in others if not self._waits_only_at(worker, end)]
            users = [self._state.driver] if others else []
        return list(dict.fromkeys([*others, *users]))

    def _waits_only_at(self, worker: Process, end: QueueEnd) -> bool:
        waits = self.waits_of(worker)
        return bool(waits) and all(self._state.other_end_of(wait.awaited) is end for wait in waits)

    def _find_blocked(self, process: Process) -> Wait | None:
        """The wait of its main thread."""
        calls = self._state.calls
        if process.waiting_for in calls and (not process.id or self._state.is_steady(process)):
            return Wait(process, calls.get(process.call), calls[process.waiting_for])
        return None

    def _find_push(self, worker: Process) -> Call | None:
        pushes = (call for call in self._calls_on.get(worker.id, ()) if call.push)
        begun = {one["id"] for one in worker.open if one["seconds"] >= self._state.examined_seconds}
        return next((push for push in pushes if push.id in begun), None)


def _reachable(starts: Iterable[_Node], next_to: Callable[[_Node], Iterable[_Node]]) -> set[_Node]:
    found = set(starts)
    left = list(found)
    while left:
        new = set(next_to(left.pop())) - found
        found |= new
        left += new
    return found


def _has_work(worker: Process) -> bool:
    return bool(worker.open_calls) or any(map(users_frames, [*worker.tasks, *worker.threads]))


def _only_awaits(process: Process, tasks: list[Stack]) -> bool:
    """Whether there are such tasks, and nothing suggests that they wait for anything but calls."""
    if not tasks or process.condition != "blocked" or not only_waits(process.main_stack):
        return False
    return not any(map(users_frames, process.threads[1:])) and all(
        task[0].owner == "user" or (task[0].function in _JOINS and task[0].file.endswith(_JOINING_FILES))
        for task in tasks
    )
