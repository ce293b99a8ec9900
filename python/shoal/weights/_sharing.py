"""Weights in shared memory, which targets on the same host read with a single copy."""

import mmap
import os
import sys
from collections.abc import MutableMapping
from typing import Any

from shoal import _core
from shoal._serde import arrays

from ._plan import dtensors

_ALIGNMENT = 64


def share(weights: Any) -> None:
    """Moves a torch module's parameters and buffers, or a mapping's tensors, into one block of shared memory.

    Tensors keep their identity, ties and gradients; NumPy arrays are replaced in the mapping. Those on a GPU
    are left alone, and so are views that were not given. A fork of this process shares the memory too.
    """
    if (torch := sys.modules.get("torch")) and isinstance(weights, torch.nn.Module):
        weights = dict(enumerate([*weights.parameters(), *weights.buffers()]))
    if not isinstance(weights, MutableMapping):
        raise TypeError(f"share() takes a torch module or a dict of tensors, not a {type(weights).__name__}")
    if hasattr(weights, "_metadata"):
        raise TypeError("share() takes the module itself: a state_dict() has only aliases of its tensors")
    blocks: dict[int, tuple[int, int]] = {}  # by address: where it goes, and its size
    size = 0
    movable = {}
    for name, value in weights.items():
        if dtensors.is_dtensor(value):
            # FSDP keeps views of its own, so the storage itself must move, which only torch can do.
            if value._local_tensor.numel():
                value._local_tensor.untyped_storage().share_memory_()
        elif not (arrays.is_dense(value) or arrays.is_strided(value)):
            raise TypeError(f"share() cannot move {name!r}, which is a {type(value).__name__}")
        elif value.nbytes and (arrays.is_ndarray(value) or value.is_cpu):
            movable[name] = address, length = _memory_of(value)
            if address not in blocks:
                blocks[address] = size, length
                size += -(-length // _ALIGNMENT) * _ALIGNMENT
    if not size:
        return
    file = _core.shared_file(size)
    try:
        memory = memoryview(mmap.mmap(file, size))  # keeps a descriptor of its own, by which targets find it
    finally:
        os.close(file)
    moved: dict[int, Any] = {}
    for name, (address, length) in movable.items():
        value = weights[name]
        place = memory[blocks[address][0] :][:length]
        if arrays.is_ndarray(value):
            weights[name] = _move_array(value, place, address, moved)
        else:
            _move_tensor(value, place, address, moved)


def _memory_of(value: Any) -> tuple[int, int]:
    """All of the memory that it is a view of, so that views of one array stay that."""
    if arrays.is_tensor(value):
        return value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    base = _base_of(value)
    return (base.ctypes.data if base.flags.forc else id(base)), base.nbytes


def _base_of(array: Any) -> Any:
    return array.base if arrays.is_ndarray(array.base) and array.base.flags.forc else array


def _move_array(array: Any, place: memoryview, address: int, moved: dict[int, Any]) -> Any:
    numpy, base = sys.modules["numpy"], _base_of(array)
    if address not in moved:
        moved[address] = numpy.ndarray(
            base.shape, base.dtype, place, order="F" if base.flags.f_contiguous else "C"
        )
        moved[address][...] = base
    if base is array:
        return moved[address]
    return numpy.ndarray(array.shape, array.dtype, place, array.ctypes.data - address, array.strides)


def _move_tensor(tensor: Any, place: memoryview, address: int, moved: dict[int, Any]) -> None:
    torch = sys.modules["torch"]
    if address not in moved:
        moved[address] = (
            torch.frombuffer(place, dtype=torch.uint8).untyped_storage().copy_(tensor.untyped_storage())
        )
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    tensor.data = empty.set_(moved[address], tensor.storage_offset(), tensor.shape, tensor.stride())
