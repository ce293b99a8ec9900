"""How much memory is left, and what would use it up unseen."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

_CGROUP_FILES = {  # by the controllers in /proc/self/cgroup: version 2, then 1
    "": ("memory.max", "anon"),
    "memory": ("memory.limit_in_bytes", "total_rss"),
}
_KERNELS_KEPT = "128"


def limit_kernel_caches() -> None:
    """Call it before the first pass on a CPU. The user's own values win.

    oneDNN, and torch around it, each keep a kernel for the last 1,024 shapes. Packed rows have ever new
    lengths, so a process would grow by most of a gigabyte, over hours.
    """
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(name, _KERNELS_KEPT)


def free_memory(device: torch.device) -> int:
    """The bytes that this worker may take now. A host's are divided among its mesh's workers there."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached
    shared = min([_figure(Path("/proc/meminfo"), "MemAvailable:") * 1024, *_left_in_cgroups()])
    free = shared // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    for limit, used in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            free = min(free, most - _figure(Path("/proc/self/status"), used) * 1024)
    return max(free, 0)


def _left_in_cgroups() -> Iterator[int]:
    """Cached files do not count as used, since the kernel gives them up."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in _CGROUP_FILES:
            limit, used = _CGROUP_FILES[controllers]
            for group in Path(path), *Path(path).parents:
                folder = Path("/sys/fs/cgroup", controllers, group.relative_to("/"))
                with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                    yield int((folder / limit).read_text()) - _figure(folder / "memory.stat", used)


def _figure(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])
