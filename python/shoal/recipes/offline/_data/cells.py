"""Turns the cells of a CSV or JSON file into arrays, a column's worth at a time."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes._tables import decimal_mark, read_number
from shoal.recipes.offline._data.packed import unpack
from shoal.recipes.offline._spaces import Array

# With the words that spreadsheets write in the larger European languages.
_TRUTH = dict.fromkeys(("true", "yes", "t", "y", "wahr", "vrai", "verdadero", "vero", "waar"), 1.0)
_TRUTH |= dict.fromkeys(("false", "no", "f", "n", "falsch", "faux", "falso", "onwaar"), 0.0)
_PRINTED = re.compile(r"\s*(\[|[a-z][\w.]*\(|\(.*(, |,\)))")  # but not (5), which may mean -5
_WRAPPING = re.compile(r"\b[a-z_]+=[^,)]*|\b[a-z][\w.]*\(")  # of array([1.], dtype=float32) and its kind
_TO_SPACES = str.maketrans("[](),", "     ")
_PACKED = "BCJNG"  # how LZ4's magic number begins in base64


class BadCell(Exception):
    def __init__(self, index: int, fault: str) -> None:
        self.index, self.fault = index, fault


class Cells:
    """Reads one file's cells, which share a decimal mark."""

    def __init__(self, delimiter: str | None) -> None:
        self._delimiter = delimiter
        self._mark: str | None = None

    def learn_mark(self, cells: Iterable[str]) -> None:
        if not self._mark:
            self._mark = decimal_mark({cell for cell in cells if "." in cell or "," in cell})

    def numbers(self, cells: Sequence[Any]) -> Array:
        """A row for each cell, which is a number or a list of them."""
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            values = self._plain_numbers(cells)
            if not np.isnan(values).any():  # as which NumPy takes a null
                return values
        rows = _each(self._flat, cells)
        usual = int(np.median([len(row) for row in rows]))
        for index, row in enumerate(rows):
            if len(row) != usual:
                raise BadCell(index, f"has {len(row)} numbers, and other rows have {usual}")
        return np.array(rows)

    def steps(self, cells: Sequence[Any]) -> Array:
        """Numbers or times. Anything else is NaN, as the column may then be about something else."""
        with contextlib.suppress(BadCell):
            return self.numbers(cells)[:, :1].reshape(len(cells))
        with contextlib.suppress(ValueError, TypeError):
            return np.array([_seconds(datetime.fromisoformat(cell)) for cell in cells])
        return np.full(len(cells), np.nan)

    def flags(self, cells: Sequence[Any]) -> Array:
        if self._delimiter:
            truths = {cell: _TRUTH.get(cell.strip().casefold()) for cell in set(cells)}
            if None not in truths.values():
                return np.array([truths[cell] for cell in cells]).reshape(len(cells), 1)
        return self.numbers(cells)

    def ids(self, cells: Sequence[Any]) -> Array:
        return np.array(_each(_id, cells))

    def _plain_numbers(self, cells: Sequence[Any]) -> Array:
        """The quick way, for cells that need no judgement."""
        if self._delimiter and (self._mark == "," or (self._delimiter == ";" and not self._mark)):
            if "." in (joined := "\0".join(cells)):
                raise ValueError
            if self._mark:
                cells = joined.replace(",", ".").split("\0", len(cells) - 1)
        return np.array(cells, float).reshape(len(cells), -1)

    def _flat(self, cell: object) -> list[float]:
        if isinstance(cell, dict):  # in the order in which a policy joins them
            cell = [cell[key] for key in sorted(cell)]
        if isinstance(cell, list):
            return [number for item in cell for number in self._flat(item)]
        if isinstance(cell, int | float):
            return [float(cell)]
        if not isinstance(cell, str) or not (text := cell.strip()):
            raise BadInput("has a missing value")
        if _PRINTED.match(text):
            return _printed_list(text)
        if (truth := _TRUTH.get(text.casefold())) is not None:
            return [truth]
        try:
            number = read_number(text, self._delimiter, self._mark)
        except BadInput as error:
            raise BadInput(f"cannot be read: {error}") from None
        return [float(number)] if number is not None else _printed_list(text, brackets=False)


def as_array(cell: object) -> Array:
    """A JSON value that has an item for each step of an episode, as it is nested."""
    if isinstance(cell, str) and cell.startswith(_PACKED) and (unpacked := unpack(cell)) is not None:
        return unpacked
    if isinstance(cell, dict):
        return np.hstack([np.reshape(cell[key], (len(cell[key]), -1)) for key in sorted(cell)])
    return np.asarray(cell)


def _each(read: Callable[[Any], Any], cells: Sequence[Any]) -> list[Any]:
    values: list[Any] = []
    try:
        values.extend(map(read, cells))
    except BadInput as error:
        raise BadCell(len(values), str(error)) from None
    return values


def _printed_list(text: str, brackets: bool = True) -> list[float]:
    """As Python, NumPy, torch or JSON print one."""
    items = text.replace(",", " ")
    if brackets:
        items = (_WRAPPING.sub(" ", text) if "(" in text else text).translate(_TO_SPACES)
    try:
        return list(map(float, items.split()))
    except ValueError:
        if "..." in text:
            raise BadInput("was cut short with '...' when it was printed. Write it with .tolist()") from None
        raise BadInput(f"has {text[:60]!r}, which is not a number") from None


def _id(cell: object) -> str:
    if isinstance(cell, float):
        cell = None if math.isnan(cell) else int(cell) if cell.is_integer() else cell
    if cell is None or not (text := cell.strip() if isinstance(cell, str) else json.dumps(cell)):
        raise BadInput("has a missing value")
    return text


def _seconds(time: datetime) -> float:
    return (time - datetime(2000, 1, 1, tzinfo=time.tzinfo and UTC)).total_seconds()
