"""Rows of JSON: an object on each line, an array of objects, or one document that holds a table."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from shoal.recipes import BadInput
from shoal.recipes._console import warn
from shoal.recipes._tables.row import Malformed, Row, plain

_BETWEEN_ITEMS = re.compile(r"[\s,\ufeff]*")  # joined files keep each part's byte-order mark
_OPENS_A_DOCUMENT = re.compile(r"\{(.*[\[{])? *\n")
_UNREADABLE = ValueError, RecursionError  # also a repeated key, too many digits, or too deep


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common()[0][0]!r} is there twice")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def read(path: Path, text: str, wanted: Collection[str]) -> Iterator[Row | Malformed]:
    start = _next_item(text, 0)
    if text.startswith("[", start):
        return _items(path, text, start + 1, in_array=True)
    try:
        first, end = _DECODER.raw_decode(text, start)
    except _UNREADABLE:
        return _items(path, text, start) if _OPENS_A_DOCUMENT.match(text, start) else _lines(path, text)
    is_document = isinstance(first, dict) and _next_item(text, end) == len(text)
    if is_document and (rows := _table_in(path, first, wanted)) is not None:
        return rows
    return _items(path, text, start) if text.count("\n", start, end) else _lines(path, text)


def _lines(path: Path, text: str) -> Iterator[Row | Malformed]:
    name = str(path)
    # Not `splitlines`, which also cuts at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip().removesuffix(","):
            place = f"{name}, line {number}"
            try:
                value = _DECODER.decode(line)
            except _UNREADABLE as error:
                yield Malformed(place, _cause(error))
            else:
                yield _row(place, value)


def _items(path: Path, text: str, position: int, in_array: bool = False) -> Iterator[Row | Malformed]:
    """Values that follow each other. One at a time, since the parser does not say where each begins."""
    name, line, counted = str(path), 1, 0
    while (start := _next_item(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        if in_array and text[start] == "]":
            if _next_item(text, start + 1) < len(text):
                raise BadInput(f"{path}, line {line}: there is more after the array's end")
            return
        try:
            value, position = _DECODER.raw_decode(text, start)
        except _UNREADABLE as error:
            raise BadInput(f"{path}, line {getattr(error, 'lineno', line)}: {_cause(error)}") from None
        yield _row(f"{name}, line {line}", value)
    if in_array:
        raise BadInput(f"{path}, line {line}: the array is never closed. The file may be cut short")


def _table_in(
    path: Path, document: dict[str, Any], wanted: Collection[str]
) -> Iterator[Row | Malformed] | None:
    """The rows of a file that is one object, in a layout of pandas' or under a key. None if it is a row."""
    values = list(document.values())
    if _has_any(document, wanted):
        if path.suffix.casefold() != ".json" or not _are_columns(values):
            return None
        keys = values[0] if isinstance(values[0], dict) else range(len(values[0]))
        items = [{name: column[key] for name, column in document.items()} for key in keys]
    elif values and all(_has_any(value, wanted) and not _are_columns([*value.values()]) for value in values):
        return (_row(f"{path}, key {key!r}", value) for key, value in document.items())
    elif _is_split(names := document.get("columns", ()), cells := document.get("data", ())):
        items = [dict(zip(names, row, strict=True)) for row in cells]
    elif (key := _key_of_rows(path, document, wanted)) is None:
        return None
    else:
        if others := [name for name in document if name != key]:
            warn(f"{path}: the rows are under {key!r}. Not read: {', '.join(map(repr, others))}")
        if isinstance(items := document[key], dict):
            return _table_in(path, items, wanted)
    return (_row(f"{path}, row {number}", item) for number, item in enumerate(items, start=1))


def _key_of_rows(path: Path, document: dict[str, Any], wanted: Collection[str]) -> str | None:
    def holds_rows(value: object) -> bool:
        if isinstance(value, dict):
            return _has_any(value, wanted) or any(map(holds_rows, value.values()))
        return isinstance(value, list) and any(_has_any(item, wanted) for item in value)

    keys = [key for key, value in document.items() if holds_rows(value)]
    if len(keys) > 1:
        raise BadInput(f"{path} has rows under each of {', '.join(map(repr, keys))}. Save one as a file")
    # Rows that lack the wanted names are still rows, so that the error can say which names they have.
    keys = keys or [key for key, value in document.items() if _is_list_of(dict, value)]
    return keys[0] if len(keys) == 1 else None


def _has_any(value: object, wanted: Collection[str]) -> bool:
    return isinstance(value, dict) and any(plain(name) in wanted for name in value)


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _are_columns(values: list[Any]) -> bool:
    if _is_list_of(dict, values):
        return all(value.keys() == values[0].keys() for value in values)
    return _is_list_of(list, values) and len(set(map(len, values))) == 1


def _is_split(names: Any, cells: Any) -> bool:
    if not (_is_list_of(str, names) and _is_list_of(list, cells)):
        return False
    return {len(set(names)), *map(len, cells)} == {len(names)}


def _row(place: str, value: object) -> Row | Malformed:
    if not isinstance(value, dict):
        return Malformed(place, 'not a JSON object. A row looks like {"name": value, ...}')
    return Row(place, value)


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    where = f"column {error.colno}, " + (f"before {found!r}" if found else "the line's end")
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {where})"


def _next_item(text: str, position: int) -> int:
    return _BETWEEN_ITEMS.match(text, position).end()  # type: ignore[union-attr]
