"""What the reader of each format gives."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple


class Row(NamedTuple):
    place: str  # for messages
    columns: dict[str, Any]
    delimiter: str | None = None  # of a CSV file, whose cells are all text
    label: str = ""  # its cell in a first column with no name, where pandas writes its index


class Malformed(NamedTuple):
    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


def plain(name: str) -> str:
    """A column's name as it is compared."""
    return name.strip().casefold()


def repeated_name(names: Iterable[str]) -> str | None:
    """What to say, if two of the names are the same."""
    repeated = [name for name, count in Counter(name.strip() for name in names).items() if count > 1]
    return f"two columns are named {repeated[0]!r}" if repeated else None
