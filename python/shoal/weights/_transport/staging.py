"""Host memory for the shards that the core cannot read, such as those on a GPU, one tensor at a time."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from shoal._serde import arrays, cuda

from .._plan.description import Part
from .._plan.shards import is_plain_memory
from .interface import box_of

WHOLE_BOXES = 1 << 62  # as the most bytes of a segment
_ALIGNMENT = 64

Box = tuple[int, tuple[int, ...], tuple[int, ...]]  # a shard, and an offset and an extent in it


class Staging:
    """The core needs arrays of the shards' own shapes, but only the planned boxes are copied."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._buffer: Any = None

    def places_for(self, shards: list[Any]) -> list[Any]:
        """They hold garbage, and last until the next call. A shard in plain memory is its own place."""
        places, start = [], 0
        for shard in shards:
            if is_plain_memory(shard):
                places.append(shard)
                continue
            if self._buffer is None:
                self._buffer = self._new_buffer(cuda.is_on_gpu(shard))
            places.append(self._buffer[start : start + shard.nbytes].view(shard.dtype).view(shard.shape))
            start += _aligned(shard.nbytes)
        return places

    def copy(
        self, tensor: int, targets: list[Any], sources: list[Any], has_lane: Callable[[int], bool]
    ) -> None:
        """Between shards and their places. A sender's lanes are layouts, and a receiver's are sources."""
        boxes = {box for lane, box in self._boxes.get(tensor, ()) if has_lane(lane)}
        arrays.synchronize([*targets, *sources])  # the user's streams may still be using the shards
        with sys.modules["torch"].inference_mode():
            for shard, (target, source) in enumerate(zip(targets, sources, strict=True)):
                if target is not source:
                    _copy_boxes(target, source, [box for box in boxes if box[0] == shard])
        arrays.synchronize(targets)

    @functools.cached_property
    def _boxes(self) -> dict[int, list[tuple[int, Box]]]:
        """By tensor, each with its lane."""
        part = self._part
        boxes: dict[int, list[tuple[int, Box]]] = {}
        for lane in set(part.targets) if part.is_sender else range(len(part.senders)):
            ends = (part.index, lane) if part.is_sender else (lane, part.targets[part.index])
            for segment in part.plan.segments(*ends, WHOLE_BOXES):
                shard, offset = segment[1:3] if part.is_sender else segment[3:5]
                boxes.setdefault(segment[0], []).append((lane, (shard, tuple(offset), tuple(segment[5]))))
        return boxes

    def _new_buffer(self, is_for_gpu: bool) -> Any:
        """For the largest tensor at once, since torch would keep each pinned buffer that was outgrown."""
        kinds = {kind for _, kind in self._part.own.values()}
        size = max(sum(_aligned(math.prod(box[1]) * item) for box in boxes) for _, item, _, boxes in kinds)
        torch = sys.modules["torch"]
        new = functools.partial(torch.empty, size, dtype=torch.uint8, device="cpu")
        with contextlib.suppress(RuntimeError):  # a host may refuse to pin that much
            return new(pin_memory=is_for_gpu)
        return new()


def _copy_boxes(target: Any, source: Any, boxes: list[Box]) -> None:
    """A receiver's boxes never overlap. A sender's may, and the whole is then no more to copy."""
    if sum(math.prod(extent) for _, _, extent in boxes) >= target.numel():
        target.copy_(source)
        return
    for _, offset, extent in boxes:
        box_of(target, offset, extent).copy_(box_of(source, offset, extent))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
