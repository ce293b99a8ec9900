"""Works out what holds a run up."""

import functools
from collections.abc import Hashable
from dataclasses import replace

from shoal._util.words import first_few, time_span

from ..records.state import STARTING, STOPPED_STATES, Call, Process, Stack, State, names
from .kinds import KINDS, Verdict
from .pace import QUIET_SECONDS, Pace, is_in_use, quiet_seconds
from .serving import Serving
from .waits import Wait, WaitGraph
from .wording import are, at, awaited_in, capital, grouped, is_doing, out_of_reach, resuming, whereabouts

_COLLECTIVES_FILE = "torch/distributed/distributed_c10d.py"
_PAIRED = {"send", "recv", "send_object_list", "recv_object_list", "batch_isend_irecv"}
_MOST_WAITS = 6  # of a deadlock
_MANY_PLACES = 8  # at which, if none has most ranks, no rank is the odd one


def verdict_of(state: State, subject: int | None = None) -> Verdict:
    """`subject` is the call whose delay is to be explained. By default, the most telling delay of any."""
    if state.condition in ("ended", "lost"):
        return _of_ended_run(state)
    if state.driver.condition == "stopped":
        return _of_driver(state)
    return _of_calls(state, subject) or _of_driver(state)


def _of_ended_run(state: State) -> Verdict:
    text = f"The run {state.ending or 'was cut off with its agent, as by SIGKILL to the whole job'}"
    text += f" with {state.error}" if state.error else "."
    if death := next(iter(state.lasting_deaths), None):
        story = death.detail.partition("\n")[0]
        return Verdict(
            "died", f"{death.label} {story} {'That ended the run.' if story in text else text}", [death]
        )
    if stall := _of_calls(state, None):
        return Verdict(
            stall.kind, f"{text.rstrip('.')}. At the end: {stall.text}", stall.suspects, stall.call
        )
    replaced = [worker for worker in state.workers.values() if worker.phase == "dead"]
    deaths = f"{names(replaced)} had died, and been restarted." if replaced else "No worker died."
    return Verdict("ended", f"{text.rstrip('.')}. {deaths}")


def _of_driver(state: State) -> Verdict:
    driver = state.driver
    if driver.condition == "stopped":
        return Verdict(
            "stopped", f"The driver is stopped, as by Ctrl-Z. Continue it: kill -CONT {driver.pid}", [driver]
        )
    busy = [worker for worker in state.latest if worker.open_calls and not worker.has_ended]
    if state.pools or state.queues:
        is_moving = any(map(Pace(state).is_moving, state.latest)) or quiet_seconds(driver) < QUIET_SECONDS
        if (busy and is_moving) or any(map(is_in_use, state.queues)):
            return Verdict("progressing", "Work is moving, and no pool or queue holds it up.")
        if busy and not driver.waiting_for:
            return Verdict("driver", f"No call has ended lately. {capital(is_doing([driver]))}.", [driver])
    if busy or driver.waiting_for:
        return Verdict("progressing", "Calls are starting and finishing; none has been running for long.")
    return Verdict("driver", f"No worker is in a call. {capital(is_doing([driver]))}.", [driver])


def _of_calls(state: State, subject: int | None) -> Verdict | None:
    graph, asked = WaitGraph(state), state.calls.get(subject or 0)
    calls = graph.holding_up(asked) if asked else list(state.calls.values())
    serving = Serving(state, graph, is_asked=asked is not None)
    distinct = _without_repeats(state, calls)
    of_calls = filter(None, (_of_call(state, call) for call in distinct))
    verdicts = [
        _of_cycle(state, graph.cycle_from(distinct)),
        *(verdict for verdict in of_calls if not serving.is_routine(verdict)),
        *serving.verdicts(calls),
    ]
    return min(filter(None, verdicts), key=lambda verdict: KINDS.index(verdict.kind), default=None)


def _without_repeats(state: State, calls: list[Call]) -> list[Call]:
    """Of calls that are alike and only queued on the same ranks, the first says all."""
    running = {worker.call for worker in state.workers.values()}
    first: dict[Hashable, Call] = {}
    for call in calls:
        is_queued = call.missing[1:2] and not (call.id in running or call.push or state.has_made_calls(call))
        likeness = tuple(call.missing), tuple(call.behind), call.method, call.stream, call.is_async
        first.setdefault(likeness if is_queued else call, call)
    return list(first.values())


def _of_cycle(state: State, cycle: list[Wait]) -> Verdict | None:
    if not cycle:
        return None
    steps = []
    for wait, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
        awaited, other = wait.awaited, following.process
        if awaited.queue:
            what = (
                f"{awaited_in(state, awaited)}, which {other.label} {'fills' if awaited.count else 'empties'}"
            )
        elif state.pool_awaited_by(awaited):
            what = awaited_in(state, awaited)
        else:
            runner = other.label if other.id in awaited.missing or awaited.behind else None
            what = f"{awaited.method}() on {runner}" if runner else awaited_in(state, awaited)
        steps.append(f"{wait.process.label}{_inside(wait)} waits for {what}")
    suspects = list(dict.fromkeys(wait.process for wait in cycle))
    return Verdict(
        "deadlock",
        f"Deadlock: {'; '.join(first_few(steps, _MOST_WAITS))}. {_way_out(state, cycle)}",
        suspects,
        cycle[0].inside,
    )


def _inside(wait: Wait) -> str:
    if wait.inside and wait.inside.push:
        return f", in a hook of {wait.inside.method}(),"
    method = wait.inside.method if wait.inside else wait.process.method * bool(wait.process.waiting_for)
    return f", in {method}()," if method else ""


def _way_out(state: State, cycle: list[Wait]) -> str:
    if any(wait.inside and wait.inside.push for wait in cycle):
        return (
            "A push keeps its ranks until it is over, so its before= and after= cannot wait for the source."
        )
    if pool := next(filter(None, (state.pool_awaited_by(wait.awaited) for wait in cycle)), None):
        return (
            f"Each member of pool '{pool.name}' that could take the call is waiting too. "
            "Call another pool, or make the waiting method async and raise limit=."
        )
    if any(wait.awaited.queue for wait in cycle):
        return "Wait at the queue in an async method, so that other calls still run, or change its limits."
    return "A worker runs one plain method at a time: make one of these async, and await the call."


def _of_call(state: State, call: Call) -> Verdict | None:
    missing = state.among(call.missing)
    if silent := [worker for worker in missing if worker.is_silent]:
        text = f"{call.title}, waits for {names(silent)} {out_of_reach(silent)}."
        suspects = [worker for worker in silent if not worker.behind]
        return Verdict("silent-host", f"{text} That host is frozen, overloaded or cut off.", suspects, call)
    if paused := [w for w in missing if w.at_breakpoint and w.process_state not in STOPPED_STATES]:
        return Verdict(
            "breakpoint", f"{are(paused)} at a breakpoint. Run: shoal attach {state.run}", paused, call
        )
    if stopped := [worker for worker in missing if worker.process_state in STOPPED_STATES]:
        text = f"{are(stopped)} stopped, by SIGSTOP or a debugger, so {call.title}, cannot finish."
        return Verdict("stopped", f"{text} {resuming(stopped)}", stopped, call)

    if fetching := [worker for worker in missing if worker.is_fetching]:
        text = f"{are(fetching)} waiting for a value from another host, in order to run {call.title}."
        return Verdict("fetching", f"{text} `shoal check` measures the links.", fetching, call)

    # Ranks that are at an earlier call, or wait for another, are explained by that call.
    inside = [worker for worker in missing if worker.call == call.id and state.is_steady(worker)]
    if joined := [worker for worker in inside if collective_of(worker)]:
        return _of_collective(state, call, joined)
    if hogs := [worker for worker in inside if worker.hogs_gil]:
        return Verdict(
            "gil", f"{is_doing(hogs)}, in native code, and {call.title}, cannot finish.", hogs, call
        )
    if starting := [worker for worker in missing if worker.phase in STARTING]:
        if leaving := [worker for worker in state.outgoing if worker.mesh == starting[0].mesh]:
            text = f"{is_doing(leaving)}, in {leaving[0].detail}, and a restart waits for that to end."
            return Verdict("starting", text, leaving, call)
        slowest = min(
            grouped(starting, lambda worker: worker.phase), key=lambda g: STARTING.index(g[0].phase)
        )
        return Verdict(
            "starting", f"{is_doing(slowest)}, for {time_span(slowest[0].seconds)}.", slowest, call
        )
    if deaf := [worker for worker in missing if worker.phase == "idle" and _ignores(state, worker, call)]:
        text = f"{is_doing(deaf)}, outside any call, and {call.title}, cannot start."
        return Verdict(
            "unresponsive", f"{text} Look at its background tasks, threads and signal handlers.", deaf, call
        )
    working = [worker for worker in inside if worker.waiting_for not in state.calls]
    if not working:
        # An async actor shows only one of its open calls.
        awaiting = [
            replace(worker, method=call.method)
            for worker in missing
            if worker.tasks and worker.call != call.id and worker.awaits_in(call.method)
        ]
        return Verdict("busy", f"{is_doing(awaiting)}, in {call.title}.", (), call) if awaiting else None
    odd, *others = grouped(working, whereabouts)
    took = time_span(max(worker.call_seconds for worker in odd))
    if len(others) >= _MANY_PLACES and len(others[-1]) * 2 < len(working):
        text = f"{names(working)} are at {len(others) + 1:,} different places, {took} into {call.title}."
        return Verdict("busy", text, (), call)
    if len(odd) < len(call.finished) + sum(map(len, others)):
        text = f"{is_doing(odd)}, unlike the other ranks, {took} into {call.title}."
        return Verdict("straggler", text, odd, call)
    most = others[-1] if others else odd
    text = f"{is_doing(most)}, {took} into {call.title}."
    if (gone := state.among(call.finished)) and _may_wait_for_peers(most[0]):
        doubt = "If that line waits for a collective, as backward() does under DDP or FSDP, look at"
        return Verdict("busy", f"{text} {doubt} {names(gone)}, which finished.", gone, call)
    return Verdict("busy", text, (), call)


def _may_wait_for_peers(worker: Process) -> bool:
    """Somewhere in torch, or on a handle such as that of an asynchronous collective."""
    if worker.condition != "blocked" or not worker.stack:
        return False
    innermost = worker.stack[0]
    return "/torch/" in innermost.file or ".wait(" in innermost.source


def _ignores(state: State, worker: Process, call: Call) -> bool:
    """Whether the call was next in that idle worker's queue all through the examination."""
    is_examined = worker.cores is not None and worker.seconds >= state.examined_seconds
    return is_examined and not call.behind and state.next_call_on(worker) is call


def _of_collective(state: State, call: Call, joined: list[Process]) -> Verdict:
    *fewer, most = grouped(joined, _collective_key)
    verb = "wait" if most[1:] else "waits"
    waiting = f"the {collective_of(most[0])}() that {names(most)} {verb} in{at(most[0])}"
    if gone := state.among(call.finished):
        if call.failed:
            text = f"{names(gone)} failed in {call.title}, and will never join {waiting}. Restart the mesh."
            return Verdict("abandoned", text, gone, call)
        text = f"{names(gone)} finished {call.title}, and skipped {waiting}."
        return Verdict("skipped-collective", text, gone, call)
    there = set(joined)
    if absent := [worker for worker in state.among(call.missing) if worker not in there]:
        late = grouped(absent, whereabouts)[0]
        kind = "gil" if late[0].hogs_gil else "late-for-collective"
        return Verdict(
            kind, f"{is_doing(late)}, and {'have' if late[1:] else 'has'} not reached {waiting}.", late, call
        )
    if fewer:
        places = [
            f"{names(group)} in {collective_of(group[0])}(){at(group[0])}" for group in [*fewer[:3], most]
        ]
        text = f"Ranks are in different collectives: {'; '.join(places)}."
        return Verdict("different-collectives", text, [worker for group in fewer for worker in group], call)
    text = f"Every rank of {call.title}, is in {collective_of(most[0])}(){at(most[0])}."
    return Verdict(
        "in-collective", f"{text} Look for a member outside this call, or at the network.", (), call
    )


def collective_of(process: Process) -> str:
    """The outermost, since one such as all_gather_object is made of others."""
    return _collective_in(process.stack)


@functools.lru_cache(64)
def _collective_in(stack: Stack) -> str:
    return next((frame.function for frame in reversed(stack) if frame.file.endswith(_COLLECTIVES_FILE)), "")


def _collective_key(process: Process) -> Hashable:
    name = collective_of(process)
    return name if name in _PAIRED else (name, process.place)
