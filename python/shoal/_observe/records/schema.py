"""Checks what was read as JSON against type hints, so that no reader further on meets a damaged value."""

import contextlib
import dataclasses
import functools
import itertools
import math
import reprlib
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

# It takes all the values that have one place in the schema, which for a large run is many times faster than
# taking each. Its error is exact only for a single value, so a container goes over its parts again for one.
_Check = Callable[[list[Any]], None]

# Numbers are written from 64 bits. Sums and products of larger ones could overflow a float.
_LARGEST = 2**64
_WORDS: dict[type, str] = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class Damaged(ValueError):
    def __init__(self, trouble: str) -> None:
        self.trouble, self.place = trouble, ""

    def __str__(self) -> str:
        return f"{self.place.removeprefix('.') or 'it'} {self.trouble}"


def check(value: object, schema: Any) -> None:
    """A dataclass or TypedDict stands for an object, which may have more keys."""
    _check_for(schema)([value])


@functools.cache
def _check_for(schema: Any) -> _Check:
    origin, inner = typing.get_origin(schema), typing.get_args(schema)
    if schema is Any:
        return lambda _: None
    if schema in (int, float):
        return _expect(_WORDS[schema], lambda values: _are(values, int, schema) and _are_small(values))
    if schema in (str, bool):
        return _expect(_WORDS[schema], lambda values: _are(values, schema))
    if origin is typing.Literal:
        return _expect(f"one of {', '.join(inner)}", lambda values: all(map(inner.__contains__, values)))
    if origin in (types.UnionType, typing.Union):  # with None
        some = _check_for(inner[0])
        return lambda values: some([value for value in values if value is not None])
    if origin in (list, tuple):
        return _container(list, _check_for(inner[0]))
    if origin is dict:
        return _container(dict, _check_for(inner[1]))
    checks = {key: _check_for(hint) for key, hint in typing.get_type_hints(schema).items()}
    whole = _record(checks, _needed_keys(schema))
    if getattr(schema, "MAY_BE_NUMBER", False):
        return lambda values: whole([value for value in values if type(value) is not int])
    return whole


def _are(values: list[Any], *kinds: type) -> bool:
    return set(map(type, values)).issubset(kinds)


def _are_small(numbers: list[Any]) -> bool:
    """A NaN can hide from max(), but not from sum()."""
    return max(map(abs, numbers), default=0) < _LARGEST and not math.isnan(sum(numbers))


def _needed_keys(schema: Any) -> set[str]:
    if not dataclasses.is_dataclass(schema):
        return set(getattr(schema, "__required_keys__", schema.__annotations__))
    fields = dataclasses.fields(schema)
    return {field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING}


def _expect(words: str, are_right: Callable[[list[Any]], bool]) -> _Check:
    def check_all(values: list[Any]) -> None:
        if not are_right(values):
            raise Damaged(f"is {reprlib.repr(values[0])}, where {words} belongs")

    return check_all


def _container(kind: type, check_parts: _Check) -> _Check:
    check_kind = _expect(_WORDS[kind], lambda values: _are(values, kind))

    def check_all(values: list[Any]) -> None:
        check_kind(values)
        try:
            check_parts(
                list(itertools.chain.from_iterable(map(dict.values, values) if kind is dict else values))
            )
        except Damaged:
            for key, part in values[0].items() if kind is dict else enumerate(values[0]):
                with _at(f".{key}" if kind is dict else f"[{key}]"):
                    check_parts([part])
            raise

    return check_all


def _record(checks: dict[str, _Check], needed: set[str]) -> _Check:
    check_kind = _expect(_WORDS[dict], lambda values: _are(values, dict))

    def check_all(records: list[Any]) -> None:
        check_kind(records)
        for key, check_column in checks.items() if records else ():
            with _at(f".{key}"):
                column = [record[key] for record in records if key in record]
                if key in needed and len(column) < len(records):
                    raise Damaged("is missing")
                check_column(column)

    return check_all


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        error.place = place + error.place
        raise
