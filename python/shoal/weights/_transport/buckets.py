"""A push as messages, for any carrier: segments are packed in buckets, at offsets that the plan gives.

Buckets go in steps, which every end takes in the same order. A lane's bucket n makes hop h of its chain in
step n + h, so a source sends each byte once. If an end has one tensor at a time, each has steps of its own.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from shoal import _core
from shoal._serde import arrays
from shoal._util import timeouts

from .._plan.description import Part
from .delta import WORDS, apply_delta, make_delta
from .interface import Carrier, CarrierFailed, Message, Wait, box_of
from .round import Round
from .topology import Topology

Shards = dict[int, list[Any]]  # by tensor

_ALIGNMENT = 16
_SLOTS = 2  # of a forwarding receiver's lane: one fills while the other is passed on
_LARGEST_BUCKET = 16 << 20

staging_bytes = 64 << 20


@dataclass
class _Bucket:
    size: int = 0
    segments: list[tuple[int, _core.Segment]] = field(default_factory=list)  # each with its start
    last_sent: torch.Tensor | None = None

    def item_size(self) -> int:
        """For its deltas: that of its largest segment."""
        *_, dtype, _ = max((segment for _, segment in self.segments), key=lambda segment: segment[-1])
        return min(int(getattr(torch, dtype).itemsize), max(WORDS))


@dataclass
class _Transfer:
    """A bucket on one hop. Its slot in the staging memory has the message's size, and then the message."""

    bucket: _Bucket
    slot: int
    peer: int
    group: int
    may_be_delta: bool


@dataclass
class _Step:
    sends: list[_Transfer] = field(default_factory=list)
    receives: list[_Transfer] = field(default_factory=list)


class Buckets:
    def __init__(self, part: Part, topology: Topology, own: int, carrier: Carrier) -> None:
        self.bytes_moved = 0
        self._is_sender, self._carrier = part.is_sender, carrier
        self._is_tensorwise = any(end.is_lazy for end in (*part.senders, *part.receivers))
        layouts = max(part.targets) + 1
        share = staging_bytes // _SLOTS // max(len(part.senders), layouts)
        self._bucket_bytes = max(4 * _ALIGNMENT, min(share, _LARGEST_BUCKET))
        self._steps: dict[int, list[_Step]] = {}  # by tensor, or all under 0
        self._staging_bytes = 0
        self._staging = torch.empty(0)
        self._allows_delta = False
        self._wait: Wait | None = None
        for source in [own] if part.is_sender else topology.group_of:
            for layout in range(layouts) if part.is_sender else [part.targets[part.index]]:
                chain = topology.chain(source, layout)
                if own in chain and len(chain) > 1:
                    waves = self._pack(part.plan.segments(source, layout, self._bucket_bytes - _ALIGNMENT))
                    group, delta = topology.group_of[source], part.senders[source].delta
                    self._add_lane(waves, chain, chain.index(own), group, delta)

    def begin(self, push: Round, wait: Wait, allows_delta: bool) -> None:
        self._wait, self._allows_delta, self.bytes_moved = wait, allows_delta, 0
        with self._looking_for_the_cause(), torch.inference_mode():
            self._staging = self._carrier.begin(push, wait, max(self._staging_bytes, _ALIGNMENT))

    def move(self, shards: Shards) -> None:
        if not (steps := shards and self._steps.get(next(iter(shards)) if self._is_tensorwise else 0)):
            return
        _synchronize(shards)
        with self._looking_for_the_cause(), torch.inference_mode():
            for step in steps:
                self._take_step(step, shards)
        _synchronize(shards)

    def finish(self) -> None:
        with self._looking_for_the_cause():
            self._carrier.finish()

    def end(self, has_failed: bool) -> None:
        self._carrier.end(has_failed)
        self._wait, self._staging = None, torch.empty(0)

    def _pack(self, segments: list[_core.Segment]) -> dict[int, list[_Bucket]]:
        waves: dict[int, list[_Bucket]] = {}
        for segment in segments:
            tensor, *_, size = segment
            buckets = waves.setdefault(tensor if self._is_tensorwise else 0, [_Bucket()])
            if buckets[-1].size + size > self._bucket_bytes:
                buckets.append(_Bucket())
            buckets[-1].segments.append((buckets[-1].size, segment))
            buckets[-1].size += size + -size % _ALIGNMENT
        return waves

    def _add_lane(
        self, waves: dict[int, list[_Bucket]], chain: list[int], place: int, group: int, delta: bool
    ) -> None:
        receives, sends = place > 0, place < len(chain) - 1
        slots = receives + sends
        slot_bytes = _ALIGNMENT + max((one.size for some in waves.values() for one in some), default=0)
        for wave, buckets in waves.items():
            steps = self._steps.setdefault(wave, [])
            steps += [_Step() for _ in range(place + len(buckets) - len(steps))]
            for number, bucket in enumerate(buckets):
                slot, step = self._staging_bytes + number % slots * slot_bytes, number + place
                if receives:
                    steps[step - 1].receives.append(_Transfer(bucket, slot, chain[place - 1], group, delta))
                if sends:
                    steps[step].sends.append(_Transfer(bucket, slot, chain[place + 1], group, delta))
        self._staging_bytes += slots * slot_bytes

    def _take_step(self, step: _Step, shards: Shards) -> None:
        for transfer in step.sends if self._is_sender else ():
            self._write(transfer, shards)
        both = step.sends, step.receives
        self._exchange(*([(one, self._size_of(one)) for one in some if one.may_be_delta] for some in both))
        sent, received = ([(one, self._message_of(one)) for one in some] for some in both)
        self._exchange(sent, received)
        for transfer, message in received:
            self._read(transfer.bucket, message, shards)

    def _exchange(self, *both: list[tuple[_Transfer, torch.Tensor]]) -> None:
        sends, receives = (
            [Message(transfer.peer, transfer.group, data) for transfer, data in some if len(data)]
            for some in both
        )
        if sends or receives:
            if self._staging.is_cuda:  # a carrier is on no stream, or on another
                torch.cuda.current_stream(self._staging.device).synchronize()
            self._carrier.exchange(sends, receives)
        self.bytes_moved += sum(message.data.nbytes for message in (sends if self._is_sender else receives))

    def _size_of(self, transfer: _Transfer) -> torch.Tensor:
        return self._staging[transfer.slot : transfer.slot + 8].view(torch.int64)

    def _message_of(self, transfer: _Transfer) -> torch.Tensor:
        """One that is shorter than its bucket is a delta."""
        body = self._body_of(transfer)
        return body[: int(self._size_of(transfer))] if transfer.may_be_delta else body

    def _body_of(self, transfer: _Transfer) -> torch.Tensor:
        return self._staging[transfer.slot + _ALIGNMENT :][: transfer.bucket.size]

    def _write(self, transfer: _Transfer, shards: Shards) -> None:
        bucket, body = transfer.bucket, self._body_of(transfer)
        if transfer.may_be_delta:
            body.zero_()  # or the padding would count as changes
        for box, packed in self._boxes(bucket, body, shards):
            packed.copy_(box)
        if transfer.may_be_delta:
            before, bucket.last_sent = bucket.last_sent, body.clone()
            delta = None
            if self._allows_delta and before is not None:
                delta = make_delta(before, body, bucket.item_size())
            if delta is not None:
                body[: len(delta)] = delta
            self._size_of(transfer).fill_(len(body if delta is None else delta))

    def _read(self, bucket: _Bucket, message: torch.Tensor, shards: Shards) -> None:
        if not len(message):
            return
        whole = message if len(message) == bucket.size else message.new_empty(bucket.size)
        boxes = list(self._boxes(bucket, whole, shards))
        if whole is not message:
            for box, packed in boxes:
                packed.copy_(box)
            apply_delta(whole, message, bucket.item_size())
        for box, packed in boxes:
            box.copy_(packed)

    def _boxes(self, bucket: _Bucket, body: torch.Tensor, shards: Shards) -> Iterator[tuple[Any, Any]]:
        """Each segment in its shard, and in the bucket."""
        for start, (tensor, source, origin, target, destination, extent, dtype, size) in bucket.segments:
            shard, offset = (source, origin) if self._is_sender else (target, destination)
            packed = body[start : start + size].view(getattr(torch, dtype)).view(extent)
            yield box_of(shards[tensor][shard], offset, extent), packed

    @contextlib.contextmanager
    def _looking_for_the_cause(self) -> Iterator[None]:
        """A carrier sees a broken connection a moment before the core can say which end failed, and why."""
        try:
            yield
        except CarrierFailed:
            deadline = time.monotonic() + timeouts.CAUSE_OF_BREAK

            def has_waited(seconds: float) -> bool:
                time.sleep(seconds)
                return time.monotonic() > deadline

            assert self._wait
            self._wait(has_waited)
            raise


def _synchronize(shards: Shards) -> None:
    """With whichever streams the user's code uses."""
    arrays.synchronize(itertools.chain.from_iterable(shards.values()))
