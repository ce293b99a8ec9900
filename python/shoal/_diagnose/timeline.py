"""What one process did when, in seconds since its run began."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from . import events
from .runs import BadRun, Run
from .state import Process, State


class Bar(NamedTuple):
    start: float
    end: float
    kind: str  # one of events.KINDS
    name: str
    outcome: str  # one of events.OUTCOMES, or "cut off" by its process's end
    id: int = 0  # of a gap: how many events it stands for
    parent: int = 0  # the call or span that it was made in
    guest: int = 0
    queued: float = 0  # before its start
    unpacking: float = 0  # its first part
    packing: float = 0  # its last


def bars_of(run: Run, state: State, process: Process, since: float = 0, until: float = math.inf) -> list[Bar]:
    """Those that overlap that time, by their starts. One that holds another comes first."""
    bars: list[Bar] = []
    begun: dict[tuple[str, int], Bar] = {}
    for bar in _recorded(run, process, since):
        if bar.outcome == "open":
            begun[bar.kind, bar.id] = bar
            continue
        if bar.kind == "gap":
            begun.clear()  # their ends may be in it
        begun.pop((bar.kind, bar.id), None)
        bars.append(bar)
    bars += _unfinished(run, state, process, list(begun.values()), bars)
    shown = (bar for bar in bars if bar.start <= until and bar.end >= since)
    return sorted(shown, key=lambda bar: (bar.start, -bar.end))


def _recorded(run: Run, process: Process, since: float) -> Iterator[Bar]:
    zero = run.started_monotonic_ns
    try:
        for event in events.read(run.folder, process.id, zero + round(since * 1e9) if since > 0 else None):
            start, length, number, parent, queued, unpacking, packing, outcome, guest, kind, name = event
            # A crash of the machine can leave a file's last blocks as zeros, or anything.
            is_sound = length >= 0 and 0 <= queued + unpacking + packing < math.inf
            if is_sound and kind in events.KINDS and outcome in events.OUTCOMES:
                times = (start - zero) / 1e9, (start + length - zero) / 1e9
                about = events.KINDS[kind], _text_of(name), events.OUTCOMES[outcome]
                yield Bar(*times, *about, number, parent, guest, queued, unpacking, packing)
    except events.OtherFormat as error:
        raise BadRun(str(error)) from None


def _unfinished(run: Run, state: State, process: Process, begun: list[Bar], done: list[Bar]) -> list[Bar]:
    """The files may be a second behind the state, or ahead of it, and may have lost a beginning."""
    last = run.age(state) - (process.seconds if process.has_ended else 0)
    goes_on = state.condition in ("running", "elsewhere") and not process.has_ended
    if process.id and not process.open_calls:
        begun = [bar for bar in begun if bar.kind == "span" or bar.start > last]
    elif process.id:
        start = last - process.call_seconds
        is_known = any(bar.id == process.call for bar in begun) or any(
            bar.id == process.call and bar.end > start and bar.kind in events.CALL_KINDS for bar in done[::-1]
        )
        if not is_known:
            begun.append(Bar(start, last, _kind_of(process), process.method, "open", process.call))
    if process.waiting_seconds and not any(
        bar.kind == "wait" and bar.id == process.waiting_for and bar.end > last for bar in done[::-1]
    ):
        name = call.method if (call := state.calls.get(process.waiting_for)) else ""
        begun.append(Bar(last - process.waiting_seconds, last, "wait", name, "open", process.waiting_for))
    outcome = "open" if goes_on else "cut off"
    return [bar._replace(end=max(bar.end, last), outcome=outcome) for bar in begun]


def _kind_of(process: Process) -> str:
    if process.method == "__init__":
        return "constructor"
    known = (total["kind"] for total in process.totals if total["name"] == process.method)
    return next((name for kind in known if (name := events.KINDS.get(kind)) in events.CALL_KINDS), "call")


@functools.lru_cache(1024)
def _text_of(name: bytes) -> str:
    return name.rstrip(b"\0").decode(errors="backslashreplace")
