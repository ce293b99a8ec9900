"""The selected rank: its details, and the end of its log."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

from shoal._observe.monitor.health import Observation
from shoal._observe.records.logs import Line, Log
from shoal._observe.records.runs import Run
from shoal._observe.records.state import Process

from .overview import phase_of

_MOST_LINES = 300
_LONGEST_LINE = 2000
_KEPT_LOGS = 16
_FIELDS = (
    *("origin", "mesh", "rank", "host", "pid", "is_silent", "behind", "seconds", "detail", "thread_count"),
    *("resident_bytes", "peak_bytes", "recent_cores", "cpu_seconds", "busy_seconds", "age"),
)


def details_of(seen: Observation, incarnations: Sequence[Process]) -> dict[str, Any]:
    latest = incarnations[-1]
    return {key: getattr(latest, key) for key in _FIELDS} | {
        "phase": phase_of(seen.state, latest),
        "restarts": len(incarnations) - 1,
    }


class Tails:
    """Keeps the latest logs open, so that a refresh reads only what is new."""

    def __init__(self, run: Run) -> None:
        @functools.lru_cache(_KEPT_LOGS)
        def opened(worker: int) -> tuple[Log, deque[Line]]:
            return Log(run.folder, Process(worker)), deque(maxlen=_MOST_LINES)

        self._opened = opened
        self._run = run

    def of(self, incarnations: Sequence[Process]) -> list[tuple[float, str, str]]:
        lines: list[Line] = []
        unsettled = self._run.fetch(".log", incarnations[-_KEPT_LOGS:]).unsettled
        for process in reversed(incarnations[-_KEPT_LOGS:]):
            log, tail = self._opened(process.id)
            if process.host in unsettled:
                lines[:0] = deque(log.peek(), _MOST_LINES)
            else:
                tail.extend(log.read())
            lines[:0] = tail
            if len(lines) >= _MOST_LINES:
                break
        return [
            (round(line.time - self._run.started, 3), line.stream, _text(line))
            for line in lines[-_MOST_LINES:]
        ]


def _text(line: Line) -> str:
    text = line.text[:_LONGEST_LINE].decode(errors="backslashreplace")
    return text + "…" * (len(line.text) > _LONGEST_LINE)
