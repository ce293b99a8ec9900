"""Reads the tensors that a push is to write, and makes sure that writing them changes the model."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from shoal._errors import Error
from shoal._serde import arrays
from shoal._util.words import first_few

from ._plan.shards import LocalTensor, local_tensor, read

_MOST_NAMED = 4


class Targets:
    def __init__(self) -> None:
        self._checked: dict[str, int] = {}  # addresses
        self._owners: list[Callable[[], object]] = []  # while these live, no copy can take those addresses

    def read(self, weights: Any) -> dict[str, LocalTensor]:
        """When the tensors have moved, their function runs twice: a copy is new each time."""
        held = _writable(weights)
        is_known = _addresses(held) == self._checked and all(owner() is not None for owner in self._owners)
        if is_known or isinstance(weights, Mapping):
            return held
        again = _writable(weights)
        if copies := [
            name for name, one in again.items() if name in held and one.place() != held[name].place()
        ]:
            names = ", ".join(first_few([*map(repr, copies)], _MOST_NAMED))
            raise Error(
                f"the target gives a new copy of {names} each time, so a push would not change its model. "
                "Return its own tensors or views of them, without .to(), .cpu(), .clone() or .contiguous(): "
                "Shoal casts and moves them. To make them anew for each push, use a `before` hook."
            )
        self._checked = _addresses(again)
        owners = [_owner_of(array) for one in held.values() for array in one.arrays]
        del held  # and with it what was only a view of the memory
        self._owners = [owner for owner in owners if owner() is not None]
        return again


def _writable(weights: Any) -> dict[str, LocalTensor]:
    held = {name: local_tensor(name, value) for name, value in dict(read(weights)).items()}
    for name, one in held.items():
        if any(arrays.is_ndarray(array) and not array.flags.writeable for array in one.arrays):
            raise Error(f"weight '{name}' is read-only, so it cannot be a target")
    return held


def _addresses(held: Mapping[str, LocalTensor]) -> dict[str, int]:
    return {name: one.address() for name, one in held.items()}


def _owner_of(array: Any) -> Callable[[], object]:
    """A weak reference to what holds its memory."""
    while arrays.is_ndarray(array) and arrays.is_ndarray(array.base):
        array = array.base
    return weakref.ref(array if arrays.is_ndarray(array) else array.untyped_storage())
