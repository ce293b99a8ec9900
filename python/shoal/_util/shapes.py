"""A mesh's named axes."""

import itertools
import math
import operator
from collections.abc import Mapping
from typing import TypeAlias

Shape: TypeAlias = int | Mapping[str, int]
"""4, or {"dp": 2, "tp": 2}. The last axis varies fastest."""

FLAT_AXIS = "rank"
MOST_RANKS = 65_536


def axes_of(shape: Shape) -> dict[str, int]:
    axes = dict(shape) if isinstance(shape, Mapping) else {FLAT_AXIS: shape}
    for axis, size in axes.items():
        if not isinstance(axis, str) or isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(
                f"a shape is a number, or axis names with sizes, such as {{'dp': 2}}; not {shape!r}"
            )
    if not axes or min(axes.values()) < 1:
        raise ValueError(f"a shape needs an axis, and a size of 1 or more on each; not {shape!r}")
    axes = {axis: operator.index(size) for axis, size in axes.items()}
    if (ranks := math.prod(axes.values())) > MOST_RANKS:
        raise ValueError(f"a mesh has at most {MOST_RANKS:,} ranks, and the shape {shape!r} has {ranks:,}")
    return axes


def coordinates(shape: Mapping[str, int]) -> list[dict[str, int]]:
    """By rank."""
    return [dict(zip(shape, point, strict=True)) for point in itertools.product(*map(range, shape.values()))]
