"""One source's and one target's time to plan a push among 384 ranks, of which the rest are made up."""

import gc
import math
import mmap
import pickle
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.weights.models import ITEM_SIZE, Box, Spec, box_of, expert_model
from benchmarks.weights.stores import Tensors, as_dtensor
from shoal.weights import Description, Receiver, Sender, Shard
from shoal.weights._plan.description import Part

SOURCES = 256
REPLICAS = 16
TENSOR_PARALLEL = 8
MAP_NORESERVE = 0x4000  # in `mmap` only from Python 3.13

Cut = Callable[[Spec, int], Box]


def measure() -> list[float]:
    """Seconds to describe, to plan and for both: rank 0 of the sources, then of the targets."""
    specs = expert_model()
    # Real DTensors need a process group, but not its other ranks.
    dist.init_process_group("fake", rank=0, world_size=SOURCES, store=FakeStore())
    # Only one end's tensors are alive at a time, as in a real rank: they slow Python's garbage collector.
    other = _receiver(specs).describe()
    gc.collect()
    source, of_source = _measure_end(_sender(specs), other, specs)
    gc.collect()
    _, of_target = _measure_end(_receiver(specs), source, specs)
    return [*of_source, *of_target]


def _measure_end(
    end: Sender | Receiver, other: Description, specs: dict[str, Spec]
) -> tuple[Description, list[float]]:
    began = perf_counter()
    own = end.describe()
    describing = perf_counter() - began

    source, target = (own, other) if own.is_sender else (other, own)
    senders = _all_ranks(source, specs, _source_box, SOURCES)
    receivers = _all_ranks(target, specs, _target_box, REPLICAS * TENSOR_PARALLEL)
    began = perf_counter()
    part = Part(senders, receivers, is_sender=own.is_sender, index=0, source_name="any sender")
    faults = part.plan.faults()
    planning = perf_counter() - began
    if faults or len(part.own) != len(specs):
        raise ValueError(f"the plan moves {len(part.own)} tensors of {len(specs)}, with faults {faults[:3]}")
    return own, [describing, planning, describing + planning]


def _sender(specs: dict[str, Spec]) -> Sender:
    mesh = init_device_mesh("cpu", (SOURCES,))
    tensors = _untouched(specs, _source_box)
    return Sender({name: as_dtensor(tensors[name], spec.shape, mesh) for name, spec in specs.items()})


def _receiver(specs: dict[str, Spec]) -> Receiver:
    tensors = _untouched(specs, _target_box)
    return Receiver(
        {name: Shard(tensors[name], spec.shape, _target_box(spec, 0).offset) for name, spec in specs.items()}
    )


def _source_box(spec: Spec, rank: int) -> Box:
    return box_of(spec.shape, 0, rank, SOURCES)


def _target_box(spec: Spec, rank: int) -> Box:
    return box_of(spec.shape, spec.axis, rank % TENSOR_PARALLEL, TENSOR_PARALLEL)


def _untouched(specs: dict[str, Spec], cut: Cut) -> Tensors:
    """Rank 0's tensors, at full size and each at its own address, in a mapping that takes no memory."""
    extents = {name: cut(spec, 0).extent for name, spec in specs.items()}
    counts = [math.prod(extent) for extent in extents.values()]
    memory = mmap.mmap(-1, sum(counts) * ITEM_SIZE, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    parts = torch.frombuffer(memory, dtype=torch.bfloat16).split(counts)
    return {name: part.view(extent) for (name, extent), part in zip(extents.items(), parts, strict=True)}


def _all_ranks(first: Description, specs: dict[str, Spec], cut: Cut, ranks: int) -> list[Description]:
    """Every rank lists the same names, so only the boxes differ from the first's."""
    assert first.inventory
    distinct = dict.fromkeys(specs.values())
    ends = []
    for rank in range(ranks):
        boxes = [(spec.shape, cut(spec, rank)) for spec in distinct]
        kinds = dict.fromkeys(
            ("bfloat16", ITEM_SIZE, shape, () if 0 in box.extent else (tuple(box),)) for shape, box in boxes
        )
        end = replace(first, label=f"rank {rank}", inventory=first.inventory._replace(kinds=tuple(kinds)))
        ends.append(pickle.loads(pickle.dumps(end)))  # so that equal tables are separate objects
    if ends[0].inventory != first.inventory:
        raise ValueError("the made-up descriptions are not what describe() gives")
    return ends
