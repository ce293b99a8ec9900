"""Looks at a run again and again, for what its user should be told. It never touches a worker."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shoal._util.words import fine_span, time_span

from ..doctor.kinds import Verdict
from ..doctor.pace import OVERDUE_TIMES, Pace
from ..doctor.stall import STALL_FILE, SavedStall
from ..doctor.verdict import verdict_of
from ..doctor.wording import grouped, is_doing
from ..records.accounts import MethodTime, RoleTime, methods_of, roles_of
from ..records.runs import BadRun, Run, read_record
from ..records.state import Process, State, names

# A call counts only once its worker's recent CPU use is all from that call.
_STEADY_SECONDS = 2.0
# It is overdue no sooner than this, or with too few before it to go by, once it has slept so long.
_OVERDUE_SECONDS = 5.0
_FIRST_SLEEP_SECONDS = 10.0
_HANGS = ("silent-host", "deadlock", "stopped", "abandoned", "unresponsive")
_MOST_OF_A_KIND = 3
_MANY = 8  # ranks for each one that differs


@dataclass(frozen=True)
class Finding:
    level: str  # fault or warning
    kind: str  # died, hang, straggler or stall
    text: str
    workers: list[int]


@dataclass(frozen=True)
class Observation:
    """What one look at a run has shown."""

    run: Run
    state: State
    verdict: Verdict
    findings: list[Finding]  # the worst first
    roles: list[RoleTime]
    methods: list[MethodTime]


class HealthMonitor:
    def __init__(self, run: Run) -> None:
        self._folder = run.folder
        self._seen_calls: set[int] = set()

    def look(self) -> Observation:
        state = Run.at(self._folder).glance()
        run = Run.at(self._folder)  # after the state, so that it has every mesh of that
        if state.condition == "running":
            self._stand_in_for_examination(state)
        verdict, methods = verdict_of(state), methods_of(run, state)
        hangs = [*_stalls(run, state)] or [*_hangs(state, verdict)]
        findings = [*_deaths(state), *hangs, *_stragglers(state, methods)]
        findings.sort(key=lambda finding: finding.level != "fault")
        return Observation(run, state, verdict, findings, roles_of(run, state), methods)

    def _stand_in_for_examination(self, state: State) -> None:
        before, self._seen_calls = self._seen_calls, set(state.calls)
        state.examined_seconds = _STEADY_SECONDS
        # An idle worker is not at fault for a call that was sent just now.
        excused = set[int]().union(*(call.missing for call in state.calls.values() if call.id not in before))
        for process in [state.driver, *state.workers.values()]:
            if process.age and not process.has_ended and (process.open_calls or process.id not in excused):
                process.cores, process.runnable = process.recent_cores, process.process_state == "R"


def _deaths(state: State) -> Iterator[Finding]:
    """In the order of their deaths, since the first is often the cause of the rest."""
    latest = set(state.latest)
    dead = [one for one in state.workers.values() if one.phase == "dead" and not state.pool_of(one)]
    for pool in state.pools:
        if pool.failure:
            yield Finding("fault", "died", pool.failure, [])
    alike: dict[str, list[Process]] = {}  # as those of a lost host are
    for worker in state.lasting_deaths:
        alike.setdefault(worker.detail, []).append(worker)
    groups = list(alike.values())
    for group in groups[:_MOST_OF_A_KIND]:
        yield Finding("fault", "died", f"{names(group)} {group[0].detail}", _ids(group))
    if more := [worker for group in groups[_MOST_OF_A_KIND:] for worker in group]:
        yield Finding("fault", "died", f"{names(more)} died too.", [worker.id for worker in more])
    if replaced := [worker for worker in dead if worker not in latest]:
        last = replaced[-1]
        earlier = f" That makes {len(replaced)} deaths with a restart." if replaced[1:] else ""
        story = last.detail.partition("\n")[0]
        yield Finding("warning", "died", f"{last.label} {story} It was restarted.{earlier}", [last.id])


def _stalls(run: Run, state: State) -> Iterator[Finding]:
    """The last stall report had stacks to go by, so it says the most, while its call is still unfinished."""
    with contextlib.suppress(BadRun):
        record = read_record(os.path.join(run.folder, STALL_FILE), SavedStall)
        if state.condition == "running" and record["call"] in state.calls:
            suspects = state.among(record["suspects"] or state.calls[record["call"]].missing)
            yield Finding("fault", "stall", f"At the stall report: {record['text']}", _ids(suspects))


def _hangs(state: State, verdict: Verdict) -> Iterator[Finding]:
    if verdict.kind in _HANGS or verdict.kind == "breakpoint":
        level = "warning" if verdict.kind == "breakpoint" else "fault"
        yield Finding(level, "hang", verdict.text, _ids(verdict.suspects))
        return
    is_deserted = verdict.kind in ("starved", "queue-full") and any(one.has_ended for one in verdict.suspects)
    if is_deserted or (verdict.kind == "stuck-member" and verdict.call and verdict.call.is_async):
        yield Finding("warning", "hang", verdict.text, _ids(verdict.suspects))
    pace = Pace(state)
    busy = [worker for worker in state.latest if worker.open_calls and worker.phase != "dead"]
    overdue = [
        worker
        for worker in busy
        if not _may_take_long(state, worker) and _is_overdue(worker, pace.longest_like(worker))
    ]
    groups = sorted(grouped(overdue, lambda worker: worker.call), key=lambda group: -group[0].call_seconds)
    for group in groups[:_MOST_OF_A_KIND]:
        text = _overdue_text(state, group, pace.longest_like(group[0]))
        odd = _odd_ones(state, group)
        if odd and not _finished(state, group[0]):
            text += f" Unlike most, {is_doing(odd)}."
        yield Finding("warning", "hang", text, _ids(odd or group))


def _odd_ones(state: State, group: list[Process]) -> list[Process]:
    """Where many ranks wait in one call, the few that differ from them are the ones to look at."""
    if len(group) < _MANY:
        return []
    first, call = group[0], state.calls.get(group[0].call)
    ranks = state.among(call.missing) if call else group
    *fewer, _ = grouped(ranks, lambda worker: (worker.call == first.call, worker.condition))
    odd = _finished(state, first) or next(iter(fewer), [])
    return odd if len(odd) * _MANY <= len(group) else []


def _finished(state: State, worker: Process) -> list[Process]:
    """The ranks that have finished its call."""
    return state.among(call.finished) if (call := state.calls.get(worker.call)) else []


def _may_take_long(state: State, worker: Process) -> bool:
    """As the calls of an asynchronous loop do, which wait at its queues and pools or stay open."""
    if not (state.pools or state.queues):
        return False
    call, awaited = state.calls.get(worker.call), state.calls.get(worker.waiting_for)
    if awaited and (awaited.queue or awaited.pool):
        return True
    pool = state.pool_of(worker)
    return bool(call and call.is_async) or bool(pool and pool.closed)


def _is_overdue(worker: Process, longest: float | None) -> bool:
    if worker.method == "__init__":  # loading a model from a slow disk looks the same
        return False
    if not worker.age:  # a watched job's has no history, and no figure for its CPU
        return False
    if longest is not None:
        return worker.call_seconds >= max(_OVERDUE_SECONDS, OVERDUE_TIMES * longest)
    # An async loop that serves for ever is fine while other calls, or its spans, keep ending.
    quiet = min([worker.call_seconds, *(total["since_last"] for total in worker.totals)])
    return quiet >= _FIRST_SLEEP_SECONDS and worker.condition != "computing"


def _overdue_text(state: State, group: list[Process], longest: float | None) -> str:
    first = max(group, key=lambda worker: worker.call_seconds)
    verb = "had" if first.has_ended else "have" if group[1:] else "has"
    text = f"{names(group)} {verb} been in {first.method}() for {time_span(first.call_seconds)}"
    text += " when the run ended" if state.condition == "ended" else ""
    text += ", using no CPU." if all(worker.condition.startswith("blocked") for worker in group) else "."
    if longest is not None:
        text += f" The longest that finished took {fine_span(longest)}."
    if finished := _finished(state, first):
        are_dead = all(worker.phase == "dead" for worker in finished)
        text += f" {names(finished)} {'died in' if are_dead else 'finished'} this one."
    return text


def _stragglers(state: State, methods: list[MethodTime]) -> Iterator[Finding]:
    """One for each rank, with the method that costs the most. A pool's slow member holds up no other."""
    found: dict[int, Finding] = {}
    for method in sorted(
        methods, key=lambda method: (method.kind == "span", -method.moving - method.running)
    ):
        if (slow := method.straggler) and not state.pool_of(state.workers[slow.worker]):
            what = f"span {method.name!r}" if method.kind == "span" else f"{method.name}()"
            text = (
                f"{method.mesh}[{slow.rank}] is a straggler: {what} takes it {fine_span(slow.seconds)}, "
                f"and the other ranks {fine_span(slow.others)}."
            )
            found.setdefault(slow.worker, Finding("warning", "straggler", text, [slow.worker]))
    yield from list(found.values())[:_MOST_OF_A_KIND]


def _ids(processes: Iterable[Process]) -> list[int]:
    return [process.id for process in processes]
