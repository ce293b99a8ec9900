"""How much memory there is, and how much a forward pass keeps for its backward pass."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_SHARE = 0.5  # of free memory; the rest is for temporaries, fragments and the other roles
_KEPT_PER_FEATURE = 1.5  # values kept for each input and output of a block's matrices
_UNFUSED = 4  # times as many, to allow for recurrences and attention in plain torch
_CGROUP_FILES = {  # by the controllers in /proc/self/cgroup: version 2, then 1
    "": ("memory.max", "anon"),
    "memory": ("memory.limit_in_bytes", "total_rss"),
}


def room(device: torch.device) -> int:
    """The bytes that this worker's activations may take now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return int(_SHARE * (torch.cuda.mem_get_info()[0] + cached))
    shared = min([_figure(Path("/proc/meminfo"), "MemAvailable:") * 1024, *_left_in_cgroups()])
    free = shared // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    for limit, used in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            free = min(free, most - _figure(Path("/proc/self/status"), used) * 1024)
    return int(_SHARE * max(free, 0))


def blocks_of(model: Any) -> list[torch.nn.Module]:
    """The layers that are sharded, and recomputed, one at a time."""
    return [block for block in model.modules() if type(block).__name__ in (model._no_split_modules or ())]


def bytes_per_token(model: Any, dtype: torch.dtype, *, packed: bool) -> int:
    """An estimate, on the high side, of the activations of all layers."""
    experts = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    total = 0
    for layer in model.modules():
        for weight in () if layer in ends else layer.parameters(recurse=False):
            if weight.ndim > 1:
                size = dtype.itemsize * (experts if weight.ndim > 2 else 1)
                total += sum(weight.shape[-2:]) * size
    return int(total * _KEPT_PER_FEATURE * (1 if packed else _UNFUSED))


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
