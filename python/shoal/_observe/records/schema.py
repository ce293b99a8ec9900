"""Checks what was read as JSON against type hints, so that no reader further on meets a damaged value."""

import dataclasses
import functools
import reprlib
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

_Check = Callable[[Any], None]

# Numbers are written from 64 bits. Sums and products of larger ones could overflow a float.
_LARGEST = 2**64
_WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


class Damaged(ValueError):
    def __init__(self, trouble: str) -> None:
        self.trouble, self.place = trouble, ""

    def __str__(self) -> str:
        return f"{self.place.removeprefix('.') or 'it'} {self.trouble}"


def check(value: object, schema: Any) -> None:
    """A dataclass or TypedDict stands for an object, which may have more keys."""
    _check_for(schema)(value)


@functools.cache
def _check_for(schema: Any) -> _Check:
    origin, inner = typing.get_origin(schema), typing.get_args(schema)
    if schema is Any:
        return lambda _: None
    if schema in (int, float):
        return _expect(_WORDS[schema], lambda value: type(value) in (int, schema) and abs(value) < _LARGEST)
    if schema in (str, bool):
        return _expect(_WORDS[schema], lambda value: type(value) is schema)
    if origin is typing.Literal:
        return _expect(f"one of {', '.join(inner)}", inner.__contains__)
    if origin in (types.UnionType, typing.Union):  # with None
        some = _check_for(inner[0])
        return lambda value: None if value is None else some(value)
    if origin in (list, tuple):
        each = _check_for(inner[0])
        return _container(list, lambda items: ((place, each) for place in range(len(items))))
    if origin is dict:
        each = _check_for(inner[1])
        return _container(dict, lambda record: ((key, each) for key in record))
    checks = {key: _check_for(hint) for key, hint in typing.get_type_hints(schema).items()}
    needed = _needed_keys(schema)
    return _container(dict, lambda record: (c for c in checks.items() if c[0] in record or c[0] in needed))


def _needed_keys(schema: Any) -> set[str]:
    if not dataclasses.is_dataclass(schema):
        return set(getattr(schema, "__required_keys__", schema.__annotations__))
    fields = dataclasses.fields(schema)
    return {field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING}


def _expect(words: str, is_right: Callable[[Any], bool]) -> _Check:
    def check_one(value: Any) -> None:
        if not is_right(value):
            raise Damaged(f"is {reprlib.repr(value)}, where {words} belongs")

    return check_one


def _container(kind: type, parts_of: Callable[[Any], Iterable[tuple[Any, _Check]]]) -> _Check:
    check_kind = _expect("a list" if kind is list else "an object", lambda value: type(value) is kind)

    def check_parts(value: Any) -> None:
        check_kind(value)
        for key, check_part in parts_of(value):
            try:
                if kind is dict and key not in value:
                    raise Damaged("is missing")
                check_part(value[key])
            except Damaged as error:
                error.place = (f"[{key}]" if kind is list else f".{key}") + error.place
                raise

    return check_parts
