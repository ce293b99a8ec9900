"""The worker's side of argument markers: the instructions that _packing.py leaves in a pickle."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from . import _core
from ._batch import hooks
from ._batch.columns import SharedOffsets, unshare_padding
from ._batch.cutting import Cut
from ._batch.fetching import Results
from ._batch.table import Reordered, Skeleton, Table, fill, join_results

Combine = Callable[[list[Any]], Any]
Registry = dict[tuple[str, str], bytes]


class Delivery:
    """What came with one call beside its arguments, and what unpacking them has shown."""

    def __init__(self, pieces: list[_core.Blob], inputs: list[list[_core.Blob]]) -> None:
        self.pieces = pieces
        self.inputs = inputs
        self.is_kept = False  # by the driver for a restart, so it must not be written
        self.padding = 0
        self.share: _core.Share | None = None  # set if the caller needs it to put the results in order

    def unpack(self, turn: _core.Turn) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self.is_kept = turn.call_kind in (_core.CallKind.constructor, _core.CallKind.guest_constructor)
        token = _current.set(self)
        try:
            turn.set_fetching(not all(blob.is_here for blobs in self.inputs for blob in blobs))
            return turn.take_arguments()
        finally:
            turn.set_fetching(False)
            _current.reset(token)
            self.pieces, self.inputs = [], []

    def wrap(self, result: object) -> object:
        return result if self.share is None else Reordered(result, self.share)


_current: ContextVar[Delivery] = ContextVar("delivery")


def piece(slot: int, sole_reader: bool) -> Any:
    delivery = _current.get()
    return delivery.pieces[slot].load(sole_reader and not delivery.is_kept)


def result_of(index: int, combine: Combine, registry: Registry) -> Any:
    hooks.registry.update(registry)
    return combine(_values_of(index))


def rows_of_batch(
    slot: int, sole_reader: bool, skeleton: Skeleton, leading: bool, cut: Cut, registry: Registry
) -> Any:
    hooks.registry.update(registry)
    share, columns = piece(slot, sole_reader)
    return _deliver(skeleton, columns, share, leading, cut)


def rows_of_result(
    slot: int, groups: int, index: int, combine: Combine, leading: bool, cut: Cut, registry: Registry
) -> Any:
    """Every rank works out the same plan. Large arrays are mapped, so only its own rows are ever read."""
    hooks.registry.update(registry)
    group, fed = piece(slot, False)
    results = Results(_current.get().inputs[index])
    values = results.values
    table = Table.of_results(values) if combine is join_results else Table.of_batch(combine(values))
    results.fetch([column for column in table.columns if column.name == cut.cost], table.skeleton)
    share = cut.shares(table, groups)[group]
    wanted = [column.select(share[0]) for column in table.columns if fed]
    results.fetch(wanted, None)
    offsets: SharedOffsets = {}
    columns = [column.gather(offsets) for column in wanted] if fed else None
    return _deliver(table.skeleton, columns, share, leading, cut)


def _values_of(index: int) -> list[Any]:
    blobs = _current.get().inputs[index]
    _core.fetch([(blob, [(0, len(blob))]) for blob in blobs if not blob.is_here])  # from all hosts at once
    return [blob.load() for blob in blobs]


def _deliver(
    skeleton: Skeleton, columns: list[Any] | None, share: _core.Share, leading: bool, cut: Cut
) -> Any:
    delivery, (_, padding) = _current.get(), share
    delivery.padding = delivery.padding or padding
    if leading and cut.reorders:
        delivery.share = share
    if columns is None:
        return None
    for column in columns:
        unshare_padding(column, padding)
    return fill(skeleton, iter(columns))
