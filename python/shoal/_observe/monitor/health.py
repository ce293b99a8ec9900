"""Looks at a run again and again, for what its user should be told. It never touches a worker."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shoal._util.words import fine_span, time_span

from ..doctor.stall import STALL_FILE, SavedStall
from ..doctor.verdict import Verdict, grouped, verdict_of
from ..records.accounts import MethodTime, RoleTime, methods_of, roles_of
from ..records.events import CALL_NUMBERS
from ..records.runs import BadRun, Run, read_record
from ..records.state import Process, State, names

# A call counts only once its worker's recent CPU use is all from that call.
_STEADY_SECONDS = 2.0
# It is overdue after some times the longest before it, or with too few to go by, once it has slept so long.
_KNOWN_AFTER_CALLS = 3
_OVERDUE_TIMES = 3
_OVERDUE_SECONDS = 5.0
_FIRST_SLEEP_SECONDS = 10.0
_HANGS = ("silent-host", "deadlock", "stopped", "abandoned", "unresponsive")
_MOST_OF_A_KIND = 3

_Topic = tuple[int, int, str]  # the spawn, the guest and the method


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
        findings = [*_deaths(state), *hangs, *_stragglers(methods)]
        findings.sort(key=lambda finding: finding.level != "fault")
        return Observation(run, state, verdict, findings, roles_of(run, state), methods)

    def _stand_in_for_examination(self, state: State) -> None:
        before, self._seen_calls = self._seen_calls, set(state.calls)
        state.examined_seconds = _STEADY_SECONDS
        # An idle worker is not at fault for a call that was sent just now.
        excused = {
            worker for call in state.calls.values() if call.id not in before for worker in call.missing
        }
        for process in [state.driver, *state.workers.values()]:
            if process.age and not process.has_ended and (process.open_calls or process.id not in excused):
                process.cores, process.runnable = process.recent_cores, process.process_state == "R"


def _deaths(state: State) -> Iterator[Finding]:
    """In the order of their deaths, since the first is often the cause of the rest."""
    latest = set(state.latest)
    dead = [worker for worker in state.workers.values() if worker.phase == "dead"]
    still = [worker for worker in dead if worker in latest]
    for worker in still[:_MOST_OF_A_KIND]:
        yield Finding("fault", "died", f"{worker.label} {worker.detail}", [worker.id])
    if more := still[_MOST_OF_A_KIND:]:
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
    longest = _longest_calls(state)
    busy = [worker for worker in state.latest if worker.open_calls and worker.phase != "dead"]
    overdue = [worker for worker in busy if _is_overdue(worker, longest.get(_topic_of(worker)))]
    groups = sorted(grouped(overdue, lambda worker: worker.call), key=lambda group: -group[0].call_seconds)
    for group in groups[:_MOST_OF_A_KIND]:
        text = _overdue_text(state, group, longest.get(_topic_of(group[0])))
        yield Finding("warning", "hang", text, _ids(group))


def _longest_calls(state: State) -> dict[_Topic, float]:
    longest: dict[_Topic, float] = {}
    known = set()
    for worker in state.workers.values():
        for total in worker.totals:
            topic = worker.spawn, total["guest"], total["name"]
            if total["kind"] in CALL_NUMBERS:
                longest[topic] = max(longest.get(topic, 0), total["longest"])
                known.update([topic] if total["calls"] >= _KNOWN_AFTER_CALLS else [])
    return {topic: longest[topic] for topic in known}


def _topic_of(worker: Process) -> _Topic:
    call = next((call for call in worker.open if call["id"] == worker.call), None)
    return (worker.spawn, call["guest"], call["name"]) if call else (worker.spawn, 0, worker.method)


def _is_overdue(worker: Process, longest: float | None) -> bool:
    if worker.method == "__init__":  # loading a model from a slow disk looks the same
        return False
    if not worker.age:  # a watched job's has no history, and no figure for its CPU
        return False
    if longest is not None:
        return worker.call_seconds >= max(_OVERDUE_SECONDS, _OVERDUE_TIMES * longest)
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
    if (call := state.calls.get(first.call)) and (finished := state.among(call.finished)):
        text += f" {names(finished)} finished this one."
    return text


def _stragglers(methods: list[MethodTime]) -> Iterator[Finding]:
    """One for each rank, with the method that costs the most."""
    found: dict[int, Finding] = {}
    for method in sorted(
        methods, key=lambda method: (method.kind == "span", -method.moving - method.running)
    ):
        if slow := method.straggler:
            what = f"span {method.name!r}" if method.kind == "span" else f"{method.name}()"
            text = (
                f"{method.mesh}[{slow.rank}] is a straggler: {what} takes it {fine_span(slow.seconds)}, "
                f"and the other ranks {fine_span(slow.others)}."
            )
            found.setdefault(slow.worker, Finding("warning", "straggler", text, [slow.worker]))
    yield from list(found.values())[:_MOST_OF_A_KIND]


def _ids(processes: Iterable[Process]) -> list[int]:
    return [process.id for process in processes]
