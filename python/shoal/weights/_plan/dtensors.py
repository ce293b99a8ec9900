"""The boxes of a DTensor that this rank holds. It reads only the placements, and runs no collective."""

import functools
import itertools
import sys
from typing import Any

from shoal._errors import Error

Runs = list[range]  # indices along one axis of the whole tensor, in the local tensor's order
Box = tuple[tuple[slice, ...], tuple[int, ...]]  # of the local tensor (empty for all), and its offset


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def boxes_of(name: str, tensor: Any) -> tuple[tuple[int, ...], Any, list[Box]]:
    """Its whole shape, its local tensor, and where that lies in the whole."""
    spec, local = tensor._spec, tensor._local_tensor  # the public properties cost several times as much
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return spec.shape, local, []
    found = _boxes(spec.shape, spec.placements, tuple(spec.mesh.shape), tuple(coordinate))
    if found is None:
        raise Error(f"weight '{name}' is a partial sum; redistribute it first")
    shape, parts = found
    if shape != local.shape and (0 not in shape or local.numel() > 0):
        raise Error(
            f"weight '{name}' has a local shape of {list(local.shape)}, where its placements "
            f"{spec.placements} give {list(shape)}. Describe it with Shards."
        )
    return spec.shape, local, parts


@functools.lru_cache(maxsize=4096)
def _boxes(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> tuple[tuple[int, ...], list[Box]] | None:
    """The local shape and its parts; None for a partial sum.

    Placements apply from left to right. A strided one cuts each of `splits` chunks, and not the whole.
    """
    axes: list[Runs] = [[range(size)] if size else [] for size in shape]
    for placement, ranks, index in zip(placements, mesh, coordinate, strict=True):
        if placement.is_partial():
            return None
        if not placement.is_replicate():
            runs, splits = axes[placement.dim], int(getattr(placement, "split_factor", 1))
            chunks = [_chunk(_chunk(runs, splits, split), ranks, index) for split in range(splits)]
            axes[placement.dim] = list(itertools.chain.from_iterable(chunks))
    placed = [zip(itertools.accumulate(map(len, runs), initial=0), runs, strict=False) for runs in axes]
    parts = [
        (tuple(slice(at, at + len(run)) for at, run in box), tuple(run.start for _, run in box))
        for box in itertools.product(*placed)
    ]
    return tuple(sum(map(len, runs)) for runs in axes), [((), parts[0][1])] if len(parts) == 1 else parts


def _chunk(runs: Runs, chunks: int, index: int) -> Runs:
    """As torch.chunk: the size is rounded up, so the last ones may be short or empty."""
    size = -(-sum(map(len, runs)) // chunks)
    start, end = index * size, (index + 1) * size
    kept = []
    for run in runs:
        if part := run[max(0, start) : max(0, end)]:
            kept.append(part)
        start, end = start - len(run), end - len(run)
    return kept
