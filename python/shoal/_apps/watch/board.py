"""A worker's calls, counted by method, in memory that its parent holds and can read after SIGKILL."""

import mmap
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from shoal import _core

MOST_METHODS = 1024

_STARTED, _ENDED, _CHANGED, _FAILED = range(4)
_FIELDS = 4
_BYTES = MOST_METHODS * _FIELDS * 8


def new_file() -> int:
    return _core.shared_file(_BYTES)


class Board:
    def __init__(self, file: int) -> None:
        self._cells = memoryview(mmap.mmap(file, _BYTES)).cast("q")

    def row(self, index: int) -> memoryview:
        return self._cells[index * _FIELDS : (index + 1) * _FIELDS]

    def read(self, methods: Sequence[str]) -> dict[str, dict[str, Any]]:
        """With the method that last started or ended a call at the end."""
        now = monotonic_ns()
        rows = [(method, self.row(index).tolist()) for index, method in enumerate(methods)]
        return {
            method: {
                "count": row[_STARTED],
                "open": max(0, row[_STARTED] - row[_ENDED]),
                "seconds": max(0, now - row[_CHANGED]) / 1e9,
                "failed": row[_FAILED] == row[_STARTED],
            }
            for method, row in sorted(rows, key=lambda pair: pair[1][_CHANGED])
            if row[_STARTED]
        }


def start(row: memoryview) -> None:
    row[_CHANGED] = monotonic_ns()
    row[_STARTED] += 1


def end(row: memoryview) -> None:
    row[_CHANGED] = monotonic_ns()
    row[_ENDED] += 1


def fail(row: memoryview) -> None:
    row[_FAILED] = row[_STARTED]


def latest(calls: dict[str, dict[str, Any]]) -> tuple[str, dict[str, Any]]:
    """The method that has been running for longest, or else the last."""
    running = (pair for pair in calls.items() if pair[1]["open"])
    return next(running, None) or next(reversed(calls.items()), ("", {"count": 0, "seconds": 0}))
