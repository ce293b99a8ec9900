"""Argument markers. Each is typed as the value that the method will receive."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar, cast, overload

from shoal._client.future import Future
from shoal._client.layout import Layout
from shoal._serde.batch.cutting import Cut, as_costs
from shoal._serde.batch.frames import library_of
from shoal._serde.unpickling import Whole

A = TypeVar("A")
Uneven = Literal["allow", "pad", "error"]


class Marker:
    """Not a dataclass, which a batch would take for structure."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"shoal.{type(self).__name__.lower()}() can only be used in the arguments of a call")


class Each(Marker):
    def __init__(self, values: list[Any]) -> None:
        self.values = values


class After(Marker):
    def __init__(self, future: Future[Any]) -> None:
        self.future = future


class Rows(Marker):
    def __init__(self, batch: Any, along: str | Layout | None, cut: Cut) -> None:
        self.batch = batch
        self.along = along
        self.cut = cut


def each(values: Sequence[A]) -> A:
    """Gives each rank its own value."""
    is_table = (library := library_of(values)) and library.column_names(values)  # it would yield its columns
    if (
        is_table
        or isinstance(values, str | bytes | Mapping | set | frozenset)
        or not hasattr(values, "__iter__")
    ):
        raise TypeError(
            f"each() takes a sequence with one value for each rank, not a {type(values).__name__}"
        )
    return cast(A, Each(list(values)))


def whole(value: A) -> A:
    """Inside a batch: this is not rows, so every rank gets all of it.

    In a result of `map` it is not joined, and becomes a `PerRank`. Whoever receives it gets the plain value.
    """
    return cast(A, Whole(value))


def after(future: Future[A]) -> A:
    """Another call's result, sent from worker to worker. The call keeps its place in the queue meanwhile."""
    if not isinstance(future, Future):
        raise TypeError(f"after() takes a shoal.Future, not a {type(future).__name__}")
    return cast(A, After(future))


@overload
def rows(
    batch: Future[A],
    along: str | Layout | None = None,
    *,
    uneven: Uneven = "allow",
    cost: str | Sequence[float] | None = None,
    together: int = 1,
) -> A: ...
@overload
def rows(
    batch: A | Future[A],
    along: str | Layout | None = None,
    *,
    uneven: Uneven = "allow",
    cost: str | Sequence[float] | None = None,
    together: int = 1,
) -> A: ...
def rows(
    batch: A | Future[A],
    along: str | Layout | None = None,
    *,
    uneven: Uneven = "allow",
    cost: str | Sequence[float] | None = None,
    together: int = 1,
) -> A:
    """Gives each rank its rows of a batch, or of another call's result.

    Args:
        along: An axis or a Layout. May be left out on a mesh with one axis, and as `map`'s first argument.
        uneven: What to do if the rows do not divide evenly. Padding repeats real rows, at the end of a
            rank's piece; `context().padding` counts them.
        cost: Balances the pieces by this: the name of a column or of the rows' field, or a number for each.
        together: This many consecutive rows stay on one rank.
    """
    if uneven not in ("allow", "pad", "error"):
        raise ValueError(f"uneven is 'allow', 'pad' or 'error', not {uneven!r}")
    if operator.index(together) < 1:
        raise ValueError(f"together must be at least 1, not {together}")
    costs = cost if cost is None or isinstance(cost, str) else as_costs(cost)
    source = batch.future if isinstance(batch, After) else batch
    return cast(A, Rows(source, along, Cut(uneven, costs, operator.index(together))))
