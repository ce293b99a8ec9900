"""Values to blobs. Arrays leave the pickle, and the core copies them once, to where they are read."""

from __future__ import annotations

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import cloudpickle

from . import _arrays, _core, _cuda, _gpu_values, _unpickling

if TYPE_CHECKING:
    from ._runtime import Runtime

# Stands in the pickle for an array's bytes. The reader's pickle.loads() is given the real ones.
_PLACEHOLDER = pickle.PickleBuffer(bytearray())
_SMALLEST_FOREIGN_BUFFER = 4096

Reduction = tuple[Any, ...]


class Deferred:
    """Something that can only be pickled by Shoal's Pickler."""

    __slots__ = ()

    def reduce(self, pickler: Pickler) -> Reduction:
        raise NotImplementedError


class _Bytes(Deferred):
    """An array's elements. The pickle's memo then lets tied tensors share them."""

    def __init__(self, gather: _core.Gather) -> None:
        self.gather = gather

    def reduce(self, pickler: Pickler) -> Reduction:
        pickler.arrays.append(self.gather)
        return _unpickling.identity, (_PLACEHOLDER,)


class _InBandPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, on_buffer: Callable[[pickle.PickleBuffer], bool] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5, buffer_callback=on_buffer)

    def to_bytes(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, and tracebacks their lines
            return _unpickling.code_of, (
                sys.implementation.cache_tag,
                value.co_qualname,
                marshal.dumps(value),
            )
        if isinstance(value, BaseException):
            if isinstance(type(value).__init__, FunctionType) and _unpickling.has_stock_pickling(value):
                return _unpickling.bare_exception, (type(value), value.args, vars(value))
            return NotImplemented
        if _arrays.is_numpys_rebuilder(value):
            return _unpickling.identity, (_arrays.rebuilt,)
        reduction = super().reducer_override(value)
        if isinstance(value, type) and reduction is not NotImplemented and len(reduction) == 6:
            make, arguments, state, _, _, fill = reduction
            _unpickling.known_classes[id(value)] = value
            return make, arguments, (fill, state), None, None, _unpickling.fill_class_once
        return reduction


def dumps_in_band(value: object) -> bytes:
    return _InBandPickler().to_bytes(value)


class Pickler(_InBandPickler):
    """Packs one value."""

    def __init__(self, runtime: Runtime) -> None:
        arrays: list[_core.Gather] = []
        alive: list[object] = []

        # Not a method: a cycle through the pickler would keep the user's arrays until the next collection.
        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer is _PLACEHOLDER:
                return False
            raw = buffer.raw()
            if raw.nbytes < _SMALLEST_FOREIGN_BUFFER:
                return True
            alive.append(raw)
            arrays.append(([(_core.address_of(raw), 1, [raw.nbytes], [1])], None))
            return False

        super().__init__(stays_in_band)
        self.arrays = arrays
        self._runtime = runtime
        self._alive = alive
        self._tensor_bytes: dict[str, _Bytes] = {}
        self._loans = _gpu_values.Loans()

    def pack(self, value: object) -> _core.Blob:
        node, head = self._runtime.node, self.to_bytes(value)
        if not self._loans.snapshots:
            return _core.pack(node, head, self.arrays)
        # Pickle ignores what follows its end. This puts the blob in the arena, where its life can be watched.
        blob = _core.pack(node, head + bytes(_core.INLINE_BYTES), self.arrays)
        self._loans.keep_for(blob)
        return blob

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Deferred):
            return value.reduce(self)
        if _arrays.is_tensor(value):
            return self._reduce_tensor(value)
        if _arrays.is_dense(value):
            return _arrays.from_buffer, (tuple(_arrays.spec_of(value)), _Bytes(([self._locate(value)], None)))
        return super().reducer_override(value)

    def reduce_rows(self, spec: _arrays.Spec, pieces: list[Any], runs: _core.Runs) -> Reduction:
        """For an array that exists only as rows of others."""
        if _cuda.is_on_gpu(pieces[0]):
            return _unpickling.identity, (_arrays.joined_rows(pieces, runs),)
        return _arrays.from_buffer, (tuple(spec), _Bytes(([self._locate(piece) for piece in pieces], runs)))

    def _locate(self, array: Any) -> _core.Array:
        self._alive.append(readable := _arrays.in_host_memory(array))
        return _arrays.locate(readable)

    def _reduce_tensor(self, tensor: Any) -> Any:
        if not _arrays.is_strided(tensor):
            if _arrays.is_jagged(tensor):
                return _arrays.jagged_from, _arrays.jagged_parts(tensor)
            if _arrays.is_strided_nested(tensor):
                return _arrays.nested_from, (list(tensor.unbind()), tensor.dtype)
        elif type(tensor) is sys.modules["torch"].Tensor:
            is_lent = _gpu_values.is_worth_lending(tensor, self._runtime.folder)
            if is_lent and (ticket := self._loans.lend(tensor)):
                return _with_attributes(tensor, _gpu_values.receive, ticket, tensor.requires_grad)
            place = self._locate(tensor)
            elements = self._tensor_bytes.setdefault(repr(place), _Bytes(([place], None)))
            return _with_attributes(tensor, _arrays.from_buffer, tuple(_arrays.spec_of(tensor)), elements)
        elif _has_stock_pickling(tensor):
            parts = type(tensor), _arrays.bare(tensor), tensor.requires_grad
            return _with_attributes(tensor, _unpickling.tensor_of_class, *parts)
        return NotImplemented


def _has_stock_pickling(tensor: Any) -> bool:
    torch, kind = sys.modules["torch"], tensor.__class__
    stock = kind.__reduce_ex__ in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    return stock and kind.__getstate__ is object.__getstate__ and not hasattr(kind, "__slots__")


def _with_attributes(tensor: Any, make: Callable[..., Any], *arguments: Any) -> Reduction:
    return make, arguments, vars(tensor) or None, None, None, _unpickling.set_attributes
