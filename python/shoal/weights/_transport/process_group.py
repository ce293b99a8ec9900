"""A push over a torch.distributed process group: NCCL for tensors on GPUs, gloo for those on CPUs.

Each pair of ends exchanges buckets of segments. Buckets go in steps, of at most one for each pair, and every
end takes the steps in the same order. If an end has one tensor at a time, each tensor has steps of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from shoal import _core
from shoal._serde import arrays

from .._plan.description import Part
from .group_backend import device_of, runner_of
from .interface import box_of

_ALIGNMENT = 16
_DENSE = -1
_BYTES_PER_CHANGE = 6  # an int32 index and an int16 word

staging_bytes = 64 << 20


@dataclass
class _Bucket:
    lane: int
    size: int = 0
    segments: list[tuple[int, _core.Segment]] = field(default_factory=list)  # each with its start
    last_sent: torch.Tensor | None = None


def _synchronize(shards: dict[int, list[Any]]) -> None:
    """With whichever streams the user's code uses. Shards may be on a GPU over gloo too."""
    arrays.synchronize(itertools.chain.from_iterable(shards.values()))


class _GroupTransport:
    def __init__(self, part: Part, group: Any, lanes: list[tuple[int, int, list[int]]]) -> None:
        """A lane is a source, a target, and the ranks at its other end."""
        ends = [*part.senders, *part.receivers]
        if sorted(end.group_rank or 0 for end in ends) != list(range(group.size())):
            raise ValueError(
                f"each of the group's {group.size()} ranks must be exactly one sender or receiver"
            )
        self._part, self._group = part, group
        self._peers = [[dist.get_global_rank(group, rank) for rank in ranks] for _, _, ranks in lanes]
        self._device, self._run = device_of(group), runner_of(group)
        self._bucket_bytes = max(4 * _ALIGNMENT, staging_bytes // max(len(part.senders), len(part.receivers)))
        self._is_tensorwise = any(end.is_lazy for end in ends)
        self._steps: dict[int, list[list[_Bucket]]] = {}  # by tensor, or all under 0
        for lane, (source, target, _) in enumerate(lanes):
            self._add_lane(lane, part.plan.segments(source, target, self._bucket_bytes - _ALIGNMENT))
        self._buffers: dict[int, torch.Tensor] = {}
        self._allows_delta = False
        self.bytes_moved = 0

    def begin(self, allows_delta: bool, check_peers: Callable[[], None]) -> None:
        self._allows_delta, self.bytes_moved = allows_delta, 0

    def move(self, shards: dict[int, list[Any]]) -> None:
        _synchronize(shards)
        for step in self._steps.get(next(iter(shards)) if self._is_tensorwise else 0, []):
            self._move_step(step, shards)
        _synchronize(shards)

    def end(self, has_failed: bool) -> None:
        self._buffers = {}

    def _move_step(self, step: list[_Bucket], shards: dict[int, list[Any]]) -> None:
        raise NotImplementedError

    def _add_lane(self, lane: int, segments: list[_core.Segment]) -> None:
        buckets: dict[int, list[_Bucket]] = {}
        for segment in segments:
            tensor, *_, size = segment
            of_wave = buckets.setdefault(tensor if self._is_tensorwise else 0, [_Bucket(lane)])
            if of_wave[-1].size + size > self._bucket_bytes:
                of_wave.append(_Bucket(lane))
            of_wave[-1].segments.append((of_wave[-1].size, segment))
            of_wave[-1].size += -(-size // _ALIGNMENT) * _ALIGNMENT
        for wave, of_wave in buckets.items():
            steps = self._steps.setdefault(wave, [])
            steps += [[] for _ in of_wave[len(steps) :]]
            for step, bucket in zip(steps, of_wave, strict=False):
                step.append(bucket)

    def _buffer_for(self, bucket: _Bucket) -> torch.Tensor:
        if bucket.lane not in self._buffers:
            self._buffers[bucket.lane] = self._empty(self._bucket_bytes + _ALIGNMENT, torch.uint8)
        return self._buffers[bucket.lane][: bucket.size]

    def _empty(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode():
            return torch.empty(size, dtype=dtype, device=self._device)

    @torch.inference_mode()
    def _copy(self, bucket: _Bucket, shards: dict[int, list[Any]], *, of_source: bool, packs: bool) -> None:
        buffer = self._buffer_for(bucket)
        for start, (tensor, source, origin, target, destination, extent, dtype, size) in bucket.segments:
            shard = shards[tensor][source if of_source else target]
            box = box_of(shard, origin if of_source else destination, extent)
            packed = buffer[start : start + size].view(getattr(torch, dtype)).view(extent)
            if packs:
                packed.copy_(box)
                buffer[start + size : start + size + -size % _ALIGNMENT] = 0
            else:
                box.copy_(packed)

    def _exchange(self, operation: Any, messages: list[tuple[_Bucket, torch.Tensor]]) -> None:
        operations = [
            dist.P2POp(operation, message, peer, self._group)
            for bucket, message in messages
            for peer in self._peers[bucket.lane]
            if message.numel()
        ]
        if operations:
            self._run(lambda: dist.batch_isend_irecv(operations))
        self.bytes_moved += sum(message.nbytes for _, message in messages)


class GroupSending(_GroupTransport):
    def __init__(self, part: Part, group: Any, delta: bool) -> None:
        ranks: dict[int, list[int]] = {}
        for target, receiver in zip(part.targets, part.receivers, strict=True):
            ranks.setdefault(target, []).append(receiver.group_rank or 0)
        super().__init__(part, group, [(part.index, target, some) for target, some in ranks.items()])
        self._delta = delta

    def _move_step(self, step: list[_Bucket], shards: dict[int, list[Any]]) -> None:
        for bucket in step:
            self._copy(bucket, shards, of_source=True, packs=True)
        encoded = [(bucket, *self._encode(bucket)) for bucket in step]
        if self._delta:
            counts = [(bucket, torch.tensor([count], device=self._device)) for bucket, count, _ in encoded]
            self._exchange(dist.isend, counts)
        self._exchange(dist.isend, [(bucket, message) for bucket, _, message in encoded])

    @torch.inference_mode()
    def _encode(self, bucket: _Bucket) -> tuple[int, torch.Tensor]:
        buffer = self._buffer_for(bucket)
        words, before = buffer.view(torch.int16), bucket.last_sent
        bucket.last_sent = words.clone() if self._delta else None
        if not self._allows_delta or before is None:
            return _DENSE, buffer
        differs = words != before
        if int(differs.count_nonzero()) * _BYTES_PER_CHANGE >= bucket.size:
            return _DENSE, buffer
        changed = differs.nonzero().flatten()
        return len(changed), torch.cat([changed.int().view(torch.uint8), words[changed].view(torch.uint8)])


class GroupReceiving(_GroupTransport):
    def __init__(self, part: Part, group: Any) -> None:
        target = part.targets[part.index]
        lanes = [(source, target, [end.group_rank or 0]) for source, end in enumerate(part.senders)]
        super().__init__(part, group, lanes)

    @torch.inference_mode()
    def _move_step(self, step: list[_Bucket], shards: dict[int, list[Any]]) -> None:
        senders = self._part.senders
        headers = {bucket.lane: self._empty(1, torch.int64) for bucket in step if senders[bucket.lane].delta}
        self._exchange(
            dist.irecv, [(bucket, headers[bucket.lane]) for bucket in step if bucket.lane in headers]
        )
        counts = [int(headers.get(bucket.lane, _DENSE)) for bucket in step]
        messages = [
            (
                bucket,
                self._buffer_for(bucket)
                if count == _DENSE
                else self._empty(count * _BYTES_PER_CHANGE, torch.uint8),
            )
            for bucket, count in zip(step, counts, strict=True)
        ]
        self._exchange(dist.irecv, messages)
        for (bucket, message), count in zip(messages, counts, strict=True):
            if count > 0:
                self._copy(bucket, shards, of_source=False, packs=True)
                changed, values = (
                    message[: 4 * count].view(torch.int32),
                    message[4 * count :].view(torch.int16),
                )
                self._buffer_for(bucket).view(torch.int16)[changed] = values
            if count != 0:
                self._copy(bucket, shards, of_source=False, packs=False)
