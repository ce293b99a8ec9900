"""A batch, or the results of many ranks, as a flat list of columns and the skeleton that they fit into."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shoal._errors import Error

from .columns import Column, SharedOffsets, is_column
from .frames import library_of
from .joining import Join
from .not_rows import MARKED, ambiguity, check_attributes, may_be_rows
from .structure import (
    DEEPEST,
    TOO_DEEP,
    UNPACKED,
    Branch,
    Opaque,
    Skeleton,
    fill,
    keeping,
    name_inside,
    open_branch,
    own_attributes,
    walk,
)


class FlatBatch:
    def __init__(self, skeleton: Skeleton, columns: list[Column]) -> None:
        self.skeleton = skeleton
        self.columns = columns

    @classmethod
    def of_batch(cls, batch: object, whole: Collection[str] = ()) -> FlatBatch:
        """`whole` names values whose marks have been taken off."""
        columns: list[Column] = []
        return cls(_dissect(batch, "", 0, columns, whole), columns)

    @classmethod
    def of_results(cls, results: Sequence[Any]) -> FlatBatch:
        """Joins the results of `map`, one for each group."""
        try:
            join = Join(results)
        except TypeError as error:
            raise Error(f"the result cannot be joined: {error}") from error
        return cls(join.skeleton, join.columns)

    def row_count(self) -> int:
        if not self.columns:
            raise ValueError(
                "there are no rows to cut: the batch holds no list, array or table. "
                "For a batch class of your own, see shoal.register_batch()."
            )
        first, rows = self.columns[0], len(self.columns[0])
        for column in self.columns[1:]:
            if len(column) != rows:
                raise ValueError(
                    f"columns differ in length: '{first.name}' has {rows} rows and '{column.name}' has "
                    f"{len(column)}. Every list, array and table in a batch is a column, in a tuple too. "
                    "Use shoal.whole(x) for one that is not rows, and list(x) for a tuple of rows."
                )
        return rows

    def column(self, name: str) -> Any:
        """It may be one inside a table, or a field of the rows of a list."""
        names = []
        for column in self.columns:
            if column.name == name:
                return column.gather({})
            library = library_of(column.pieces[0])
            keys = library.column_names(column.pieces[0]) if library else []
            inside = {name_inside(column.name, key): key for key in keys}
            if name in inside:
                return Column(name, [piece[inside[name]] for piece in column.pieces], column.runs).gather({})
            names += list(inside) or [column.name]
        for column in self.columns:
            prefix = column.name and f"{column.name}."
            if isinstance(column.pieces[0], list) and name.startswith(prefix):
                path = name.removeprefix(prefix)
                return [field_of(item, path, row) for row, item in enumerate(column.gather({}))]
        raise ValueError(f"there is no column {name!r}; the columns are {names}")

    def gather(self) -> Any:
        offsets: SharedOffsets = {}
        return fill(self.skeleton, (column.gather(offsets) for column in self.columns))


def field_of(item: Any, path: str, row: int) -> Any:
    """What a dotted path of keys and attributes leads to."""
    rest = path
    while rest:
        is_mapping = isinstance(item, Mapping)
        key, _, rest = (rest, "", "") if is_mapping and rest in item else rest.partition(".")
        if not (key in item if is_mapping else hasattr(item, key)):
            has = f"the keys {list(item)}" if is_mapping else f"a {type(item).__name__}"
            raise ValueError(f"there is no column {path!r}: for {key!r}, row {row} has only {has}")
        item = item[key] if is_mapping else getattr(item, key)
    return item


def join_results(results: list[Any]) -> Any:
    return FlatBatch.of_results(results).gather()


def _dissect(value: Any, name: str, depth: int, columns: list[Column], whole: Collection[str]) -> Skeleton:
    """Adds the value's columns to `columns`."""
    if name in whole:
        return Opaque(value)
    branch = open_branch(value)
    if not branch and is_column(value):
        columns.append(Column.of(name, value))
        return None
    if not branch and not isinstance(value, Mapping):
        if may_be_rows(value):
            raise TypeError(ambiguity(name, value))
        return value if isinstance(value, Opaque) else Opaque(value)
    if depth == DEEPEST:
        raise ValueError(f"the batch cannot be cut at '{name:.40}...': {TOO_DEEP}")
    before = len(columns)
    children = {
        key: _dissect(child, name_inside(name, key), depth + 1, columns, whole)
        for key, child in (branch.children if branch else value).items()
    }
    if len(columns) == before and UNPACKED not in children:
        if type(value) is tuple and not _is_all_marked(value, name, whole):
            raise TypeError(ambiguity(name, value))
        return Opaque(value)
    if not branch:
        raise TypeError(ambiguity(name, value))
    if attributes := own_attributes(branch):
        check_attributes(name, value, attributes, whole)
    return Branch(keeping(attributes, branch.make), children)


def _is_all_marked(items: tuple[Any, ...], name: str, whole: Collection[str]) -> bool:
    """As a joined result's `loss, accuracy` is."""
    return all(
        branch or isinstance(value, MARKED) or place in whole for place, value, branch in walk(items, name)
    )
