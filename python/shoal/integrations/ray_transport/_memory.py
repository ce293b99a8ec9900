"""Memory for received tensors. The first write to a page costs several copies of it, so pages are reused."""

import contextlib
import math
import mmap
import weakref

import torch

_LEAST_BYTES = 1 << 20  # the allocator reuses smaller ones by itself
_MOST_IDLE_BYTES = 1 << 30

# Oldest first. A tensor may die on any thread at any moment, so there is no lock: who pops a block owns it.
_idle: dict[int, mmap.mmap] = {}


def empty(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = _take(size)
    view = memoryview(block)  # the storage holds it, and so every view does
    weakref.finalize(view, _give_back, block).atexit = False
    return torch.frombuffer(view, dtype=dtype).view(shape).detach()


def _take(size: int) -> mmap.mmap:
    for key, block in _idle.copy().items():
        if len(block) == size and _idle.pop(key, None) is not None:
            return block
    _drop(size)  # or sizes that never repeat would pile up
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel may have no huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    _idle[id(block)] = block
    _drop(sum(map(len, _idle.copy().values())) - _MOST_IDLE_BYTES)


def _drop(size: int) -> None:
    for key in _idle.copy():
        if size <= 0:
            return
        size -= len(_idle.pop(key, b""))
