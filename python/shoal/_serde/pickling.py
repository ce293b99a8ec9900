"""Values to blobs. Arrays leave the pickle, and the core copies them once, to where they are read."""

from __future__ import annotations

import functools
import io
import marshal
import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NewType, TypeVar

import cloudpickle

from shoal import _core

from . import cuda, gpu_values, importable, unpickling
from .arrays import (
    Spec,
    bare,
    from_buffer,
    in_host_memory,
    is_dense,
    is_jagged,
    is_ndarray,
    is_numpys_rebuilder,
    is_strided,
    is_strided_nested,
    is_tensor,
    jagged_from,
    jagged_parts,
    joined_rows,
    locate,
    nested_from,
    rebuilt,
    spec_of,
)

if TYPE_CHECKING:
    from shoal._runtime import Runtime

# Stands in the pickle for an array's bytes. The reader's pickle.loads() is given the real ones.
_PLACEHOLDER = pickle.PickleBuffer(bytearray())
_SMALLEST_FOREIGN_BUFFER = 4096

# Pickle sends these by name.
_DEFINITIONS = (FunctionType, type)
_CACHED_FUNCTION: Any = type(functools.cache(len))
_OTHER_NAMED = (_CACHED_FUNCTION, TypeVar, NewType)

_STATELESS_REDUCERS = (defaultdict.__reduce__, Counter.__reduce__)  # they drop a subclass's attributes
_IMPORT_MACHINERY = ("__builtins__", "__loader__", "__spec__")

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
        return unpickling.identity, (_PLACEHOLDER,)


class _InBandPickler(cloudpickle.Pickler):  # type: ignore[misc]
    _copied: frozenset[str] = frozenset()  # the packages that this pickle is a copy of

    def __init__(self, on_buffer: Callable[[pickle.PickleBuffer], bool] | None = None) -> None:
        self._file = io.BytesIO()
        self._copiers: dict[str, _Copier] = {}
        super().__init__(self._file, protocol=5, buffer_callback=on_buffer)

    def to_bytes(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _DEFINITIONS):
            return self._reduce_definition(value)
        if type(value) is unpickling.Whole:
            return unpickling.unmarked, (value.value,)
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, and tracebacks their lines
            return unpickling.code_of, (
                sys.implementation.cache_tag,
                value.co_qualname,
                marshal.dumps(value),
            )
        if isinstance(value, BaseException):
            if isinstance(type(value).__init__, FunctionType) and unpickling.has_stock_pickling(value):
                return unpickling.bare_exception, (type(value), value.args, vars(value))
        elif isinstance(value, dict):
            if type(value).__reduce__ in _STATELESS_REDUCERS and getattr(value, "__dict__", None):
                reduction: Any = value.__reduce__()
                return *reduction[:2], vars(value), *reduction[3:]
        elif type(value) is ModuleType and value.__name__ != "__main__":
            return self._reduce_name(value, value.__name__, "")
        elif isinstance(value, _OTHER_NAMED):
            name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
            is_found = name and cloudpickle.cloudpickle._lookup_module_and_qualname(value, name)
            return self._reduce_name(value, value.__module__, name) if is_found else self._by_value(value)
        return NotImplemented

    def _reduce_definition(self, value: Any) -> Any:
        if is_numpys_rebuilder(value):
            return unpickling.identity, (rebuilt,)
        reduction = super().reducer_override(value)
        if reduction is NotImplemented:
            return self._reduce_name(value, value.__module__, value.__qualname__)
        return (
            _filled_once(value, reduction) if isinstance(value, type) and len(reduction) == 6 else reduction
        )

    def _reduce_name(self, value: Any, module_name: str, name: str) -> Any:
        """For what this process can find by its name, as its readers may not. A module has no `name`."""
        module = sys.modules.get(module_name) if name else value
        if importable.is_importable(module_name, module):
            return NotImplemented
        if (package := module_name.partition(".")[0]) in self._copied:
            return self._by_value(value)
        if package not in self._copiers:
            self._copiers[package] = _Copier(self._copied | {package})
        copier, checksum = self._copiers[package], importable.checksum_of(importable.origin_of(module))
        return importable.Copies.own_or_copy, (copier, module_name, name, checksum, copier.copy(value))

    def _by_value(self, value: Any) -> Reduction:
        """Cloudpickle's public switch for this would change every pickle that the process makes."""
        internals = cloudpickle.cloudpickle
        if isinstance(value, FunctionType):
            return tuple(self._dynamic_function_reduce(value))
        if isinstance(value, type):
            return _filled_once(value, internals._dynamic_class_reduce(value))
        if isinstance(value, ModuleType):
            contents = {name: item for name, item in vars(value).items() if name not in _IMPORT_MACHINERY}
            return ModuleType, (value.__name__,), contents
        if isinstance(value, TypeVar):
            return internals._make_typevar, internals._decompose_typevar(value)
        if isinstance(value, _CACHED_FUNCTION):
            return unpickling.cached, (value.__wrapped__, value.cache_parameters())
        return NewType, (value.__name__, value.__supertype__)


class _Copier:
    """Pickles one package's definitions apart from the rest, since a failure matters only to some readers."""

    def __init__(self, packages: frozenset[str]) -> None:
        self._pickler = _InBandPickler()
        self._pickler._copied = packages
        self._length = 0
        self._failure = ""

    def copy(self, value: object) -> bytes | str:
        if not self._failure:
            try:
                pickled = self._pickler.to_bytes(value)[self._length :]
            except Exception as error:
                self._failure = str(error) or type(error).__name__  # the memo is of no more use
            else:
                self._length += len(pickled)
                return pickled
        return self._failure

    def __reduce__(self) -> Reduction:
        return importable.Copies, ()


def _filled_once(kind: type, reduction: Reduction) -> Reduction:
    make, arguments, state, _, _, fill = reduction
    unpickling.known_classes[id(kind)] = kind
    is_plain = make is cloudpickle.cloudpickle._make_skeleton_class and NamedTuple not in arguments[2]
    if is_plain and "__slots__" in vars(kind):  # a NamedTuple makes its own, and refuses any other
        # Cloudpickle's copy would have a __dict__ instead, and its instances could not come back.
        arguments[3]["__slots__"] = vars(kind)["__slots__"]
    return make, arguments, (fill, state), None, None, unpickling.fill_class_once


def dumps_in_band(value: object) -> bytes:
    return _InBandPickler().to_bytes(value)


class Pickler(_InBandPickler):
    """Packs one value."""

    def __init__(self, runtime: Runtime) -> None:
        arrays: list[Any] = []  # as _core.pack() takes them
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
        self._on_gpu = gpu_values.GpuSnapshots()

    def pack(self, value: object) -> _core.Blob:
        node, head = self._runtime.node, _core.without_collecting(lambda: self.to_bytes(value))
        if not self._on_gpu.snapshots:
            return _core.pack(node, head, self.arrays)
        # Pickle ignores what follows its end. This puts the blob in the arena, where its end can be seen.
        blob = _core.pack(node, head + bytes(_core.INLINE_BYTES), self.arrays)
        self._on_gpu.keep_for(blob)
        return blob

    def reducer_override(self, value: Any) -> Any:
        if dtype := _core.plain_dtype(value):
            self.arrays.append(value)
            return type(value), (value.shape, dtype, _PLACEHOLDER)
        if isinstance(value, _DEFINITIONS):
            return self._reduce_definition(value)
        if isinstance(value, Deferred):
            return value.reduce(self)
        if is_tensor(value):
            return self._reduce_tensor(value)
        if not is_ndarray(value):
            return super().reducer_override(value)
        if is_dense(value):
            return from_buffer, (tuple(spec_of(value)), _Bytes(([self._locate(value)], None)))
        if _would_lose_attributes(value):
            make, arguments, state = value.__reduce__()
            return make, arguments, (state, vars(value)), None, None, unpickling.set_array_state
        return NotImplemented

    def reduce_rows(self, spec: Spec, pieces: list[Any], runs: _core.Runs) -> Reduction:
        """For an array that exists only as rows of others."""
        if cuda.is_on_gpu(pieces[0]):
            return unpickling.identity, (joined_rows(pieces, runs),)
        return from_buffer, (tuple(spec), _Bytes(([self._locate(piece) for piece in pieces], runs)))

    def _locate(self, array: Any) -> _core.Array:
        self._alive.append(readable := in_host_memory(array))
        return locate(readable)

    def _reduce_tensor(self, tensor: Any) -> Any:
        if not is_strided(tensor):
            if is_jagged(tensor):
                return jagged_from, jagged_parts(tensor)
            if is_strided_nested(tensor):
                return nested_from, (list(tensor.unbind()), tensor.dtype)
        elif type(tensor) is sys.modules["torch"].Tensor:
            is_exported = gpu_values.is_worth_exporting(tensor, self._runtime.folder)
            if is_exported and (reference := self._on_gpu.export(tensor)):
                return _with_attributes(tensor, gpu_values.receive, reference, tensor.requires_grad)
            place = self._locate(tensor)
            elements = self._tensor_bytes.setdefault(repr(place), _Bytes(([place], None)))
            return _with_attributes(tensor, from_buffer, tuple(spec_of(tensor)), elements)
        elif _has_stock_pickling(tensor):
            parts = type(tensor), bare(tensor), tensor.requires_grad
            return _with_attributes(tensor, unpickling.tensor_of_class, *parts)
        return NotImplemented


def _has_stock_pickling(tensor: Any) -> bool:
    torch, kind = sys.modules["torch"], tensor.__class__
    stock = kind.__reduce_ex__ in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    return stock and kind.__getstate__ is object.__getstate__ and not hasattr(kind, "__slots__")


def _would_lose_attributes(array: Any) -> bool:
    """NumPy pickles a subclass without them."""
    kind, numpy = type(array), sys.modules["numpy"]
    if (
        kind.__module__.startswith("numpy")
        or isinstance(array, numpy.memmap)
        or not hasattr(array, "__dict__")
    ):
        return False
    stock = kind.__reduce__ in (numpy.ndarray.__reduce__, numpy.ma.MaskedArray.__reduce__)
    return stock and kind.__reduce_ex__ is numpy.ndarray.__reduce_ex__


def _with_attributes(tensor: Any, make: Callable[..., Any], *arguments: Any) -> Reduction:
    return make, arguments, vars(tensor) or None, None, None, unpickling.set_attributes
