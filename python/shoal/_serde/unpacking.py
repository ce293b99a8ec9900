"""The worker's side of argument markers: the instructions that _client/packing.py leaves in a pickle."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from shoal import _core

from . import unpickling
from .batch import hooks
from .batch.columns import SharedOffsets, unshare_padding
from .batch.cutting import Cut
from .batch.fetching import RemoteResults
from .batch.flat import FlatBatch, join_results
from .batch.items import costs_of, load_all
from .batch.joining import Answer
from .batch.not_rows import whole_names
from .batch.structure import Skeleton, fill

Combine = Callable[[list[Any]], Any]
Registry = dict[tuple[str, str], bytes]


class CallInputs:
    """What came with one call beside its arguments, and what unpacking them has shown."""

    def __init__(
        self, pieces: list[_core.Blob], inputs: list[list[_core.Blob]], manifests: list[_core.Blob]
    ) -> None:
        self.pieces = pieces
        self.inputs = inputs
        self._manifests = manifests
        self.is_kept = False  # by the driver for a restart, so it must not be written
        self.padding = 0
        self.is_joined = False  # as the result of `map` is
        self.share: _core.Share | None = None  # set if the caller needs it to put the results in order
        self.whole: list[object] = []  # what came marked, and is no more rows if the method returns it

    def unpack(self, work: _core.WorkItem) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self.is_kept = work.call_kind in (_core.CallKind.constructor, _core.CallKind.guest_constructor)
        token, marks = _current.set(self), unpickling.on_whole.set(self._note_whole)
        try:
            work.set_fetching(not all(blob.is_here for blobs in self.inputs for blob in blobs))
            return work.take_arguments()
        finally:
            work.set_fetching(False)
            _current.reset(token)
            unpickling.on_whole.reset(marks)
            self.pieces.clear()
            self.inputs.clear()
            self._manifests.clear()  # last, so that only the inputs that are in use need be borrowed singly

    def wrap(self, result: object) -> object:
        may_hold_marks = self.is_joined and (self.whole or unpickling.Whole.is_in_use)
        whole = whole_names(result, self.whole) if may_hold_marks else ()
        self.whole = []
        return Answer(result, self.share, whole) if self.share or whole else result

    def _note_whole(self, value: object) -> object:
        self.whole.append(value)
        return value


_current: ContextVar[CallInputs] = ContextVar("received")


def piece(slot: int, sole_reader: bool) -> Any:
    received = _current.get()
    return received.pieces[slot].load(sole_reader and not received.is_kept)


def result_of(index: int, combine: Combine, registry: Registry) -> Any:
    hooks.registry.update(registry)
    return combine(load_all(_current.get().inputs[index]))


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
    received = _current.get()
    if combine is list:
        blobs = received.inputs[index]
        plan = cut._replace(cost=costs_of(blobs, cut.cost)) if isinstance(cut.cost, str) else cut
        flat = FlatBatch.of_batch(blobs)
        share = plan.shares(flat, groups)[group]
        items = [load_all(flat.columns[0].select(share[0]).gather({}))] if fed else None
        return _deliver(flat.skeleton, items, share, leading, cut)
    marks = len(received.whole)
    results = RemoteResults(received.inputs[index])
    if combine is join_results:
        flat = FlatBatch.of_results(results.values)
    else:
        whole = _whole_names_in(received.inputs[index], combine) if len(received.whole) > marks else ()
        flat = FlatBatch.of_batch(combine(results.values), whole)
    results.fetch([column for column in flat.columns if column.name == cut.cost], flat.skeleton)
    share = cut.shares(flat, groups)[group]
    wanted = [column.select(share[0]) for column in flat.columns if fed]
    results.fetch(wanted, None)
    offsets: SharedOffsets = {}
    columns = [column.gather(offsets) for column in wanted] if fed else None
    return _deliver(flat.skeleton, columns, share, leading, cut)


def _whole_names_in(blobs: list[_core.Blob], combine: Combine) -> tuple[str, ...]:
    """Reads them again with their marks, since a value may be whole in one place and a column in another."""
    token = unpickling.on_whole.set(unpickling.Whole)
    try:
        return whole_names(combine(RemoteResults(blobs).values))
    finally:
        unpickling.on_whole.reset(token)


def _deliver(
    skeleton: Skeleton, columns: list[Any] | None, share: _core.Share, leading: bool, cut: Cut
) -> Any:
    received, (_, padding) = _current.get(), share
    received.padding = received.padding or padding
    if leading:
        received.is_joined, received.share = True, share if cut.reorders else None
    if columns is None:
        return None
    for column in columns if padding else ():
        unshare_padding(column, padding)
    return fill(skeleton, iter(columns))
