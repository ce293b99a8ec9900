"""Works out what holds a run up."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from shoal._util.words import time_span

from ..records.state import STARTING, Call, Process, State, call_name, names

T = TypeVar("T")

# From the most telling to the least.
KINDS = (
    "died",
    "silent-host",
    "deadlock",
    "breakpoint",
    "stopped",
    "abandoned",
    "skipped-collective",
    "different-collectives",
    "fetching",
    "gil",
    "unresponsive",
    "late-for-collective",
    "straggler",
    "starting",
    "in-collective",
    "busy",
    "driver",
    "progressing",
    "ended",
)
_COLLECTIVES_FILE = "torch/distributed/distributed_c10d.py"
_PAIRED = {"send", "recv", "send_object_list", "recv_object_list", "batch_isend_irecv"}


@dataclass(frozen=True)
class Verdict:
    kind: str
    text: str
    suspects: Sequence[Process] = ()
    call: Call | None = None


def verdict_of(state: State, subject: int | None = None) -> Verdict:
    """`subject` is the call whose delay is to be explained. By default, the most telling delay of any."""
    if state.condition in ("ended", "lost"):
        return _of_ended_run(state)
    if state.driver.condition == "stopped":
        return _of_driver(state)
    return _of_calls(state, subject) or _of_driver(state)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The smallest group first."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return sorted(groups.values(), key=len)


def whereabouts(process: Process) -> Hashable:
    """Equal for ranks that do the same. Ranks that compute are caught at different lines of it."""
    if process.condition == "computing":
        return process.condition, tuple(frame.function for frame in process.stack if frame.owner == "user")
    return process.condition, process.stack


def _of_ended_run(state: State) -> Verdict:
    text = f"The run {state.ending or 'was cut off with its agent, as by SIGKILL to the whole job'}"
    text += f" with {state.error}" if state.error else "."
    latest = set(state.latest)  # a death that a restart made good is no longer the story
    if death := next((w for w in state.workers.values() if w.phase == "dead" and w in latest), None):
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
    if busy or driver.waiting_for:
        return Verdict("progressing", "Calls are starting and finishing; none has been running for long.")
    return Verdict("driver", f"No worker is in a call. {_capital(_is_doing([driver]))}.", [driver])


def _of_calls(state: State, subject: int | None) -> Verdict | None:
    calls = _holding_up(state, state.calls[subject]) if subject in state.calls else list(state.calls.values())
    verdicts = [_of_cycle(state, calls), *(_of_call(state, call) for call in calls)]
    return min(filter(None, verdicts), key=lambda verdict: KINDS.index(verdict.kind), default=None)


def _holding_up(state: State, subject: Call) -> list[Call]:
    """The call, and every call that it waits for, however indirectly. Oldest first."""
    found = {subject.id}
    left = [subject]
    while left:
        call = left.pop()
        workers = state.among(call.missing)
        running = [w.call for w in workers if w.open_calls and not w.awaits_in(call.method)]
        ahead = {*call.behind, *running, *(w.waiting_for for w in workers)}
        left += [state.calls[other] for other in ahead - found if other in state.calls]
        found |= ahead
    return [call for call in state.calls.values() if call.id in found]


def _awaited_by(state: State, worker: Process) -> tuple[Call | None, list[Process]]:
    call = state.calls.get(worker.waiting_for)
    root = call
    for _ in state.calls:  # bounded, since a damaged record may go round in a circle
        if not (root and root.behind):
            break
        root = state.calls.get(root.behind[0])
    return call, state.among(root.missing) if root else []


def _of_cycle(state: State, calls: list[Call]) -> Verdict | None:
    """Workers whose main threads each wait for a call that the next must run."""
    blocked = [w for call in calls for w in state.among(call.missing) if w.waiting_for and state.is_steady(w)]
    waits = {worker: _awaited_by(state, worker) for worker in blocked}
    # What is left after dropping those that wait for nobody here leads into a cycle.
    while free := [worker for worker, (_, others) in waits.items() if waits.keys().isdisjoint(others)]:
        for worker in free:
            del waits[worker]
    if not waits:
        return None
    path = [next(iter(waits))]
    while (following := next(other for other in waits[path[-1]][1] if other in waits)) not in path:
        path.append(following)
    cycle = path[path.index(following) :]
    steps = [
        f"{worker.label}, in {worker.method}(), waits for {call.method}() on {other.label}"
        for worker, other in zip(cycle, [*cycle[1:], cycle[0]], strict=True)
        if (call := waits[worker][0])
    ]
    advice = "A worker runs one plain method at a time: make one of these async, and await the call."
    return Verdict(
        "deadlock", f"Deadlock: {'; '.join(steps)}. {advice}", cycle, state.calls.get(cycle[0].call)
    )


def _of_call(state: State, call: Call) -> Verdict | None:
    missing = state.among(call.missing)
    if silent := [worker for worker in missing if worker.is_silent]:
        hosts = ", ".join(dict.fromkeys(worker.host for worker in silent))
        text = f"{call.title}, waits for {names(silent)} on {hosts}, where Shoal does not answer."
        return Verdict("silent-host", f"{text} That host is frozen, overloaded or cut off.", silent, call)
    if paused := [worker for worker in missing if worker.condition == "at a breakpoint"]:
        return Verdict(
            "breakpoint", f"{_are(paused)} at a breakpoint. Run: shoal attach {state.run}", paused, call
        )
    if stopped := [worker for worker in missing if worker.condition == "stopped"]:
        host = stopped[0].host
        pids = " ".join(str(worker.pid) for worker in stopped[:8] if worker.host == host)
        text = f"{_are(stopped)} stopped, by SIGSTOP or a debugger, so {call.title}, cannot finish."
        return Verdict(
            "stopped", f"{text} To continue{host and f', on {host}'}: kill -CONT {pids}", stopped, call
        )

    if fetching := [worker for worker in missing if worker.is_fetching]:
        text = f"{_are(fetching)} waiting for a value from another host, in order to run {call.title}."
        return Verdict("fetching", f"{text} `shoal check` measures the links.", fetching, call)

    # Ranks that are at an earlier call, or wait for another, are explained by that call.
    inside = [worker for worker in missing if worker.call == call.id and state.is_steady(worker)]
    if joined := [worker for worker in inside if collective_of(worker)]:
        return _of_collective(state, call, joined)
    if hogs := [worker for worker in inside if worker.hogs_gil]:
        return Verdict(
            "gil", f"{_is_doing(hogs)}, in native code, and {call.title}, cannot finish.", hogs, call
        )
    if starting := [worker for worker in missing if worker.phase in STARTING]:
        if leaving := [w for w in state.shown if w not in state.latest and w.mesh == starting[0].mesh]:
            text = f"{_is_doing(leaving)}, in {leaving[0].detail}, and a restart waits for that to end."
            return Verdict("starting", text, leaving, call)
        slowest = min(
            grouped(starting, lambda worker: worker.phase), key=lambda g: STARTING.index(g[0].phase)
        )
        return Verdict(
            "starting", f"{_is_doing(slowest)}, for {time_span(slowest[0].seconds)}.", slowest, call
        )
    if deaf := [worker for worker in missing if _ignores(state, worker, call)]:
        text = f"{_is_doing(deaf)}, outside any call, and {call.title}, cannot start."
        return Verdict(
            "unresponsive", f"{text} Look at its background tasks, threads and signal handlers.", deaf, call
        )
    working = [worker for worker in inside if worker.waiting_for not in state.calls]
    if not working:
        # An async actor shows only one of its open calls.
        awaiting = [
            replace(w, method=call.method) for w in missing if w.call != call.id and w.awaits_in(call.method)
        ]
        return Verdict("busy", f"{_is_doing(awaiting)}, in {call.title}.", (), call) if awaiting else None
    odd, *others = grouped(working, whereabouts)
    took = time_span(max(worker.call_seconds for worker in odd))
    if len(odd) < len(call.finished) + sum(map(len, others)):
        text = f"{_is_doing(odd)}, unlike the other ranks, {took} into {call.title}."
        return Verdict("straggler", text, odd, call)
    most = others[-1] if others else odd
    text = f"{_is_doing(most)}, {took} into {call.title}."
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
    """Whether the call was next in its queue, and it was idle, all through the examination."""
    ahead = (other for other in state.calls.values() if worker.id in other.missing and not other.stream)
    is_idle = worker.phase == "idle" and worker.cores is not None and worker.seconds >= state.examined_seconds
    return is_idle and not call.behind and next(ahead, None) is call


def _of_collective(state: State, call: Call, joined: list[Process]) -> Verdict:
    *fewer, most = grouped(joined, _collective_key)
    verb = "wait" if most[1:] else "waits"
    waiting = f"the {collective_of(most[0])}() that {names(most)} {verb} in{_at(most[0])}"
    if gone := state.among(call.finished):
        if call.failed:
            text = f"{names(gone)} failed in {call.title}, and will never join {waiting}. Restart the mesh."
            return Verdict("abandoned", text, gone, call)
        text = f"{names(gone)} finished {call.title}, and skipped {waiting}."
        return Verdict("skipped-collective", text, gone, call)
    if absent := [worker for worker in state.among(call.missing) if worker not in joined]:
        late = grouped(absent, whereabouts)[0]
        kind = "gil" if late[0].hogs_gil else "late-for-collective"
        return Verdict(
            kind, f"{_is_doing(late)}, and {'have' if late[1:] else 'has'} not reached {waiting}.", late, call
        )
    if fewer:
        places = [
            f"{names(group)} in {collective_of(group[0])}(){_at(group[0])}" for group in [*fewer[:3], most]
        ]
        text = f"Ranks are in different collectives: {'; '.join(places)}."
        return Verdict("different-collectives", text, [worker for group in fewer for worker in group], call)
    text = f"Every rank of {call.title}, is in {collective_of(most[0])}(){_at(most[0])}."
    return Verdict(
        "in-collective", f"{text} Look for a member outside this call, or at the network.", (), call
    )


def collective_of(process: Process) -> str:
    """The outermost, since one such as all_gather_object is made of others."""
    inside = [frame.function for frame in process.stack if frame.file.endswith(_COLLECTIVES_FILE)]
    return inside[-1] if inside else ""


def _collective_key(process: Process) -> Hashable:
    name = collective_of(process)
    return name if name in _PAIRED else (name, process.place)


def _is_doing(group: Sequence[Process]) -> str:
    first = group[0]
    if first.phase in STARTING:
        doing = f"waiting {first.detail}" if first.phase == "waiting" else first.phase
    elif first.waiting_for and first.id:
        doing = f"waiting for {call_name(first.waiting_for)}"
    else:
        doing = first.condition or ("busy" if first.open_calls or not first.id else "idle")
    return f"{_are(group)} {doing}{_at(first)}"


def _are(group: Sequence[Process]) -> str:
    past = group[0].has_ended
    return f"{names(group)} {('were' if past else 'are') if group[1:] else ('was' if past else 'is')}"


def _at(process: Process) -> str:
    return f" at {process.place}" if process.place else ""


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
