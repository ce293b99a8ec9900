"""Who in a mesh gets which rows."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shoal._client.mesh_ref import MeshRef
from shoal._util.shapes import coordinates


def size_along(mesh: MeshRef, axis: str) -> int:
    if axis not in mesh.shape:
        raise ValueError(f"mesh '{mesh.name}' has no axis {axis!r}; its shape is {dict(mesh.shape)}")
    return mesh.shape[axis]


def index_along(mesh: MeshRef, axis: str, index: int) -> int:
    size = size_along(mesh, axis)
    if not -size <= operator.index(index) < size:
        raise IndexError(f"{axis}={index} is outside mesh '{mesh.name}', whose shape is {dict(mesh.shape)}")
    return operator.index(index) % size


@dataclass(frozen=True)
class Layout:
    """Who gets which rows, and whose result counts. Each field has one entry for each rank.

    Ranks of one `group` get the same rows, and groups take their rows in ascending order. One rank in each
    group `answers`. A rank that is not `fed` is called with None in place of the rows.

    Wherever a Layout is taken, an axis name is short for `Layout.of(mesh, axis)`.
    """

    group: Sequence[int]
    answers: Sequence[bool]
    fed: Sequence[bool] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", tuple(map(operator.index, self.group)))
        for field in ("answers", "fed"):
            if (given := getattr(self, field)) is not None:
                object.__setattr__(self, field, flags := tuple(map(bool, given)))
                if len(flags) != len(self.group):
                    raise ValueError(
                        f"a Layout has {len(self.group)} ranks in `group` but {len(flags)} in `{field}`"
                    )
        answering = Counter(itertools.compress(self.group, self.answers))
        fed = set(self.group if self.fed is None else itertools.compress(self.group, self.fed))
        for group in self.group:
            if answering[group] != 1:
                raise ValueError(
                    f"one rank in each group must answer, but in group {group}, {answering[group]} do"
                )
            if group not in fed:
                raise ValueError(f"no rank in group {group} is fed, so its rows would be lost")

    @classmethod
    def of(
        cls, mesh: MeshRef, axis: str, *, answers: Mapping[str, int] | None = None, feed_first: bool = False
    ) -> Layout:
        """One group for each index along `axis`.

        The rank at 0 on the other axes answers, unless `answers` says otherwise: `{"pp": -1}` takes results
        from the last pipeline stage. With `feed_first`, only each group's first rank gets the rows.
        """
        size_along(mesh, axis)
        if answers and axis in answers:
            raise ValueError(
                f"`answers` picks a rank within each group, so it cannot name {axis!r}, their axis"
            )
        first = {other: 0 for other in mesh.shape if other != axis}
        answering = first | {
            other: index_along(mesh, other, index) for other, index in (answers or {}).items()
        }
        points = coordinates(mesh.shape)
        return cls(
            [point[axis] for point in points],
            [answering.items() <= point.items() for point in points],
            [first.items() <= point.items() for point in points] if feed_first else None,
        )


def resolve(mesh: MeshRef, along: str | Layout | None) -> Layout:
    """The layout that `along` stands for, with its groups numbered from 0."""
    if along is None:
        if len(mesh.shape) > 1:
            raise ValueError(
                f"mesh '{mesh.name}' has the axes {list(mesh.shape)}; say which one with `along`"
            )
        return Layout(range(mesh._size), [True] * mesh._size)
    if isinstance(along, str):
        return Layout.of(mesh, along)
    if not isinstance(along, Layout):
        raise TypeError(f"`along` is an axis name or a Layout, not {along!r}")
    if len(along.group) != mesh._size:
        raise ValueError(f"the Layout has {len(along.group)} ranks, but mesh '{mesh.name}' has {mesh._size}")
    numbers = {group: number for number, group in enumerate(sorted(set(along.group)))}
    return Layout([numbers[group] for group in along.group], along.answers, along.fed)
