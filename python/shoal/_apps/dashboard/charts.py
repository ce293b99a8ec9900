"""Logged figures as charts: which curves share one, their order, and no more points than can be seen."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from shoal._observe.records.figures import Curves, Point

_MOST_POINTS = 200
_MOST_LINES = 8  # as many as there are colours
_LEARNING = (
    "reward",
    "held_out",
    "return",
    "accuracy",
    "loss",
    "teacher_kl",
    "entropy",
    "length",
    "turns",
    "kl",
)
_PACE = ("seconds", "staleness", "queue")
_MAIN_CHARTS = 8
_SHARED = {
    "staleness_mean": "staleness",
    "staleness_bound": "staleness",
    "queued_groups": "queue",
    "running_groups": "queue",
    "seconds/in_samplers": "seconds in workers",  # they would hide the waits for them
    "seconds/in_trainers": "seconds in workers",
}


def charts_of(runs: Sequence[Curves], first: int, last: int) -> list[dict[str, Any]]:
    """Those of the first run, from step to step. Beside other runs, each name has a chart to itself."""
    families: dict[str, list[str]] = {}
    for name in runs[0].points:
        families.setdefault(_SHARED.get(name) or name.partition("/")[0], []).append(name)
    pace = [family for family in _PACE if family in families]
    rest = dict.fromkeys(family for family in (*_LEARNING, *families) if family in families.keys() - pace)
    main = [*itertools.islice(rest, _MAIN_CHARTS - len(pace)), *pace]

    charts = []
    for family in dict.fromkeys([*main, *rest]):
        names, size = families[family], 1 if runs[1:] else _MOST_LINES
        names.sort(key=lambda name: name not in (family, "seconds/train"))
        for start in range(0, len(names), size):
            some = names[start : start + size]
            lines = [
                {"name": name, "run": place, **_line(run.between(name, first, last))}
                for name in some
                for place, run in enumerate(runs)
                if name in run.points
            ]
            title = family if some[1:] else some[0]
            charts.append({"title": title, "is_main": family in main and not start, "lines": lines})
    return sorted(charts, key=lambda chart: not chart["is_main"])


def _line(points: Sequence[Point]) -> dict[str, Any]:
    """Each point is a step and its value, or else the last step of several, their mean, least and most."""
    size = -(-len(points) // _MOST_POINTS) or 1
    drawn, not_finite = [], []
    for start in range(0, len(points), size):
        some = points[start : start + size]
        values = [point.value for point in some if point.value is not None]
        if len(values) < len(some):
            not_finite.append(next(point.step for point in some if point.value is None))
        if values:
            mean = sum(value / len(values) for value in values)
            drawn.append([some[-1].step, *_short([mean, min(values), max(values)] if values[1:] else values)])
    return {"points": drawn, "not_finite": not_finite, "latest": points[-1].value if points else None}


def _short(values: Iterable[float]) -> list[float]:
    """Within a range whose differences a browser can hold."""
    return [float(f"{max(-1e300, min(1e300, value)):.7g}") for value in values]
