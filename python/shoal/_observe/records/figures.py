"""The figures that a program logs by step, as curves. docs/run-folder.md gives the format."""

import bisect
import contextlib
import json
import math
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from .journal import Follower, Journal, line_of, spread

MOST_CURVES = 500
LAST_STEP = 2**53  # a browser counts no further
_KEPT_ROLLBACKS = 100
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


class Point(NamedTuple):
    step: int
    value: float | None  # None if it was not finite
    monotonic_ns: int
    by: str  # the rank that logged it


class Mark(NamedTuple):
    """The moment at which a run got to a step."""

    monotonic_ns: int
    step: int


class Rollback(NamedTuple):
    step: int  # the first that was made again
    last_ns: int  # of the last figures before it
    monotonic_ns: int

    def undoes(self, step: int, monotonic_ns: int) -> bool:
        """The first step that is made again may log other things before its figures."""
        return step >= self.step and monotonic_ns < (self.monotonic_ns if step > self.step else self.last_ns)


class Curves:
    def __init__(self) -> None:
        self.points: dict[str, list[Point]] = {}  # in the order of steps, and never empty
        self.rollbacks: deque[Rollback] = deque(maxlen=_KEPT_ROLLBACKS)
        self._marks: dict[str, list[Mark]] = {}  # by rank, with those of the steps that were undone

    @property
    def marks(self) -> list[Mark]:
        """The driver's, or else those of the first rank to log."""
        return self._marks.get("") or next(iter(self._marks.values()), [])

    def between(self, name: str, first: int, last: int) -> list[Point]:
        points = self.points.get(name, [])
        return points[_place(points, first) : _place(points, last + 1)]

    def extend(self, lines: Iterable[bytes]) -> None:
        """Damaged lines are passed over."""
        for line in lines:
            with contextlib.suppress(*_DAMAGE):
                self._add(json.loads(line))

    def lines(self, most_points: int) -> list[bytes]:
        """From which the same curves are read, with about that many points each at most."""
        records: dict[tuple[int, int, str], dict[str, float | None]] = {}
        for name in self.points:
            for step, value, monotonic_ns, by in self.thinned(name, most_points):
                records.setdefault((step, monotonic_ns, by), {})[name] = value
        return [line_of({"rollback": rollback}) for rollback in self.rollbacks] + [
            line_of({"step": step, "by": by, "figures": figures, "monotonic_ns": monotonic_ns})
            for (step, monotonic_ns, by), figures in sorted(records.items())
        ]

    def thinned(self, name: str, most_points: int) -> list[Point]:
        by_step = {point.step: point for point in self.points[name]}
        return [by_step[step] for step in spread(list(by_step), most_points)]

    def _add(self, record: dict[str, Any]) -> None:
        if "rollback" in record:
            self.rollbacks.append(Rollback(*map(int, record["rollback"])))
            return
        step, now, by = int(record["step"]), int(record["monotonic_ns"]), str(record["by"])
        if not (0 <= step <= LAST_STEP and 0 <= now < 2**63):
            return
        figures = {name: finite(value) for name, value in record["figures"].items()}
        ends = {name: self.points[name][-1] for name in figures if name in self.points}
        if passed := {name: end.step for name, end in ends.items() if end.step > step and end.by == by}:
            self._go_back(passed, step, now, by)
        marks = self._marks.setdefault(by, [])
        if not marks or marks[-1].step < step:
            marks.append(Mark(now, step))
        for name, value in figures.items():
            if name in self.points or len(self.points) < MOST_CURVES:
                points = self.points.setdefault(name, [])
                place = _place(points, step)
                is_again = place < len(points) and points[place].step == step
                points[place : place + is_again] = [Point(step, value, now, by)]

    def _go_back(self, passed: dict[str, int], step: int, now: int, by: str) -> None:
        """A figure that leads takes the rank's others with it. One that lags, as evaluations do, does not."""
        own = {name: points[-1] for name, points in self.points.items() if points[-1].by == by}
        leads = max(passed.values()) == max(end.step for end in own.values())
        if leads:
            self.rollbacks.append(Rollback(step, max(end.monotonic_ns for end in own.values()), now))
            self._marks[by].append(Mark(now, step))
        for name in own if leads else passed:
            del self.points[name][_place(self.points[name], step) :]
            if not self.points[name]:
                del self.points[name]


class FollowedCurves:
    """A run's, as of the last `update`."""

    def __init__(self, folder: str) -> None:
        self.curves = Curves()
        self._follower = Follower(FIGURES, folder)

    def update(self) -> Curves:
        is_anew, lines = self._follower.read()
        if is_anew:
            self.curves = Curves()
        self.curves.extend(lines)
        return self.curves


def finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _place(points: list[Point], step: int) -> int:
    if not points or points[-1].step < step:
        return len(points)
    return bisect.bisect_left(points, step, key=lambda point: point.step)


def _thin(lines: list[bytes], room: int) -> list[bytes]:
    curves = Curves()
    curves.extend(lines)
    most = max(map(len, curves.points.values()), default=0) // 2
    while sum(map(len, lines := curves.lines(most))) > room and most > 2:
        most //= 2
    return lines


FIGURES = Journal("figures", 4 << 20, _thin)
