"""What a rank holds of one tensor, however the user gave it."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .. import _arrays, _core
from .._errors import Error
from . import _dtensors

if TYPE_CHECKING:
    from .._core import Kind, Sizes

Weights: TypeAlias = Mapping[str, Any]
"""By name: a whole tensor (torch, NumPy, anything with DLPack), a DTensor, a Shard or a list of Shards."""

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


class Held(NamedTuple):
    kind: Kind
    arrays: list[Any]  # one for each of the kind's boxes

    def place(self) -> object:
        """Equal for tensors that are tied. None if it has no memory."""
        if not self.arrays or (_arrays.is_tensor(self.arrays[0]) and self.arrays[0].is_meta):
            return None
        located = map(_arrays.locate, self.arrays)
        return self.kind, *((address, *strides) for address, _, _, strides in located)


def held_of(name: str, value: Any, *, may_be_meta: bool = False) -> Held:
    if not isinstance(name, str):
        raise TypeError(f"weights are named by strings, not {name!r}")
    if isinstance(value, Shard):
        value = [value]
    if _dtensors.is_dtensor(value):
        shape = tuple(value.shape)
        local, parts = _dtensors.parts_of(name, value)
        arrays = [_as_array(name, local, may_be_meta)]
        shards = [(arrays[0][index] if index else arrays[0], offset) for index, offset in parts]
    elif isinstance(value, list | tuple) and value and all(isinstance(item, Shard) for item in value):
        shape = _sizes(name, "shape", value[0].shape)
        shards = [_checked_shard(name, shard, shape, may_be_meta) for shard in value]
        arrays = [array for array, _ in shards]
    else:
        arrays = [_as_array(name, value, may_be_meta)]
        shape = tuple(arrays[0].shape)
        shards = [(arrays[0], (0,) * len(shape))]
    dtype = _name_of(arrays[0].dtype)
    if any(_name_of(array.dtype) != dtype for array in arrays[1:]):
        raise ValueError(f"the shards of weight '{name}' have different dtypes")
    shards = [(array, offset) for array, offset in shards if 0 not in array.shape]
    boxes = tuple((offset, tuple(array.shape)) for array, offset in shards)
    return Held((dtype, arrays[0].itemsize, shape, boxes), [array for array, _ in shards])


def text_of(kind: Kind) -> str:
    dtype, _, shape, boxes = kind
    whole = f"{dtype} {list(shape)}"
    if not shape or boxes == (((0,) * len(shape), shape),):
        return whole
    ranges = [", ".join(f"{start}:{start + size}" for start, size in zip(*box, strict=True)) for box in boxes]
    return f"{' and '.join(f'[{text}]' for text in ranges) or 'nothing'} of {whole}"


def fingerprint(array: Any) -> int:
    """Changes with the elements."""
    if _arrays.is_ndarray(array) or array.device.type == "cpu":
        return _core.checksum(_arrays.locate(array))
    torch = sys.modules["torch"]
    rows = array.reshape(len(array) if array.ndim > 1 else 1, -1).contiguous().view(torch.uint8)
    words = rows.view(torch.int32) if rows.shape[1] % 4 == 0 and rows.storage_offset() % 4 == 0 else rows
    sums = torch.cat([words.sum(axis, dtype=torch.int32) for axis in (0, 1)]).cpu()
    return _core.checksum(_arrays.locate(sums))


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _sizes(name: str, what: str, sizes: Any) -> Sizes:
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"the {what} of a Shard of '{name}' is whole numbers, not {sizes!r}") from None


def _checked_shard(name: str, shard: Shard, shape: Sizes, may_be_meta: bool) -> tuple[Any, Sizes]:
    array = _as_array(name, shard.tensor, may_be_meta)
    offset = _sizes(name, "offset", shard.offset)
    if _sizes(name, "shape", shard.shape) != shape:
        raise ValueError(f"the shards of weight '{name}' are of {list(shape)} and of {list(shard.shape)}")
    ends = zip(offset, array.shape, shape, strict=False)
    is_inside = 0 in array.shape or all(0 <= start <= whole - size for start, size, whole in ends)
    if not (len(offset) == array.ndim == len(shape) and is_inside and min(shape, default=0) >= 0):
        raise ValueError(
            f"weight '{name}' has a shard of shape {list(array.shape)} at {list(offset)}, "
            f"which is not inside its whole shape {list(shape)}"
        )
    return array, offset


def _as_array(name: str, value: Any, may_be_meta: bool) -> Any:
    if _arrays.is_strided(value):
        if _arrays.is_freed(value):
            raise Error(f"the storage of weight '{name}' has been freed; load it back first")
        is_bare = type(value) is sys.modules["torch"].Tensor and not value.requires_grad
        return value if is_bare else _arrays.bare(value)
    if _arrays.is_dense(value):
        return value
    if _arrays.is_tensor(value) and value.is_meta:
        if may_be_meta:
            return value
        raise Error(f"weight '{name}' is on the meta device, so it has no elements")
    if _arrays.is_tensor(value) or _arrays.is_ndarray(value) or not hasattr(value, "__dlpack__"):
        raise TypeError(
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
