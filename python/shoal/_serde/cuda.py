"""CUDA tensors that another process on this host reads in place, through torch's IPC handles."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from shoal import _core

from . import arrays

_said: set[str] = set()


class IpcHandle(NamedTuple):
    """Of a storage. Torch's handle names the whole allocation, and the offset its place in that."""

    gpu: str  # its UUID, since processes number GPUs differently
    allocation: bytes
    size: int
    offset: int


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
        torch = sys.modules["torch"]
        empty = torch.empty(0, dtype=getattr(torch, self.dtype), device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


def is_on_gpu(array: Any) -> bool:
    return arrays.is_tensor(array) and bool(array.is_cuda)


def why_no_ipc() -> str:
    """Empty if it can be tried."""
    if os.environ.get("SHOAL_GPU_IPC") == "0":
        return "SHOAL_GPU_IPC is 0"
    settings = "".join(os.environ.get(f"PYTORCH{part}_ALLOC_CONF", "") for part in ("", "_CUDA"))
    if "expandable_segments:True" in settings.replace(" ", ""):
        return "memory from expandable_segments has no IPC handle"
    return ""


def say_staged(what: str, why: object) -> None:
    if what not in _said:
        _said.add(what)
        _core.report(f"{what} go through host memory, which is slower: {str(why).partition(chr(10))[0]}.")


def frees_so_far(device: Any) -> int | None:
    """While this stays the same, an address stays in the same allocation."""
    count: int | None = sys.modules["torch"].cuda.memory_stats(device).get("num_device_free")
    return count


def export(tensor: Any) -> IpcHandle:
    """The caller keeps the tensor alive while it is read, and synchronizes first. Raises RuntimeError."""
    storage = tensor.untyped_storage()
    device, allocation, size, offset, counter, counter_offset, *_ = storage._share_cuda_()
    # Torch's count suits exactly one reader, and would otherwise keep the memory for ever.
    type(storage)._release_ipc_counter_cuda(counter, counter_offset)
    return IpcHandle(_uuid_of(device), allocation, size, offset)


def open_storage(handle: IpcHandle) -> Any:
    """On its own GPU if this process sees that, or else from the current one. Raises RuntimeError."""
    import torch

    torch.cuda.init()  # type: ignore[no-untyped-call]
    same = [index for index in range(torch.cuda.device_count()) if _uuid_of(index) == handle.gpu]
    device = same[0] if same else torch.cuda.current_device()
    no_count_or_event = b"/shoal-uncounted", 0, b"", False
    return torch.UntypedStorage._new_shared_cuda(device, *handle[1:], *no_count_or_event)


def _uuid_of(device: int) -> str:
    return str(sys.modules["torch"].cuda.get_device_properties(device).uuid)
