"""Users' own batch classes. Hooks travel with each call that may need them, so one registration will do."""

import functools
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

B = TypeVar("B")

Hooks = tuple[Callable[[Any], Any], Callable[[Any], Any]]

# By the class's name, and pickled, so that a worker imports nothing for a class it never meets.
registry: dict[tuple[str, str], bytes] = {}
_registered_here: dict[type, Hooks] = {}


def register_batch(kind: type[B], unpack: Callable[[B], Any], pack: Callable[[Any], B]) -> None:
    """Teaches `rows` and `map` a batch class, by way of plain containers of columns.

    `unpack` turns an instance into dicts, tuples and dataclasses of columns, and `pack` does the reverse.
    `unpack` marks metadata with `whole`. In a joined result, `pack` gets a `PerRank` for each value that is
    not a column.
    """
    from ..pickling import dumps_in_band

    if not isinstance(kind, type) or not callable(unpack) or not callable(pack):
        raise TypeError("register_batch() takes a class and two functions")
    registry[kind.__module__, kind.__name__] = dumps_in_band((unpack, pack))
    _registered_here[kind] = unpack, pack


def hooks_for(kind: type) -> Hooks | None:
    for base in kind.__mro__ if registry else ():
        if base in _registered_here:
            return _registered_here[base]
        if pickled := registry.get((base.__module__, base.__name__)):
            return _load(pickled)
    return None


@functools.lru_cache(maxsize=64)
def _load(pickled: bytes) -> Hooks:
    hooks: Hooks = pickle.loads(pickled)
    return hooks
