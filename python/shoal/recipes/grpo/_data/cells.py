"""What a row's value holds, whatever the file's format made of it."""

import ast
import json
import re
import warnings
from typing import Any

_ITEM = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|\})(\s+(?=['"{]))?""")


def structure(value: object) -> Any:
    """The list or object that text spells as JSON, Python or NumPy print it; any other value as it is."""
    if not (isinstance(value, str) and re.match(r"\s*[\[{]", value)):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    # NumPy prints no commas, and Python would join `['a' 'b']` into one text.
    with_commas = _ITEM.sub(lambda item: item[1] + "," * bool(item[2]), value.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes
            return ast.literal_eval(with_commas)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls, and chat templates would show them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def describe(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value, default=str)


def squeezed(text: str) -> str:
    """As it is compared."""
    return " ".join(text.casefold().split())
