"""Reads the tensors that a push is to write, and makes sure that writing them changes the model."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._serde import arrays, cuda
from shoal._util.words import first_few

from ._plan.description import Inventory, Part, read_table
from ._plan.shards import LocalTensor, as_planned, local_tensor, outline_of, read, shards_in
from ._transport.interface import Tensors

_MOST_NAMED = 4


class Targets:
    """Checked in full only when they have moved. Their function then runs twice: a copy is new each time."""

    def __init__(self, weights: Any) -> None:
        self._weights = weights
        self._outline: object = None  # of those that were found to be the model's own
        self._owners: list[Callable[[], object]] = []  # while these live, no copy can take those addresses
        self._planned: tuple[object, Part, bool] | None = None  # an outline that fits a plan; is it on a GPU

    def inventory(self) -> Inventory:
        # A mapping gives no copies, so its outline can wait for the first push.
        given, held = (self._weights, None) if isinstance(self._weights, Mapping) else self._read()
        held = held or _writable(given)
        inventory = Inventory.of(held.items(), find_ties=True)
        names, _, ties = read_table(inventory.table)
        _refuse_overlaps({name: held[name] for row, name in enumerate(names) if ties[row] == row})
        return inventory

    def tensors(self, part: Part) -> Tensors:
        given, held = self._read()
        if not (self._planned and self._planned[0] is self._outline and self._planned[1] is part):
            self._planned = self._outline, part, _check_against_plan(held or _writable(given), part)
        return Tensors(shards_in(given, part.own), False, self._planned[2], self._outline)

    def _read(self) -> tuple[dict[str, Any], dict[str, LocalTensor] | None]:
        """With what it found in them, if it had to look."""
        given = dict(read(self._weights))
        outline = outline_of(given)
        has_lost_one = any(map(operator.is_, map(operator.call, self._owners), itertools.repeat(None)))
        if outline == self._outline and not has_lost_one:
            return given, None
        self._outline, self._owners, again = None, [], None
        if not isinstance(self._weights, Mapping):
            held, given = _writable(given), dict(read(self._weights))
            _refuse_copies(held, again := _writable(given))
            owners = [_owner_of(array) for one in held.values() for array in one.arrays]
            del held  # and with it what was only a view of the memory
            self._owners = [owner for owner in owners if owner() is not None]
        self._outline = outline
        return given, again


def _writable(weights: Mapping[str, Any]) -> dict[str, LocalTensor]:
    held = {name: local_tensor(name, value) for name, value in weights.items()}
    for name, one in held.items():
        if any(arrays.is_ndarray(array) and not array.flags.writeable for array in one.arrays):
            raise Error(f"weight '{name}' is read-only, so it cannot be a target")
    return held


def _refuse_copies(first: Mapping[str, LocalTensor], again: Mapping[str, LocalTensor]) -> None:
    if copies := [
        name for name, one in again.items() if name in first and one.place() != first[name].place()
    ]:
        names = ", ".join(first_few([*map(repr, copies)], _MOST_NAMED))
        raise Error(
            f"the target gives a new copy of {names} each time, so a push would not change its model. "
            "Return its own tensors or views of them, without .to(), .cpu(), .clone() or .contiguous(): "
            "Shoal casts and moves them. To make them anew for each push, use a `before` hook."
        )


def _check_against_plan(held: Mapping[str, LocalTensor], part: Part) -> bool:
    """Returns whether any is on a GPU."""
    shards = [shard for name, kind in part.own.values() for shard in as_planned(name, held.get(name), kind)]
    planned = {name: held[name] for name, _ in part.own.values()}
    if others := held.keys() - planned.keys():
        places = {one.place() for one in planned.values()} | {None}
        if strays := [name for name in others if held[name].place() not in places]:
            raise Error(f"weight '{min(strays)}' is new, or no longer tied, since the channel was connected")
    _refuse_overlaps(planned)
    return any(map(cuda.is_on_gpu, shards))


def _refuse_overlaps(held: Mapping[str, LocalTensor]) -> None:
    if overlap := _core.find_overlap([arrays.locate(array) for one in held.values() for array in one.arrays]):
        names = [name for name, one in held.items() for _ in one.arrays]
        first, second = (names[index] for index in overlap)
        which = (
            f"weight '{first}' overlaps itself"
            if first == second
            else f"weights '{first}' and '{second}' overlap"
        )
        raise Error(f"{which} in memory, so an element would have two sources")


def _owner_of(array: Any) -> Callable[[], object]:
    """A weak reference to what holds its memory."""
    while arrays.is_ndarray(array) and arrays.is_ndarray(array.base):
        array = array.base
    return weakref.ref(array if arrays.is_ndarray(array) else array.untyped_storage())
