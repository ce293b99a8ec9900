"""A pool's keys as text, which is equal in every process if the keys are. Hashes and pickles are not."""

import dataclasses
import enum
import numbers
import os
import sys
from collections.abc import Hashable
from typing import Any


def text_of(key: Hashable) -> str:
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, numbers.Integral):
        return str(int(key))
    if isinstance(key, numbers.Number) and hasattr(key, "as_integer_ratio") and key == key:
        return _text_of_real(key)
    if isinstance(key, bytes):
        return bytes.__repr__(key)
    if isinstance(key, tuple):
        return f"({', '.join(map(text_of, key))})"
    if isinstance(key, frozenset):
        return f"{{{', '.join(sorted(map(text_of, key)))}}}"
    return _text_of_object(key)


def _text_of_real(key: Any) -> str:
    try:
        numerator, denominator = key.as_integer_ratio()
    except OverflowError:  # it is infinite
        return repr(float(key))
    if denominator == 1:
        return str(numerator)
    return repr(float(key)) if float(key) == key else f"{numerator}/{denominator}"


def _text_of_object(key: Any) -> str:
    name = type(key).__qualname__
    if key is None:
        return "None"
    if isinstance(key, enum.Enum):
        return f"{name}.{key.name}"
    if isinstance(key, (os.PathLike, getattr(sys.modules.get("uuid"), "UUID", ()))):
        return f"{name}({str(key)!r})"
    if dataclasses.is_dataclass(key) and type(key).__hash__ not in (None, object.__hash__):
        values = tuple(getattr(key, field.name) for field in dataclasses.fields(key) if field.compare)
        return f"{name}{text_of(values)}"
    raise TypeError(
        f"{key!r:.80} cannot be a key, since other processes could not tell what equals it. Use a string, a "
        "number, bytes, a UUID, a path, an enum, or a tuple or frozen dataclass of those."
    )
