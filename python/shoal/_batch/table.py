"""A batch, or the results of many ranks, as a flat list of columns and the skeleton that they fit into."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .. import _core
from .._errors import Error
from .columns import Column, SharedOffsets, is_column, row_count, row_type
from .structure import DEEPEST, TOO_DEEP, UNPACKED, Branch, Opaque, open_branch

if TYPE_CHECKING:
    from .._core import Share

T_co = TypeVar("T_co", covariant=True)

# None marks the place of the next column.
Skeleton = Branch | Opaque | None


class PerRank(tuple[T_co, ...]):
    """What a value that is not a column becomes in a joined result: one entry for each answering rank.

    A rank whose result lacks the value has None.
    """

    __module__ = "shoal"
    __slots__ = ()

    def __repr__(self) -> str:
        return f"PerRank({list(self)!r})"


class Reordered(NamedTuple):
    """A rank's result for rows that were padded or balanced, with what it takes to undo that."""

    value: Any
    share: Share


def fill(skeleton: Skeleton, columns: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(columns)
    if isinstance(skeleton, Opaque):
        return skeleton.value
    return skeleton.make({key: fill(child, columns) for key, child in skeleton.children.items()})


class Table:
    skeleton: Skeleton

    def __init__(self) -> None:
        self.columns: list[Column] = []

    @classmethod
    def of_batch(cls, batch: object) -> Table:
        table = cls()
        table.skeleton = table._dissect(batch, "")
        return table

    @classmethod
    def of_results(cls, results: Sequence[Any]) -> Table:
        """Joins the results of `map`, one for each group."""
        shares = [result.share for result in results if isinstance(result, Reordered)]
        table = cls()
        table.skeleton = table._join([result.value for result in results] if shares else results, shares, "")
        return table

    def row_count(self) -> int:
        if not self.columns:
            raise ValueError(
                "there are no rows to cut: the batch holds no list or array. "
                "For a batch class of your own, see shoal.register_batch()."
            )
        first = self.columns[0]
        for column in self.columns:
            if len(column) != len(first):
                raise ValueError(
                    f"columns differ in length: '{first.name}' has {len(first)} rows and '{column.name}' has "
                    f"{len(column)}. Every list and array in a batch is a column; pass others as arguments."
                )
        return len(first)

    def column(self, name: str) -> Any:
        for column in self.columns:
            if column.name == name:
                return column.gather({})
        raise ValueError(
            f"there is no column {name!r}; the columns are {[column.name for column in self.columns]}"
        )

    def gather(self) -> Any:
        offsets: SharedOffsets = {}
        return fill(self.skeleton, (column.gather(offsets) for column in self.columns))

    def _dissect(self, value: object, name: str, depth: int = 0) -> Skeleton:
        if branch := open_branch(value):
            if depth == DEEPEST:
                raise ValueError(f"the batch cannot be cut at '{name:.40}...': {TOO_DEEP}")
            children = branch.children.items()
            return Branch(
                branch.make,
                {key: self._dissect(child, _inside(name, key), depth + 1) for key, child in children},
            )
        if is_column(value):
            rows = row_count(value)
            self.columns.append(Column(name, [value], [(0, 0, rows)] if rows else []))
            return None
        return value if isinstance(value, Opaque) else Opaque(value)

    def _join(self, values: Sequence[Any], shares: list[Share], name: str, depth: int = 0) -> Skeleton:
        # A rank with no rows may not know the structure, and return None or [] in its place.
        branches = [open_branch(value) for value in values]
        filled = [group for group, value in enumerate(values) if not _is_blank(value, branches[group])]
        telling = filled or range(len(values))
        models = [branch for group in telling if (branch := branches[group])]
        forms = {group: _form_of(values[group]) for group in filled}
        odd = next((group for group in filled if forms[group] != forms[filled[0]]), None)
        if odd is not None:
            if any(Table.of_batch(values[group]).columns for group in filled):
                raise _cannot_join(
                    name, f"group {filled[0]} gave {forms[filled[0]]}, and group {odd} {forms[odd]}"
                )
        elif models:
            if depth == DEEPEST:
                raise _cannot_join(f"{name:.40}...", TOO_DEEP)
            keys = dict.fromkeys(key for model in models for key in model.children)
            children = {
                key: self._join(
                    [branch and branch.children.get(key) for branch in branches],
                    shares,
                    _inside(name, key),
                    depth + 1,
                )
                for key in keys
            }
            return Branch(models[0].make, children)
        elif any(is_column(values[group]) for group in telling):
            self.columns.append(_join_column(values, filled, shares, name))
            return None
        return Opaque(PerRank(value.value if isinstance(value, Opaque) else value for value in values))


def _inside(name: str, key: object) -> str:
    if key == UNPACKED:
        return name
    return f"{name}.{key}" if name else str(key)


def _is_blank(value: object, branch: Branch | None) -> bool:
    if branch:
        return not branch.children
    if isinstance(value, Opaque):
        return value.value is None
    return value is None or (is_column(value) and row_count(value) == 0)


def _form_of(value: object) -> str:
    """Values can be joined if this is the same."""
    if is_column(value):
        return row_type(value)
    if type(value) is tuple:
        return f"a tuple of {len(value)}"
    return "one value for all rows" if isinstance(value, Opaque) else f"a {type(value).__name__}"


def _cannot_join(name: str, reason: object) -> Error:
    subject = f"column '{name}' of the result" if name else "the result"
    return Error(f"{subject} cannot be joined: {reason}")


def _join_column(values: Sequence[Any], filled: list[int], shares: list[Share], name: str) -> Column:
    place = {group: index for index, group in enumerate(filled)}
    counts = [row_count(value) if group in place else 0 for group, value in enumerate(values)]
    try:
        runs = _core.join(shares, counts) if shares else [(group, 0, counts[group]) for group in filled]
    except ValueError as error:
        raise _cannot_join(name, error) from None
    pieces = [values[group] for group in filled] or [next(filter(is_column, values))]
    return Column(name, pieces, [(place[group], start, count) for group, start, count in runs])


def join_results(results: list[Any]) -> Any:
    return Table.of_results(results).gather()
