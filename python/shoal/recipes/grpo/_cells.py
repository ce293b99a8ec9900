"""What a row's value holds, whatever the file's format made of it."""

import ast
import json
import re
import warnings
from typing import Any


def structure(value: object) -> Any:
    """The list or object that text spells in JSON or Python, as in a table; any other value as it is."""
    if not (isinstance(value, str) and re.match(r"\s*[\[{]", value)):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    if re.search(
        r"""(?<![\[{(,:\\\s])(['"])\s+['"]""", value
    ):  # NumPy's `['a' 'b']`, which Python would join
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes
            return ast.literal_eval(value.strip())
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
