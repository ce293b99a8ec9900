"""Finds a row's columns by name, however the name is spelt."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shoal.recipes import BadInput
from shoal.recipes._options import several
from shoal.recipes._tables import plain
from shoal.recipes.grpo._data.cells import structure
from shoal.recipes.grpo._options import Options


@functools.lru_cache(1024)
def loose(name: str) -> str:
    """The same for `system_prompt`, `System Prompt` and `systemPrompt`."""
    return re.sub(r"(?<=[^\W_])[\s_-]+", "", plain(name))


class Columns:
    def __init__(self, values: Mapping[str, Any], left: Collection[str] = ()) -> None:
        """`left` are the loose names of columns that are not to be found."""
        self._values = values
        self._names: dict[str, list[str]] = {}
        for name in values:
            if loose(name) not in left:
                self._names.setdefault(loose(name), []).append(name)

    def __iter__(self) -> Iterator[str]:
        return (name for names in self._names.values() for name in names)

    def spellings(self, key: str) -> list[str]:
        return self._names.get(loose(key), [])

    def find(self, *keys: str, flag: str = "") -> tuple[str, Any] | None:
        """The name and the value of the first that the row has. A dot leads into an object.

        `flag` is the option with which the user can choose between names that differ only in spelling.
        """
        for key in keys:
            if len(names := self.spellings(key)) > 1:
                advice = f"Choose one with {flag}" if flag else "Rename one"
                raise BadInput(f"there are columns named both {names[0]!r} and {names[1]!r}. {advice}")
            if names:
                return names[0], self._values[names[0]]
            outer, dot, inner = key.partition(".")
            found = self.named(outer) if dot else None
            value = found and structure(found[1])
            if found and isinstance(value, dict) and (inside := _inside(value).named(inner)):
                return f"{found[0]}.{inside[0]}", inside[1]
        return None

    def named(self, key: str) -> tuple[str, Any] | None:
        """As `find`, for a name that the user gave, whose own spelling comes first."""
        return (key, self._values[key]) if key in self.spellings(key) else self.find(key)


def _inside(value: dict[Any, Any]) -> Columns:
    return Columns({str(name): item for name, item in value.items()})


def left_columns(options: Options) -> set[str]:
    names: list[str] = several(options.leave_column)
    return set(map(loose, names))
