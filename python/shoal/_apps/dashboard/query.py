"""What the page may ask for. One request carries all parts, since each costs the browser milliseconds."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from shoal._observe.records.figures import LAST_STEP

N = TypeVar("N", int, float)

MOST_BESIDE = 7
_MOST_ROWS = 128
_MOST_PIXELS = 8192
_HUGE = 10**10


class BadQuery(Exception):
    pass


@dataclass(frozen=True)
class Query:
    """A rank goes by its origin, which outlives restarts. The driver's is 0."""

    look: bool = False  # look at the run again, and give the overview
    rank: int | None = None  # give its details and log
    rows: tuple[int, ...] = ()  # give their bars
    until: float | None = None  # by default, the latest moment
    length: float | None = None  # of the time before `until`; by default, all of it
    pixels: int = 1000
    charts: bool = False  # give the curves, and the driver's output
    beside: tuple[str, ...] = ()  # the ids of other runs to draw in them
    first: int = 0  # step of them
    last: int = LAST_STEP
    episodes: bool = False  # give those of one step
    step: int | None = None  # by default, the latest
    episode: str = ""  # the id of the one to give in full; by default, the first
    find: str = ""  # only those with this text
    failed: bool = False  # only those that failed

    @classmethod
    def parse(cls, text: str) -> Query:
        fields: dict[str, Any] = {}
        for key, value in parse_qsl(text, keep_blank_values=True):
            match key:
                case "look" | "charts" | "episodes" | "failed":
                    fields[key] = bool(_number(key, value, 0, 1))
                case "rank":
                    fields[key] = _number(key, value, 0, _HUGE)
                case "rows":
                    fields[key] = tuple(_number(key, row, 0, _HUGE) for row in value.split(","))
                    if len(fields[key]) > _MOST_ROWS:
                        raise BadQuery(f"rows takes at most {_MOST_ROWS} ranks at a time")
                case "until" | "length":
                    fields[key] = _number(key, value, 1e-6, float(_HUGE))
                case "pixels":
                    fields[key] = _number(key, value, 1, _MOST_PIXELS)
                case "first" | "last" | "step":
                    fields[key] = _number(key, value, 0, LAST_STEP)
                case "episode" | "find":
                    fields[key] = value
                case "beside":
                    fields[key] = tuple(value.split("/"))  # which no folder has in its name
                    if len(fields[key]) > MOST_BESIDE:
                        raise BadQuery(f"beside takes at most {MOST_BESIDE} runs")
                case _:
                    raise BadQuery(f"{key!r} is not one of {', '.join(cls.__annotations__)}")
        return cls(**fields)


def _number(key: str, text: str, least: N, most: N) -> N:
    with contextlib.suppress(ValueError):
        if least <= (number := type(least)(text)) <= most:
            return number
    raise BadQuery(f"{key} takes a number from {least:g} to {most:g}, not {text!r}")
