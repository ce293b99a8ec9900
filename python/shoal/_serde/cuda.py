"""CUDA tensors that another process on this host reads in place, through torch's IPC handles."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from shoal import _core

from . import allocations, arrays

_said: set[str] = set()


class IpcHandle(NamedTuple):
    """Of a storage. Torch's handle names the whole allocation, and the offset its place in that."""

    gpu: str  # its UUID, since processes number GPUs differently
    torchs: bytes
    size: int
    offset: int
    allocations: tuple[allocations.Allocation, ...]  # in its own process. It is valid while they are alive.

    @property
    def is_expandable(self) -> bool:
        """Opening one of these needs pidfd_getfd, which containers may forbid."""
        return self.torchs[1:2] == b"e"  # a version comes first, and then the kind of memory


class View(NamedTuple):
    storage: IpcHandle
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any, storage: IpcHandle) -> View:
        dtype = arrays.dtype_name(tensor.dtype)
        return cls(storage, dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def onto(self, storage: Any) -> Any:
        dtype = getattr(sys.modules["torch"], self.dtype)
        return _tensor_on(storage, dtype, self.offset, self.shape, self.strides)


def is_on_gpu(array: Any) -> bool:
    return arrays.is_tensor(array) and bool(array.is_cuda)


def why_no_ipc() -> str:
    """Empty if it can be tried."""
    return "SHOAL_GPU_IPC is 0" if os.environ.get("SHOAL_GPU_IPC") == "0" else ""


def cause_of(error: object) -> str:
    """Without the advice that torch adds to CUDA's errors."""
    return str(error).partition("\n")[0]


def say_staged(what: str, why: object) -> None:
    if what not in _said:
        _said.add(what)
        _core.report(f"{what} go through host memory, which is slower: {cause_of(why)}.")


def can_be_aliased(array: Any) -> bool:
    return is_on_gpu(array) and not arrays.has_pending_operation(array)


def alias_of(tensor: Any) -> Any:
    """The same memory, which it does not keep alive. Use it only while a tensor is known to lie there."""
    storage = _unowned_storage_of(tensor)
    return _tensor_on(storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def export(tensor: Any) -> IpcHandle:
    """The caller keeps the tensor alive while it is read, and synchronizes first. Raises RuntimeError."""
    storage = _unowned_storage_of(tensor)  # each export adds a record to its storage, until that is freed
    device, torchs, size, offset, counter, counter_offset, *_ = storage._share_cuda_()
    # Torch's count suits exactly one reader, and would otherwise keep that record for ever.
    type(storage)._release_ipc_counter_cuda(counter, counter_offset)
    return IpcHandle(_uuid_of(device), torchs, size, offset, allocations.under(storage.data_ptr(), size))


def open_storage(handle: IpcHandle, gpu: int) -> Any:
    """This process gets a context on `gpu`. Raises RuntimeError, also if that cannot reach the handle's."""
    no_count_or_event = b"/shoal-uncounted", 0, b"", False
    where = handle.torchs, handle.size, handle.offset
    return sys.modules["torch"].UntypedStorage._new_shared_cuda(gpu, *where, *no_count_or_event)


def gpu_among(gpus: Sequence[int], uuid: str) -> int:
    """The one with that UUID, or else the first, or else the current one. It starts CUDA."""
    import torch

    torch.cuda.init()  # type: ignore[no-untyped-call]
    return min(gpus, key=lambda gpu: _uuid_of(gpu) != uuid) if gpus else torch.cuda.current_device()


def _unowned_storage_of(tensor: Any) -> Any:
    storage, construct = (
        tensor.untyped_storage(),
        sys.modules["torch"]._C._construct_storage_from_data_pointer,
    )
    return construct(storage.data_ptr(), tensor.device, storage.nbytes())


def _tensor_on(storage: Any, dtype: Any, *layout: Any) -> Any:
    return sys.modules["torch"].empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _uuid_of(device: int) -> str:
    return str(sys.modules["torch"].cuda.get_device_properties(device).uuid)
