"""The results of `map`, one for each group, as the columns and skeleton of one batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from shoal import _core
from shoal._errors import Error

from .. import arrays
from ..unpickling import Whole
from .attributes import is_same
from .columns import Column, is_column, row_count, row_type
from .frames import PANDAS, is_instance, library_of
from .not_rows import ambiguity, check_attributes, may_be_rows
from .structure import (
    DEEPEST,
    TOO_DEEP,
    UNPACKED,
    Branch,
    Opaque,
    PerRank,
    Skeleton,
    keeping,
    name_inside,
    open_branch,
    own_attributes,
    walk,
)


class Answer(NamedTuple):
    """A rank's result, where it takes more than that to join it."""

    value: Any
    share: _core.Share | None  # if its rows were padded or balanced
    whole: tuple[str, ...]  # the names of values that are not rows


class Join:
    def __init__(self, results: Sequence[Any]) -> None:
        self.columns: list[Column] = []
        self._shares: list[_core.Share] = []
        self._whole: set[str] = set()
        self._has_rows: dict[int, str] = {}  # a column in which the group has some
        self._lacks: dict[int, str] = {}  # one that it has left out, and in which others have rows
        values = list(results)
        for group, result in enumerate(results):
            if type(result) is Answer:
                values[group] = result.value
                self._shares += [result.share] if result.share else []
                self._whole.update(result.whole)
        self.skeleton = self._join(values, "", 0)
        for group, name in self._lacks.items():
            if group in self._has_rows:
                raise _cannot_join(
                    name,
                    f"group {group} lacks it, but has rows in '{self._has_rows[group]}'. Return it from "
                    "every rank: with a value for each row, or empty if it is a list of something else",
                )

    def _join(self, values: Sequence[Any], name: str, depth: int) -> Skeleton:
        if name in self._whole or Whole in map(type, values):
            return _per_rank(values)
        # A rank with no rows may not know the structure, and return None or [] in its place.
        branches = [open_branch(value) for value in values]
        forms = {
            group: form for group, value in enumerate(values) if (form := _form_of(value, branches[group]))
        }
        filled = list(forms)
        telling = filled or range(len(values))
        odd = next((group for group in filled if forms[group] != forms[filled[0]]), None)
        if odd is not None:
            if any(is_column(held) for group in filled for _, held, _ in walk(values[group])):
                raise _cannot_join(
                    name, f"group {filled[0]} gave {forms[filled[0]]}, and group {odd} {forms[odd]}"
                )
        elif models := {group: branch for group in telling if (branch := branches[group])}:
            return self._join_branches(values, branches, models, name, depth)
        elif any(is_column(values[group]) for group in telling):
            self.columns.append(self._join_column(values, filled, name))
            return None
        for group in filled:
            self._check_kept_apart(values[group], name)
        return _per_rank(values)

    def _join_branches(
        self,
        values: Sequence[Any],
        branches: list[Branch | None],
        models: dict[int, Branch],
        name: str,
        depth: int,
    ) -> Branch:
        if depth == DEEPEST:
            raise _cannot_join(f"{name:.40}...", TOO_DEEP)
        columns = len(self.columns)
        keys = dict.fromkeys(key for model in models.values() for key in model.children)
        children = {
            key: self._join(
                [branch and branch.children.get(key) for branch in branches],
                name_inside(name, key),
                depth + 1,
            )
            for key in keys
        }
        own: dict[str, Any] = {}
        for group, model in models.items():
            if attributes := own_attributes(model):
                own |= attributes
                if len(self.columns) > columns:
                    check_attributes(name, values[group], attributes, self._whole)
        for key in own:
            given = [branch and branch.attributes and branch.attributes.get(key) for branch in branches]
            if not all(is_same(given[group], own[key]) for group in models):
                own[key] = PerRank(given)
        return Branch(keeping(own, next(iter(models.values())).make), children)

    def _join_column(self, values: Sequence[Any], filled: list[int], name: str) -> Column:
        counts = [0] * len(values)
        for group in filled:
            counts[group] = row_count(values[group])
            self._has_rows[group] = name
        if 0 < len(filled) < len(values):
            self._lacks |= {group: name for group, value in enumerate(values) if value is None}
        try:
            runs = _core.join(self._shares, counts) if self._shares else [(g, 0, counts[g]) for g in filled]
        except ValueError as error:
            raise _cannot_join(name, error) from None
        place = {group: index for index, group in enumerate(filled)}
        pieces = [values[group] for group in filled] or [next(filter(is_column, values))]
        column = Column(name, pieces, [(place[group], start, count) for group, start, count in runs])
        # Each rank has numbered its rows from 0, where one process would have numbered them all.
        if library_of(pieces[0]) is PANDAS and all(map(PANDAS.has_default_labels, pieces)):
            return Column.of(name, column.gather({}).reset_index(drop=True))
        return column

    def _check_kept_apart(self, value: Any, name: str) -> None:
        """What may be rows can be kept for each rank only while the ranks' order is the rows' too."""
        if arrays.is_tensor(value) and value.ndim:
            raise _cannot_join(name, ambiguity("", value))
        for place, held, branch in walk(value, name) if self._shares else ():
            if place not in self._whole and not branch and (is_column(held) or may_be_rows(held)):
                odd = value if is_column(held) else held
                raise _cannot_join(name, f"the rows were padded or balanced, and {ambiguity('', odd)}")


def _per_rank(values: Sequence[Any]) -> Opaque:
    return Opaque(PerRank(value.value if isinstance(value, Opaque | Whole) else value for value in values))


def _form_of(value: Any, branch: Branch | None) -> str | None:
    """Values can be joined if this is the same. One that is blank has none."""
    if branch:
        rows = branch.children.get(UNPACKED)
        if not branch.children or (rows is not None and is_column(rows) and not row_count(rows)):
            return None
        if type(value) is tuple:
            return f"a tuple of {len(value)}"
        if rows is not None and is_instance(value, "datasets", "Dataset"):
            return f"a Dataset of {value.features}"
    elif is_column(value):
        return row_type(value) if row_count(value) else None
    elif isinstance(value, Opaque):
        return None if value.value is None else "one value for all rows"
    return None if value is None else f"a {type(value).__name__}"


def _cannot_join(name: str, reason: object) -> Error:
    subject = f"column '{name}' of the result" if name else "the result"
    return Error(f"{subject} cannot be joined: {reason}")
