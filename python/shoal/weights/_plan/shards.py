"""What a rank holds of one tensor, however the user gave it."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from shoal import _core
from shoal._errors import Error
from shoal._serde import cuda
from shoal._serde.arrays import (
    bare,
    dtype_name,
    has_pending_operation,
    is_dense,
    is_freed,
    is_ndarray,
    is_strided,
    is_tensor,
    locate,
    synchronize,
)

from .._errors import NotATensor
from . import dtensors

if TYPE_CHECKING:
    from shoal._core import Kind, Sizes

Weights: TypeAlias = Mapping[str, Any]
"""By name: a whole tensor (torch, NumPy, anything with DLPack), a DTensor, a Shard or a list of Shards."""

Pairs: TypeAlias = Iterable[tuple[str, Any]]

_DLPACK_CPU = 1


@dataclass(frozen=True)
class Shard:
    """A box of a larger tensor. `tensor` may be any view, so a fused parameter is a few Shards."""

    __module__ = "shoal.weights"

    tensor: Any
    shape: Sequence[int]
    """Of the whole."""
    offset: Sequence[int]
    """Of this box in the whole."""


class LocalTensor(NamedTuple):
    kind: Kind
    arrays: list[Any]  # one for each of the kind's boxes

    def address(self) -> int:
        """Of its first shard; 0 if it has no memory."""
        if not self.arrays:
            return 0
        first = self.arrays[0]
        return int(first.ctypes.data if is_ndarray(first) else not first.is_meta and first.data_ptr())

    def place(self) -> object:
        """Equal for tensors that are tied. None if it has no memory."""
        if not self.address():
            return None
        return self.kind, *[(address, *strides) for address, _, _, strides in map(locate, self.arrays)]


def local_shards(tensor: Any) -> list[Shard]:
    """Views of what this rank holds of a DTensor, with no collective. Any other tensor is one shard."""
    if not dtensors.is_dtensor(tensor):
        return [Shard(tensor, tuple(tensor.shape), (0,) * len(tensor.shape))]
    shape, local, parts = dtensors.boxes_of("given", tensor)
    return [Shard(local[index] if index else local, tuple(shape), offset) for index, offset in parts]


def local_tensor(name: str, value: Any, *, may_be_meta: bool = False) -> LocalTensor:
    """This runs for every tensor at every push, so what depends only on a layout is remembered."""
    if not isinstance(name, str) or not name.isprintable():
        raise TypeError(f"weights are named by printable strings, not {name!r}")
    if isinstance(value, Shard):
        return _of_shard(name, value, may_be_meta)
    if dtensors.is_dtensor(value):
        shape, local, parts = dtensors.boxes_of(name, value)
        array = _as_array(name, local, may_be_meta)
        arrays = [array[index] if index else array for index, _ in parts]
        boxes = tuple([(offset, view.shape) for view, (_, offset) in zip(arrays, parts, strict=True)])
        return LocalTensor(_kind_of(array.dtype, shape, boxes), arrays)
    if isinstance(value, list | tuple) and value and all(isinstance(item, Shard) for item in value):
        return _joined(name, [_of_shard(name, shard, may_be_meta) for shard in value])
    array = _as_array(name, value, may_be_meta)
    kind = _kind_of(array.dtype, shape := array.shape, (((0,) * len(shape), shape),))
    return LocalTensor(kind, [array] if kind[3] else [])


def outline_of(weights: Mapping[str, Any]) -> object:
    """Equal for two mappings only if `local_tensor` would find the same in each, at the same addresses.

    It is many times quicker than that, and keeps no tensor alive.
    """
    torch = sys.modules.get("torch")
    plain = {torch.Tensor, torch.nn.Parameter} if torch else set()
    tensors: list[Any] = []

    def outline(value: Any) -> object:
        if type(value) in plain:
            tensors.append(value)
            return None
        if is_ndarray(value):
            return type(value), value.dtype, value.__array_interface__
        if isinstance(value, Shard):
            return outline(value.tensor), tuple(value.shape), tuple(value.offset)
        if isinstance(value, list | tuple):
            return list(map(outline, value))
        if dtensors.is_dtensor(value):
            return outline(value._local_tensor), value._spec
        return object() if hasattr(value, "__dlpack__") else type(value)

    try:
        if plain.issuperset(map(type, values := list(weights.values()))):
            return list(weights), _outline_of_tensors(values)
        return list(weights), list(map(outline, values)), _outline_of_tensors(tensors)
    except (RuntimeError, TypeError):  # `local_tensor` will say what is wrong with it
        return object()
    finally:
        tensors.clear()  # `outline` refers to itself, so it would keep them until the next collection


def _outline_of_tensors(tensors: list[Any]) -> object:
    """By columns, so that no Python runs for each tensor."""
    if not tensors:
        return None
    tensor, dtypes = sys.modules["torch"].Tensor, list(map(operator.attrgetter("dtype"), tensors))
    columns = [tensor.data_ptr, tensor.size, tensor.stride, tensor.is_neg]
    if any(dtype.is_complex for dtype in set(dtypes)):
        columns.append(tensor.is_conj)
    return dtypes, [list(map(column, tensors)) for column in columns]


def shards_in(weights: Weights, planned: Mapping[int, tuple[str, Kind]]) -> Callable[[int], list[Any]]:
    """By the plan's numbers, for weights that are known to be as planned."""
    found: dict[int, list[Any]] = {}

    def shards_of(tensor: int) -> list[Any]:
        if tensor not in found:
            name, _ = planned[tensor]
            found[tensor] = local_tensor(name, weights[name]).arrays
        return found[tensor]

    return shards_of


def copy_of(name: str, value: Any) -> Any:
    """For a tensor that must wait, while the generator that gave it may reuse its memory."""
    try:
        (_, _, shape, boxes), arrays = local_tensor(name, value)
    except NotATensor:
        return value
    copies = [array.copy() if is_ndarray(array) else array.clone() for array in arrays]
    return [Shard(copy, shape, offset) for copy, (offset, _) in zip(copies, boxes, strict=True)] or value


def text_of(kind: Kind) -> str:
    dtype, _, shape, boxes = kind
    whole = f"{dtype} {list(shape)}"
    if not shape or boxes == (((0,) * len(shape), shape),):
        return whole
    ranges = [", ".join(f"{start}:{start + size}" for start, size in zip(*box, strict=True)) for box in boxes]
    return f"{' and '.join(f'[{text}]' for text in ranges) or 'nothing'} of {whole}"


def is_plain_memory(array: Any) -> bool:
    """Whether the core can read it."""
    if is_ndarray(array):
        return True
    return not (cuda.is_on_gpu(array) or has_pending_operation(array)) and array.is_cpu


def fingerprint(array: Any) -> int:
    """Changes with the elements."""
    if is_ndarray(array) or array.is_cpu:
        return _core.checksum(locate(array))
    torch = sys.modules["torch"]
    synchronize([array])
    rows = array.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    rows = rows.view(len(array) if array.ndim > 1 else 1, -1)
    words = rows.view(torch.int32) if rows.shape[1] % 4 == 0 else rows
    sums = torch.cat([words.sum(0), words.sum(1)]).cpu()  # named, so that it lives while the core reads it
    return _core.checksum(locate(sums))


@functools.lru_cache(maxsize=4096)
def _kind_of(dtype: Any, shape: Sizes, boxes: tuple[tuple[Sizes, Sizes], ...]) -> Kind:
    """Without the empty boxes. Raises ValueError if one is not inside the shape."""
    for offset, extent in boxes:
        fits = len(offset) == len(extent) == len(shape) and min(shape, default=0) >= 0
        ends = zip(offset, extent, shape, strict=False)
        if not (fits and (0 in extent or all(0 <= start <= whole - size for start, size, whole in ends))):
            raise ValueError(
                f"has a shard of shape {list(extent)} at {list(offset)}, "
                f"which is not inside its whole shape {list(shape)}"
            )
    filled = tuple((tuple(offset), tuple(extent)) for offset, extent in boxes if 0 not in extent)
    return dtype_name(dtype), dtype.itemsize, tuple(shape), filled


def _of_shard(name: str, shard: Shard, may_be_meta: bool) -> LocalTensor:
    array = _as_array(name, shard.tensor, may_be_meta)
    shape, offset = _sizes(name, "shape", shard.shape), _sizes(name, "offset", shard.offset)
    try:
        kind = _kind_of(array.dtype, shape, ((offset, array.shape),))
    except ValueError as error:
        raise ValueError(f"weight '{name}' {error}") from None
    return LocalTensor(kind, [array] if kind[3] else [])


def _joined(name: str, shards: list[LocalTensor]) -> LocalTensor:
    dtype, item_size, shape, _ = shards[0].kind
    for (other_dtype, _, other_shape, _), _ in shards:
        if other_shape != shape:
            raise ValueError(f"the shards of weight '{name}' are of {list(shape)} and of {list(other_shape)}")
        if other_dtype != dtype:
            raise ValueError(f"the shards of weight '{name}' are {dtype} and {other_dtype}")
    boxes = tuple(box for shard in shards for box in shard.kind[3])
    return LocalTensor(
        (dtype, item_size, shape, boxes), [array for shard in shards for array in shard.arrays]
    )


def _sizes(name: str, what: str, sizes: Any) -> Sizes:
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"the {what} of a Shard of '{name}' is whole numbers, not {sizes!r}") from None


def _as_array(name: str, value: Any, may_be_meta: bool) -> Any:
    if is_strided(value):
        if is_freed(value):
            raise Error(f"the storage of weight '{name}' has been freed; load it back first")
        is_bare = type(value) is sys.modules["torch"].Tensor and not value.requires_grad
        return value if is_bare else bare(value)
    if is_dense(value):
        return value
    if is_tensor(value) and value.is_meta:
        if may_be_meta:
            return value
        raise Error(f"weight '{name}' is on the meta device, so it has no elements")
    if is_tensor(value) or is_ndarray(value) or not hasattr(value, "__dlpack__"):
        raise NotATensor(
            f"weight '{name}' is a {type(value).__name__}, not a dense tensor, a DTensor or Shards"
        )
    is_on_host = not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] == _DLPACK_CPU
    if is_on_host:
        import numpy

        try:
            return numpy.from_dlpack(value)
        except (BufferError, RuntimeError):  # NumPy has no bfloat16 or fp8
            pass
    from torch.utils.dlpack import from_dlpack

    return from_dlpack(value)


def read(weights: Any) -> Mapping[str, Any] | Iterator[tuple[str, Any]]:
    """Asked for each time, since parameters may have been reallocated."""
    given = weights() if callable(weights) and not isinstance(weights, Mapping) else weights
    if isinstance(given, Mapping | Iterator):
        return given
    if isinstance(given, list | tuple | ItemsView):
        return dict(given)
    raise TypeError(f"weights map names to tensors, as state_dict() does; this is a {type(given).__name__}")


def as_planned(name: str, held: LocalTensor | None, kind: Kind) -> list[Any]:
    if held is None or held.kind != kind:
        now = text_of(held.kind) if held else "missing"
        raise Error(f"weight '{name}' was {text_of(kind)} when the channel was connected, and is now {now}")
    return held.arrays
