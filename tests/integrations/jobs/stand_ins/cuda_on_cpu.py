"""What a framework gets for `torch.cuda`: one device, which is the CPU."""

import collections
import contextlib
import os
import types

import torch

MEMORY = 16 << 30


def __getattr__(name):
    """Such as exception types, and the rest of what needs no device."""
    return getattr(torch.cuda, name)


def _gives(value):
    return lambda *_, **__: value


class Stream(contextlib.nullcontext):
    """Or an event. Work on the CPU is done when its call returns."""

    def __init__(self, *_, **__):
        super().__init__(self)

    synchronize = wait_stream = wait_event = wait = record = _gives(None)
    query, elapsed_time = _gives(True), _gives(0.0)


Event = current_stream = default_stream = stream = device = Stream
is_available = is_initialized = is_bf16_supported = _gives(True)
current_device, get_device_name, get_device_capability = _gives("cpu"), _gives("CPU"), _gives((0, 0))
init = set_device = synchronize = empty_cache = ipc_collect = _gives(None)
reset_peak_memory_stats = reset_max_memory_allocated = reset_accumulated_memory_stats = _gives(None)
memory_allocated = memory_reserved = max_memory_allocated = max_memory_reserved = _gives(0)
mem_get_info, memory_stats = _gives((MEMORY, MEMORY)), _gives(collections.defaultdict(int))
get_device_properties = _gives(
    types.SimpleNamespace(name="CPU", total_memory=MEMORY, major=0, minor=0, uuid="")
)
manual_seed = manual_seed_all = torch.manual_seed
get_rng_state = lambda *_, **__: torch.get_rng_state()  # noqa: E731
set_rng_state = lambda state, *_, **__: torch.set_rng_state(state)  # noqa: E731
nvtx = types.SimpleNamespace(range_push=_gives(None), range_pop=_gives(None), range=Stream)


def device_count():
    return len(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(","))
