"""A run's timeline in Chrome's trace event format, which Perfetto opens."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from ..records.events import CALL_KINDS
from ..records.runs import Run
from ..records.state import Process, State, call_name
from ..records.timeline import Bar, bars_of
from ..records.usage import usage_of

_Record = dict[str, Any]

_TITLES = {"span": "{}", "send": "send {}()", "wait": "wait for {}()", "gap": "(too many calls to keep)"}
# Shorter ones would only clutter it.
_LEAST_MOVING_SECONDS = 20e-6
_USAGE_SAMPLES = 2000


def write(
    run: Run,
    state: State,
    workers: Sequence[Process],
    file: TextIO,
    since: float = 0,
    until: float = math.inf,
) -> int:
    """Returns how many calls, waits and spans it wrote. It holds one process's at a time.

    Fetch the workers' events first.
    """
    about = {"run": run.name, "started": run.started}
    file.write(f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":[\n')
    bars = 0
    for place, record in enumerate(_Trace(run, state, workers, since, until).records()):
        file.write((",\n" if place else "") + json.dumps(record, separators=(",", ":")))
        bars += record["ph"] == "X" and record["cat"] != "moving"
    file.write("\n]}\n")
    return bars


class _Trace:
    """A mesh is a process of the trace, and each of its ranks has one or more threads."""

    def __init__(
        self, run: Run, state: State, workers: Sequence[Process], since: float, until: float
    ) -> None:
        self._run, self._state, self._since, self._until = run, state, since, until
        self._guests = run.guests
        self._processes = [state.driver, *sorted(workers, key=lambda w: (w.origin, w.id))]
        meshes = dict.fromkeys(process.mesh for process in self._processes)
        self._pids = {mesh: pid for pid, mesh in enumerate(meshes, 1)}
        # Perfetto takes a thread with its process's number for the main one, and GPUs need a process too.
        self._last_tid = len(self._pids) + 1

    def records(self) -> Iterator[_Record]:
        for mesh, pid in self._pids.items():
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": mesh or "driver"}}
        for process in self._processes:
            yield from self._records_of(process)
        yield from self._counters()

    def _records_of(self, process: Process) -> Iterator[_Record]:
        lanes: list[tuple[_Record, list[Bar]]] = []  # each with the bars that are open on it, outermost first

        def add_lane() -> _Record:
            self._last_tid += 1
            lanes.append(({"pid": self._pids[process.mesh], "tid": self._last_tid}, []))
            name = (process.label if process.id else "driver") + (
                f" on {process.host}" if process.host else ""
            )
            name += f" ({len(lanes)})" if lanes[1:] else ""
            return {"ph": "M", "name": "thread_name", **lanes[-1][0], "args": {"name": name}}

        yield add_lane()
        for bar in bars_of(self._run, self._state, process, self._since, self._until):
            for _, stack in lanes:
                while stack and stack[-1].end <= bar.start:
                    stack.pop()
            lane = next((lane for lane in lanes if lane[1] and _holds(lane[1], bar)), None)
            lane = lane or next((lane for lane in lanes if not lane[1]), None)
            if lane is None:
                yield add_lane()
                lane = lanes[-1]
            lane[1].append(bar)
            yield from (record | lane[0] for record in self._slices_of(bar))
        if process.phase == "dead":
            when = self._run.age(self._state) - process.seconds
            death = {
                "ph": "i",
                "s": "t",
                "name": "died",
                "ts": _micros(when),
                "args": {"cause": process.detail},
            }
            yield death | lanes[0][0]

    def _slices_of(self, bar: Bar) -> Iterator[_Record]:
        name = _TITLES.get(bar.kind, "{}()").format(bar.name) if bar.name or bar.kind != "wait" else "wait"
        about: _Record = {"outcome": bar.outcome}
        if bar.id and bar.kind not in ("span", "gap"):
            about["call"] = call_name(bar.id)
        if bar.kind in CALL_KINDS:
            about["queued_ms"] = round(bar.queued * 1e3, 3)
        if bar.guest in self._guests:
            about["mesh"] = self._guests[bar.guest]
        yield _slice(name, bar.kind, bar.start, bar.end) | {"args": about}
        # A stream packs each item as it comes, so those times have no one place.
        if bar.kind in ("call", "constructor"):
            if bar.unpacking >= _LEAST_MOVING_SECONDS:
                yield _slice("arguments", "moving", bar.start, min(bar.end, bar.start + bar.unpacking))
            if bar.packing >= _LEAST_MOVING_SECONDS:
                yield _slice(
                    "result", "moving", max(bar.start + bar.unpacking, bar.end - bar.packing), bar.end
                )

    def _counters(self) -> Iterator[_Record]:
        gpus_pid, has_gpus = len(self._pids) + 1, False
        for sample in usage_of(self._run, _USAGE_SAMPLES, self._state.hosts):
            if not self._since <= sample.time <= self._until:
                continue
            values: list[tuple[int, str, _Record]] = []
            for mesh, use in sample.meshes.items():
                if pid := self._pids.get(mesh):
                    amounts = {"cores": use.cores, "MiB": use.resident_bytes / 2**20, "threads": use.threads}
                    values.append((pid, "", amounts))
            for gpu in sample.gpus:
                values.append(
                    (gpus_pid, f" GPU {gpu.index}", {"busy": gpu.busy, "MiB": gpu.used_bytes / 2**20})
                )
                has_gpus = True
            for pid, suffix, amounts in values:
                name = (sample.host or self._run.host) + suffix
                yield {"ph": "C", "name": name, "pid": pid, "ts": _micros(sample.time), "args": amounts}
        if has_gpus:
            yield {"ph": "M", "name": "process_name", "pid": gpus_pid, "args": {"name": "GPUs"}}


def _holds(stack: list[Bar], bar: Bar) -> bool:
    """Slices on one thread must nest, and should do so only if one is part of the other."""
    top = stack[-1]
    if bar.end > top.end or bar.kind in CALL_KINDS or top.kind in ("send", "wait", "gap"):
        return False
    # A send or a wait knows its call, but not its span.
    return bar.parent == top.id or (bar.kind != "span" and bar.parent in (0, stack[0].id))


def _slice(name: str, category: str, start: float, end: float) -> _Record:
    length = max(0.0, round(_micros(end) - _micros(start), 3))
    return {"ph": "X", "name": name, "cat": category, "ts": _micros(start), "dur": length}


def _micros(seconds: float) -> float:
    return round(seconds * 1e6, 3)
