"""A push as messages, for any carrier: segments are packed in buckets, at offsets that the plan gives.

Buckets go in steps, which every end takes in the same order. A lane's bucket n makes hop h of its chain in
step n + h, so a source sends each byte once. If an end has one tensor at a time, each has steps of its own.
Once a receiver has failed, the others get the rest by the detour, in the same steps.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from shoal import _core
from shoal._serde import arrays
from shoal._util import timeouts

from .._plan.description import Part
from .delta import WORDS, apply_delta, make_delta
from .detour import ReceiverDetour, SourceDetour
from .interface import Carrier, CarrierFailed, Message, Wait, box_of
from .round import Round
from .topology import Topology

Shards = dict[int, list[Any]]  # by tensor

_ALIGNMENT = 16
_SLOTS = 2  # of a forwarding receiver's lane: one fills while the other is passed on
_LARGEST_BUCKET = 16 << 20
_MOST_SHARES = 32  # of the staging memory, so that a long chain's buckets are not tiny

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
class _Lane:
    chain: list[int]  # the source comes first
    layout: int
    group: int
    may_be_delta: bool
    buckets: int = 0
    slots: int = 0


@dataclass
class _Transfer:
    """A bucket on one hop. Its slot in the staging memory has the message's size, and then the message."""

    bucket: _Bucket
    lane: _Lane
    number: int  # in the whole lane
    slot: int
    peer: int


@dataclass
class _Step:
    sends: list[_Transfer] = field(default_factory=list)
    receives: list[_Transfer] = field(default_factory=list)


class Buckets:
    def __init__(
        self,
        part: Part,
        topology: Topology,
        own: int,
        carrier: Carrier,
        detour: SourceDetour | ReceiverDetour,
    ) -> None:
        self.bytes_moved = 0
        self._is_sender, self._carrier, self._detour = part.is_sender, carrier, detour
        self._is_tensorwise = any(end.is_lazy for end in (*part.senders, *part.receivers))
        layouts = max(part.targets) + 1
        shares = max(_SLOTS * max(len(part.senders), layouts), min(len(part.targets) + layouts, _MOST_SHARES))
        self._bucket_bytes = max(4 * _ALIGNMENT, min(staging_bytes // shares, _LARGEST_BUCKET))
        self._steps: dict[int, list[_Step]] = {}  # by tensor, or all under 0
        self._lanes: list[_Lane] = []
        self._staging_bytes = 0
        self._staging = torch.empty(0)
        self._allows_delta = self._is_carried = False
        self._wait: Wait | None = None
        for source in [own] if part.is_sender else topology.group_of:
            for layout in range(layouts) if part.is_sender else [part.targets[part.index]]:
                chain = topology.chain(source, layout)
                if own in chain and len(chain) > 1:
                    lane = _Lane(chain, layout, topology.group_of[source], part.senders[source].delta)
                    waves = self._pack(part.plan.segments(source, layout, self._bucket_bytes - _ALIGNMENT))
                    self._add_lane(lane, waves, chain.index(own))

    def join(self, push: Round) -> None:
        self._detour.begin(push)

    def begin(self, push: Round, wait: Wait, allows_delta: bool) -> None:
        self._wait, self._allows_delta, self._is_carried, self.bytes_moved = wait, allows_delta, True, 0
        if self._is_sender:
            self._detour.begin(push)
        with self._or_the_detour(), torch.inference_mode():
            self._staging = self._carrier.begin(
                push, self._carriers_wait, max(self._staging_bytes, _ALIGNMENT)
            )
        if self._is_sender and not self._is_carried:
            self._staging = torch.empty(self._staging_bytes, dtype=torch.uint8, device="cpu")
            self._allows_delta = False  # what was last sent may be on a GPU

    def move(self, shards: Shards) -> None:
        if not (steps := shards and self._steps.get(next(iter(shards)) if self._is_tensorwise else 0)):
            return
        _synchronize(shards)
        with torch.inference_mode():
            for step in steps:
                self._take_step(step, shards)
        _synchronize(shards)

    def finish(self) -> None:
        for lane in self._lanes:
            self._wait_until_all_have(lane, lane.buckets)
        if self._is_carried:
            with self._or_the_detour():
                self._carrier.finish()

    def end(self, has_failed: bool) -> None:
        self._detour.end(has_failed)
        self._end_carrier(has_failed)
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

    def _add_lane(self, lane: _Lane, waves: dict[int, list[_Bucket]], place: int) -> None:
        """A source has a slot for each hop, and one to fill, since it keeps a bucket until all have it."""
        chain, sizes = lane.chain, [bucket.size for buckets in waves.values() for bucket in buckets]
        receives, sends = place > 0, place < len(chain) - 1
        lane.slots = min(receives + sends if receives else len(chain), len(sizes))
        slot_bytes = _ALIGNMENT + max(sizes, default=0)
        for wave, buckets in waves.items():
            steps = self._steps.setdefault(wave, [])
            steps += [_Step() for _ in range(place + len(buckets) - len(steps))]
            for step, bucket in enumerate(buckets, place):
                what = (
                    bucket,
                    lane,
                    lane.buckets,
                    self._staging_bytes + lane.buckets % lane.slots * slot_bytes,
                )
                if receives:
                    steps[step - 1].receives.append(_Transfer(*what, chain[place - 1]))
                if sends:
                    steps[step].sends.append(_Transfer(*what, chain[place + 1]))
                lane.buckets += 1
        self._staging_bytes += lane.slots * slot_bytes
        self._lanes.append(lane)

    def _take_step(self, step: _Step, shards: Shards) -> None:
        if isinstance(self._detour, SourceDetour):
            for transfer in step.sends:
                lane = transfer.lane
                self._wait_until_all_have(lane, transfer.number + 1 - lane.slots)
                self._write(transfer, shards)
                self._wait_for_stream()
                self._detour.keep(lane.layout, transfer.number, message := self._message_of(transfer))
                self.bytes_moved += len(message)
        if self._is_carried:
            with self._or_the_detour():
                self._exchange(step, self._size_of)
                self._exchange(step, self._message_of)
        if isinstance(self._detour, ReceiverDetour):
            for transfer in step.receives:
                message = self._message_of(transfer) if self._is_carried else self._fetch(transfer)
                self._detour.count(transfer.lane.chain[0], transfer.number + 1)
                self._read(transfer.bucket, message, shards)
                self.bytes_moved += len(message)

    def _exchange(self, step: _Step, part_of: Callable[[_Transfer], torch.Tensor]) -> None:
        sends, receives = (
            [Message(one.peer, one.lane.group, data) for one in some if len(data := part_of(one))]
            for some in (step.sends, step.receives)
        )
        if sends or receives:
            self._wait_for_stream()
            self._carrier.exchange(sends, receives)

    def _wait_for_stream(self) -> None:
        """A carrier is on no stream, or on another, and so is the detour."""
        if self._staging.is_cuda:
            torch.cuda.current_stream(self._staging.device).synchronize()

    def _wait_until_all_have(self, lane: _Lane, count: int) -> None:
        if isinstance(self._detour, SourceDetour) and self._wait:
            self._detour.wait_until_all_have(lane.chain[1:], count, self._wait)

    def _fetch(self, transfer: _Transfer) -> torch.Tensor:
        assert isinstance(self._detour, ReceiverDetour)
        assert self._wait
        try:
            return self._detour.fetch(
                transfer.lane.chain[0], transfer.number, transfer.bucket.size, self._wait
            )
        except CarrierFailed:
            self._wait_for_the_cause(bool)
            raise

    def _size_of(self, transfer: _Transfer) -> torch.Tensor:
        """Empty where the plan gives it."""
        return self._staging[transfer.slot :][: 8 if transfer.lane.may_be_delta else 0].view(torch.int64)

    def _message_of(self, transfer: _Transfer) -> torch.Tensor:
        """One that is shorter than its bucket is a delta."""
        body = self._body_of(transfer)
        return body[: int(self._size_of(transfer))] if transfer.lane.may_be_delta else body

    def _body_of(self, transfer: _Transfer) -> torch.Tensor:
        return self._staging[transfer.slot + _ALIGNMENT :][: transfer.bucket.size]

    def _write(self, transfer: _Transfer, shards: Shards) -> None:
        bucket, body = transfer.bucket, self._body_of(transfer)
        if transfer.lane.may_be_delta:
            body.zero_()  # or the padding would count as changes
        for box, packed in self._boxes(bucket, body, shards):
            packed.copy_(box)
        if transfer.lane.may_be_delta:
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

    def _carriers_wait(self, step: Callable[[float], bool]) -> None:
        def watching(seconds: float) -> bool:
            if not (is_over := step(seconds)):
                self._detour.check()
            return is_over

        assert self._wait
        self._wait(watching)

    @contextlib.contextmanager
    def _or_the_detour(self) -> Iterator[None]:
        """Leaves the carrier for the rest of the push, if it has failed because a receiver did."""
        try:
            yield
        except CarrierFailed:
            self._wait_for_the_cause(self._detour.is_taken)
            if not self._detour.is_taken():
                raise
            self._end_carrier(has_failed=True)

    def _wait_for_the_cause(self, is_known: Callable[[], bool]) -> None:
        """A broken connection shows a moment before the word of which end failed, and why."""
        deadline = time.monotonic() + timeouts.CAUSE_OF_BREAK

        def has_waited(seconds: float) -> bool:
            time.sleep(0 if is_known() else seconds)
            return is_known() or time.monotonic() > deadline

        assert self._wait
        self._wait(has_waited)

    def _end_carrier(self, has_failed: bool) -> None:
        if self._is_carried:
            self._is_carried = False
            self._carrier.end(has_failed)


def _synchronize(shards: Shards) -> None:
    """With whichever streams the user's code uses."""
    arrays.synchronize(itertools.chain.from_iterable(shards.values()))
