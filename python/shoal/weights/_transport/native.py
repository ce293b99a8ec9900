"""A push that the core moves: by shared memory, and TCP between hosts. One host's GPUs lend to each other."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._serde import arrays, cuda

from .._plan.description import Address, Description, Part
from .._plan.shards import is_plain_memory
from .connections import Crossing
from .cuda_ipc import Borrower, Lender
from .round import Round
from .routes import Tensors
from .samples import refuse_unequal

_MOST_THREADS = 8  # more would find the memory bus full

_usable_cpus = functools.cache(_core.usable_cpus)

_SPANS_HOSTS = "the push has ranks on several hosts"

ring_bytes = 0  # the core chooses, unless a test does


def _threads_among(processes: int, spans_hosts: bool) -> int:
    share = _usable_cpus() // processes - spans_hosts  # the connections have a thread of their own
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(share, int(given) if given.isdecimal() else share, _MOST_THREADS))


class _HostRoute:
    _pump: _core.Pump
    _push: Round

    def __init__(self, part: Part, port: _core.Port) -> None:
        self._part, self._port = part, port
        self._ports: dict[Address, _core.Port] = {}
        self._senders: Sequence[Description | None] = []
        self._receivers: Sequence[Description | None] = []
        self._crossing: Crossing | None = None  # only if some end is on another host
        self._to_stage: list[int] = []

    def meet(
        self,
        senders: Sequence[Description | None],
        receivers: Sequence[Description | None],
        crossing: Crossing | None,
    ) -> None:
        known, self._ports = self._ports | {self._port.address(): self._port}, {}
        self._senders, self._receivers, self._crossing = senders, receivers, None
        for end in filter(None, [*senders, *receivers]):
            if crossing and crossing.is_remote(end):
                self._crossing = crossing
                continue
            try:
                self._ports[end.address] = known.get(end.address) or _core.Port(*end.address)
            except Error as error:
                raise Error(
                    f"{end.label} cannot be reached through shared memory: {error}. It has ended, or is on "
                    "another host or in another container; in that case give every end a process group."
                ) from None

    def begin(self, push: Round) -> None:
        self._push = push
        sends = isinstance(self._pump, _core.Sender)
        senders = self._peers(self._senders, [0] * len(self._senders), is_own_side=sends)
        receivers = self._peers(self._receivers, self._part.targets, is_own_side=not sends)
        self._pump.begin(self._port, senders, receivers, push.series, push.number, bool(self._crossing))

    def give_up(self, reason: str) -> None:
        self._pump.give_up(reason)

    def bytes_moved(self) -> int:
        return self._pump.bytes_moved()

    def _peers(
        self, ends: Sequence[Description | None], targets: list[int], *, is_own_side: bool
    ) -> list[_core.Peer]:
        peers: list[_core.Peer] = []
        for rank, (end, target) in enumerate(zip(ends, targets, strict=True)):
            if end and not (self._crossing and self._crossing.is_remote(end)):
                peers.append((end.label, self._ports[end.address], target))
            elif end and self._crossing and not is_own_side:
                peers.append((end.label, self._crossing.hand_over(rank, end), target))
        return peers

    def _bind_plain_memory(self, tensors: Tensors) -> None:
        """The rest is bound one tensor at a time, so that a copy in host memory is never larger than one."""
        self._to_stage = []
        for tensor in self._part.own:
            if tensors.is_lazy or not all(map(is_plain_memory, shards := tensors.shards_of(tensor))):
                self._to_stage.append(tensor)
            else:
                self._bind(tensor, shards)

    def _bind(self, tensor: int, shards: list[Any]) -> None:
        self._pump.bind(tensor, [arrays.locate(shard) for shard in shards])

    def _move_until(self, end: int, threads: int) -> None:
        self._push.wait(self._pump, functools.partial(self._pump.move, end, threads))

    def _move_staged(self, tensor: int, shards: list[Any], threads: int, why: str) -> list[Any]:
        """Returns the copies in host memory, or nothing if the tensor does not pass that way."""
        self._move_until(tensor, threads)
        if self._pump.next_tensor() != tensor:
            return []
        if any(map(cuda.is_on_gpu, shards)):
            cuda.say_staged("weights on a GPU", _SPANS_HOSTS if self._crossing else why)
            cuda.synchronize(shards)
        staged = [arrays.in_host_memory(shard) for shard in shards]
        self._bind(tensor, staged)
        self._move_until(tensor + 1, threads)
        return staged


class HostSending(_HostRoute):
    _pump: _core.Sender

    def __init__(self, part: Part, port: _core.Port, delta: bool) -> None:
        super().__init__(part, port)
        self._pump = _core.Sender(part.plan, delta, ring_bytes)
        self._lender = Lender()

    def start(self, tensors: Tensors, version: int) -> int:
        self._bind_plain_memory(tensors)
        may_lend = not (tensors.is_lazy or self._crossing)
        on_devices = {tensor: tensors.shards_of(tensor) for tensor in self._to_stage} if may_lend else {}
        if not self._samples_late(tensors):
            self._pump.post_samples(bytes(tensors.samples))
        self._pump.offer(version, *self._lender.offer(on_devices))
        self._push.wait(self._pump, self._pump.start, is_before_start=True)
        return self._pump.latest_version()

    def send(self, tensors: Tensors) -> None:
        threads = _threads_among(len(self._ports), bool(self._crossing))
        why = self._lender.why_not or "a generator gives them, or a receiver cannot reach this GPU"
        for tensor in self._to_stage:
            self._move_staged(tensor, tensors.shards_of(tensor), threads, why)
        self._move_until(_core.NO_TENSOR, threads)

    def finish(self, tensors: Tensors) -> None:
        if self._samples_late(tensors):
            self._pump.post_samples(bytes(tensors.samples))
        self._push.wait(self._pump, self._pump.finish)

    def _samples_late(self, tensors: Tensors) -> bool:
        return tensors.is_lazy and bool(self._part.replicas)


class HostReceiving(_HostRoute):
    _pump: _core.Receiver

    def __init__(self, part: Part, port: _core.Port) -> None:
        super().__init__(part, port)
        self._pump = _core.Receiver(part.plan, ring_bytes)
        self._borrower = Borrower(part)
        self._has_compared = False

    def start(self, tensors: Tensors, version: int, is_untouched: bool) -> int:
        self._bind_plain_memory(tensors)
        self._push.wait(self._pump, self._pump.wait_for_offers, is_before_start=True)
        self._has_compared = self._compare_samples(0)
        borrows = self._borrower.open(self._pump.about_devices(), tensors.is_on_gpu or not self._part.own)
        self._pump.accept(version, is_untouched, borrows)
        self._push.wait(self._pump, self._pump.start, is_before_start=True)
        if not self._pump.all_borrow():
            self._borrower.close()
        return self._pump.latest_version()

    def receive(self, tensors: Tensors) -> Iterator[tuple[int, list[Any]]]:
        busy = sum(map(bool, self._receivers)) if self._pump.reads_in_place() else len(self._ports)
        threads = _threads_among(busy, bool(self._crossing))
        why = self._borrower.why_not or "they do not come from a GPU, or some rank cannot read them there"
        for tensor in self._to_stage:
            shards = tensors.shards_of(tensor)
            for shard, staged in zip(shards, self._move_staged(tensor, shards, threads, why), strict=False):
                if staged is not shard:
                    with sys.modules["torch"].inference_mode():
                        shard.copy_(staged)
                    cuda.synchronize([shard])
            if tensors.is_lazy:
                self._borrower.copy([tensor], lambda _, shards=shards: shards)  # type: ignore[misc]
                yield tensor, shards
        self._move_until(_core.NO_TENSOR, threads)
        if not tensors.is_lazy:
            self._borrower.copy(self._part.own, tensors.shards_of)

    def bytes_moved(self) -> int:
        return super().bytes_moved() + self._borrower.bytes_moved

    def give_up(self, reason: str) -> None:
        self._borrower.close()
        super().give_up(reason)

    def finish(self) -> None:
        self._borrower.finish()
        if not self._has_compared:
            self._push.wait(self._pump, self._compare_samples)
        self._pump.finish()

    def _compare_samples(self, seconds: float) -> bool:
        if (samples := self._pump.wait_for_samples(seconds)) is not None:
            refuse_unequal(self._part, samples)
        return samples is not None
