"""The caller's side of arguments that are not plain. _serde/unpacking.py is the worker's.

All arguments are pickled once, for all ranks. A marker leaves an instruction in that pickle, and adds a
piece for each rank or an input from another call.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any

from shoal import _core
from shoal._client.future import Future
from shoal._client.layout import resolve
from shoal._client.markers import After, Each, Marker, Rows
from shoal._client.mesh_ref import MeshRef
from shoal._serde import unpacking, unpickling
from shoal._serde.batch import hooks
from shoal._serde.batch.columns import Column, SharedOffsets
from shoal._serde.batch.flat import FlatBatch
from shoal._serde.pickling import Deferred, Pickler, Reduction

# Small pieces travel inside their call's frame, and must leave room there.
_MOST_INLINE_BYTES = 1 << 30


class Packer:
    """Packs the arguments of one call. Nothing is sent until all of them are packed."""

    def __init__(self, mesh: MeshRef, *, whole_mesh: bool, leading: Rows | None = None) -> None:
        """`leading` is the first argument of `map`, by which the results are joined."""
        self.pieces: list[list[_core.Blob]] = [[] for _ in range(mesh._size)]
        self.inputs: list[_core.Call] = []
        self.current_argument: int | str = 0
        self._mesh = mesh
        self._node = mesh._runtime.node
        self._whole_mesh = whole_mesh
        self._leading = leading
        self._inside_piece = False
        self._inline_bytes = 0

    def pack(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], describe: Callable[[int | str], str]
    ) -> _core.Blob:
        positional = tuple(_Argument(self, index, value) for index, value in enumerate(args))
        named = {name: _Argument(self, name, value) for name, value in kwargs.items()}
        try:
            return _MarkerPickler(self).pack((positional, named))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise TypeError(f"{describe(self.current_argument)} cannot be sent: {error}") from error
        except ValueError as error:
            raise ValueError(f"{describe(self.current_argument)}: {error}") from None

    def reduce(self, marker: Marker) -> Reduction:
        if isinstance(marker, After):
            return unpacking.result_of, (*self._add_input(marker.future), hooks.registry)
        name = f"shoal.{type(marker).__name__.lower()}()"
        if not self._whole_mesh:
            raise ValueError(f"{name} needs every rank, and `one`, `stream` and a pool choose theirs later")
        if self._inside_piece:
            raise ValueError(f"{name} cannot be used inside each() or rows()")
        if isinstance(marker, Each):
            return self._reduce_each(marker)
        assert isinstance(marker, Rows)
        return self._reduce_rows(marker)

    def _add_input(self, future: Future[Any]) -> tuple[int, Callable[[list[Any]], Any]]:
        self.inputs.append(future._call)
        return len(self.inputs) - 1, future._combine

    def _dump_piece(self, value: object) -> _core.Blob:
        blob = _core.dump_plain(self._node, value)
        if blob is None:
            self._inside_piece = True
            blob = _MarkerPickler(self).pack(value)
            self._inside_piece = False
        return blob

    def _add_pieces(self, keys: list[Any], make: Callable[[Any], object]) -> tuple[int, bool]:
        """Ranks with equal keys share one piece. Returns its slot, and whether each has one reader."""
        blobs = {key: self._dump_piece(make(key)) for key in dict.fromkeys(keys)}
        for of_rank, key in zip(self.pieces, keys, strict=True):
            of_rank.append(blob := blobs[key])
            self._inline_bytes += size if (size := len(blob)) <= _core.INLINE_BYTES else 0
        if self._inline_bytes > _MOST_INLINE_BYTES:
            raise ValueError(
                "the small values that each() and rows() give the ranks come to over 1 GiB in this call. "
                "Use fewer markers, with more in each"
            )
        return len(self.pieces[0]) - 1, max(Counter(keys).values()) == 1

    def _reduce_each(self, marker: Each) -> Reduction:
        if len(marker.values) != self._mesh._size:
            raise ValueError(
                f"each() has {len(marker.values)} values, but the mesh has {self._mesh._size} ranks"
            )
        by_id = {id(value): value for value in marker.values}
        return unpacking.piece, self._add_pieces([id(value) for value in marker.values], by_id.__getitem__)

    def _reduce_rows(self, marker: Rows) -> Reduction:
        along = self._leading.along if marker.along is None and self._leading else marker.along
        layout = resolve(self._mesh, along)
        groups = max(layout.group) + 1
        parts = list(zip(layout.group, layout.fed or [True] * len(layout.group), strict=True))
        common = (marker is self._leading, marker.cut, hooks.registry)
        if isinstance(marker.batch, Future):
            slot, _ = self._add_pieces(parts, unpickling.identity)
            return unpacking.rows_of_result, (slot, groups, *self._add_input(marker.batch), *common)

        flat = FlatBatch.of_batch(marker.batch)
        shares = marker.cut.shares(flat, groups)

        def piece(part: tuple[int, bool]) -> tuple[_core.Share, list[Any] | None]:
            group, fed = part
            offsets: SharedOffsets = {}
            selected = (_to_send(column.select(shares[group][0]), offsets) for column in flat.columns)
            return shares[group], list(selected) if fed else None

        return unpacking.rows_of_batch, (*self._add_pieces(parts, piece), flat.skeleton, *common)


class _MarkerPickler(Pickler):
    def __init__(self, packer: Packer) -> None:
        super().__init__(packer._mesh._runtime)
        self._packer = packer

    def reducer_override(self, value: Any) -> Any:
        return self._packer.reduce(value) if isinstance(value, Marker) else super().reducer_override(value)


class _Argument(Deferred):
    """Notes which argument is being pickled, so that an error can name it."""

    def __init__(self, packer: Packer, key: int | str, value: object) -> None:
        self._packer = packer
        self._key = key
        self._value = value

    def reduce(self, pickler: Pickler) -> Reduction:
        self._packer.current_argument = self._key
        return unpickling.identity, (self._value,)


class _DenseRows(Deferred):
    def __init__(self, column: Column, spec: Any) -> None:
        self._column = column
        self._spec = spec

    def reduce(self, pickler: Pickler) -> Reduction:
        return pickler.reduce_rows(self._spec, self._column.pieces, self._column.runs)


def _to_send(column: Column, offsets: SharedOffsets) -> object:
    is_one_view = len(column.runs) == 1 and _core.plain_dtype(column.pieces[0])  # so the piece may be plain
    spec = None if is_one_view else column.dense_spec()
    return _DenseRows(column, spec) if spec else column.gather(offsets)
