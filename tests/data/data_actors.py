"""Actors and batch classes that workers import. Nothing here loads torch."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple


class Runner:
    """Runs the test's own function, so that one mesh serves a whole module."""

    def __init__(self, given=None):
        self.given = given

    def echo(self, value):
        return value

    def apply(self, value, function, *args, **kwargs):
        return function(value, *args, **kwargs)

    def run(self, function, *args):
        return function(self, *args)

    async def apply_async(self, value, function):
        return function(value)

    def items(self, value, function):
        yield from function(value)


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclass(frozen=True, slots=True)
class Episode:
    steps: Any
    source: Any = "here"


@dataclass
class Scaled:
    values: Any

    def __post_init__(self):
        self.values = [2 * value for value in self.values]


@dataclass
class Width:
    columns: int


class Size(Width, Enum):
    SMALL = 1


class Proto:
    """A framework's own batch class."""

    def __init__(self, columns, meta):
        self.columns = columns
        self.meta = meta


class Labelled(dict):
    def __init__(self, label="", **columns):
        super().__init__(columns)
        self.label = label


class CountsPicklings:
    picklings = 0

    def __reduce__(self):
        CountsPicklings.picklings += 1
        return CountsPicklings, ()


class CountsUnpicklings:
    unpicklings = 0

    def __reduce__(self):
        return CountsUnpicklings, (), True

    def __setstate__(self, _):
        CountsUnpicklings.unpicklings += 1
