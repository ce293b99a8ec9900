"""What one process did when, in seconds since its run began."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from . import events
from .runs import BadRun, Run
from .state import Process, State

_CLOCK_SLACK = 1e-6


class Bar(NamedTuple):
    start: float
    end: float
    kind: str  # one of events.KINDS
    name: str
    outcome: str  # one of events.OUTCOMES, "open", or "cut off" by its process's end
    id: int = 0  # of a gap: how many events it stands for
    parent: int = 0  # the call or span that it was made in
    guest: int = 0
    queued: float = 0  # before its start
    unpacking: float = 0  # its first part
    packing: float = 0  # its last


def bars_of(run: Run, state: State, process: Process, since: float = 0, until: float = math.inf) -> list[Bar]:
    """Those that overlap that time, by their starts. One that holds another comes first."""
    bars = list(_recorded(run, process, since, until))
    bars += _unfinished(run, state, process, bars)
    shown = (bar for bar in bars if bar.start <= until and bar.end >= since)
    return sorted(shown, key=lambda bar: (bar.start, -bar.end))


def _recorded(run: Run, process: Process, since: float, until: float) -> Iterator[Bar]:
    zero = run.started_monotonic_ns
    latest_start = zero + (until + _CLOCK_SLACK) * 1e9
    try:
        for event in events.read(run.folder, process.id, zero + round(since * 1e9) if since > 0 else None):
            if event[0] > latest_start:
                continue
            start, length, number, parent, queued, unpacking, packing, outcome, guest, kind, name = event
            # A crash of the machine can leave a file's last blocks as zeros, or anything.
            is_sound = length >= 0 and 0 <= queued + unpacking + packing < math.inf
            if is_sound and kind in events.KINDS and outcome in events.OUTCOMES:
                times = (start - zero) / 1e9, (start + length - zero) / 1e9
                about = events.KINDS[kind], _text_of(name), events.OUTCOMES[outcome]
                yield Bar(*times, *about, number, parent, guest, queued, unpacking, packing)
    except events.OtherFormat as error:
        raise BadRun(str(error)) from None


def _unfinished(run: Run, state: State, process: Process, done: list[Bar]) -> list[Bar]:
    last = run.age(state) - (process.seconds if process.has_ended else 0)
    goes_on = state.condition in ("running", "elsewhere") and not process.has_ended
    outcome, begun = "open" if goes_on else "cut off", []
    for one in process.open:
        start = (one["start_ns"] - run.started_monotonic_ns) / 1e9
        about = events.KINDS.get(one["kind"], "call"), one["name"], outcome, one["id"], one["parent"]
        begun.append(Bar(start, max(start, last), *about, one["guest"], one["queued"]))
    if process.waiting_seconds:
        name = call.method if (call := state.calls.get(process.waiting_for)) else ""
        begun.append(Bar(last - process.waiting_seconds, last, "wait", name, outcome, process.waiting_for))
    if not begun:
        return []
    # The files may be ahead of the state.
    ends = {(bar.kind, bar.id): bar.end for bar in done}
    return [bar for bar in begun if ends.get((bar.kind, bar.id), -math.inf) <= bar.start + _CLOCK_SLACK]


@functools.lru_cache(1024)
def _text_of(name: bytes) -> str:
    return name.rstrip(b"\0").decode(errors="backslashreplace")
