"""A push that the core moves: by shared memory, and TCP between hosts. Between one host's GPUs, CUDA IPC."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._serde import arrays, cuda

from .._plan.description import Address, Part, Side
from .._plan.shards import is_plain_memory
from .connections import PeerConnections
from .cuda_ipc import IpcExporter, IpcImporter
from .interface import Tensors
from .round import Round
from .samples import refuse_unequal

_MOST_THREADS = 8  # more would find the memory bus full

_usable_cpus = functools.cache(_core.usable_cpus)

_SPANS_HOSTS = "the push has ranks on several hosts"

ring_bytes = 0  # the core chooses, unless a test does


def _threads_among(processes: int, spans_hosts: bool) -> int:
    share = _usable_cpus() // processes - spans_hosts  # the connections have a thread of their own
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(share, int(given) if given.isdecimal() else share, _MOST_THREADS))


class _NativeTransport:
    _copier: _core.CopyEngine
    _push: Round

    def __init__(self, part: Part, memory: _core.EndMemory) -> None:
        self._part, self._memory = part, memory
        self._memories: dict[Address, _core.EndMemory] = {}
        self._senders: Side = []
        self._receivers: Side = []
        self._connections: PeerConnections | None = None  # only if some end is on another host
        self._to_stage: list[int] = []

    def find_peers(self, senders: Side, receivers: Side, connections: PeerConnections | None) -> None:
        known, self._memories = self._memories | {self._memory.address(): self._memory}, {}
        self._senders, self._receivers, self._connections = senders, receivers, None
        for end in filter(None, [*senders, *receivers]):
            if connections and connections.is_remote(end):
                self._connections = connections
                continue
            try:
                self._memories[end.address] = known.get(end.address) or _core.EndMemory(*end.address)
            except Error as error:
                raise Error(
                    f"{end.label} cannot be reached through shared memory: {error}. It has ended, or is on "
                    "another host or in another container; in that case give every end a process group."
                ) from None

    def begin(self, push: Round) -> None:
        self._push = push
        sends = isinstance(self._copier, _core.Sender)
        senders = self._peers(self._senders, [0] * len(self._senders), is_own_side=sends)
        receivers = self._peers(self._receivers, self._part.targets, is_own_side=not sends)
        self._copier.begin(
            self._memory, senders, receivers, push.series, push.number, bool(self._connections)
        )

    def give_up(self, reason: str) -> None:
        self._copier.give_up(reason)

    def bytes_moved(self) -> int:
        return self._copier.bytes_moved()

    def _peers(self, ends: Side, targets: list[int], *, is_own_side: bool) -> list[_core.Peer]:
        peers: list[_core.Peer] = []
        for rank, (end, target) in enumerate(zip(ends, targets, strict=True)):
            if end and not (self._connections and self._connections.is_remote(end)):
                peers.append((end.label, self._memories[end.address], target))
            elif end and self._connections and not is_own_side:
                peers.append((end.label, self._connections.hand_over(rank, end), target))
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
        self._copier.bind(tensor, [arrays.locate(shard) for shard in shards])

    def _move_until(self, end: int, threads: int) -> None:
        self._push.wait(self._copier, functools.partial(self._copier.move, end, threads))

    def _move_staged(self, tensor: int, shards: list[Any], threads: int, why: str) -> list[Any]:
        """Returns the copies in host memory, or nothing if the tensor does not pass that way."""
        self._move_until(tensor, threads)
        if self._copier.next_tensor() != tensor:
            return []
        if any(map(cuda.is_on_gpu, shards)):
            cuda.say_staged("weights on a GPU", _SPANS_HOSTS if self._connections else why)
            arrays.synchronize(shards)
        staged = [arrays.in_host_memory(shard) for shard in shards]
        self._bind(tensor, staged)
        self._move_until(tensor + 1, threads)
        return staged


class NativeSending(_NativeTransport):
    _copier: _core.Sender

    def __init__(self, part: Part, memory: _core.EndMemory, delta: bool) -> None:
        super().__init__(part, memory)
        self._copier = _core.Sender(part.plan, delta, ring_bytes)
        self._exporter = IpcExporter()

    def start(self, tensors: Tensors, version: int) -> int:
        self._bind_plain_memory(tensors)
        may_export = not (tensors.is_lazy or self._connections)
        on_devices = {tensor: tensors.shards_of(tensor) for tensor in self._to_stage} if may_export else {}
        if not self._samples_late(tensors):
            self._copier.post_samples(bytes(tensors.samples))
        self._copier.offer(version, *self._exporter.offer(on_devices))
        self._push.wait(self._copier, self._copier.start, is_before_start=True)
        return self._copier.latest_version()

    def send(self, tensors: Tensors) -> None:
        threads = _threads_among(len(self._memories), bool(self._connections))
        why = self._exporter.why_not or "a generator gives them, or a receiver cannot reach this GPU"
        for tensor in self._to_stage:
            self._move_staged(tensor, tensors.shards_of(tensor), threads, why)
        self._move_until(_core.NO_TENSOR, threads)

    def finish(self, tensors: Tensors) -> None:
        if self._samples_late(tensors):
            self._copier.post_samples(bytes(tensors.samples))
        self._push.wait(self._copier, self._copier.finish)

    def _samples_late(self, tensors: Tensors) -> bool:
        return tensors.is_lazy and bool(self._part.replicas)


class NativeReceiving(_NativeTransport):
    _copier: _core.Receiver

    def __init__(self, part: Part, memory: _core.EndMemory) -> None:
        super().__init__(part, memory)
        self._copier = _core.Receiver(part.plan, ring_bytes)
        self._importer = IpcImporter(part)
        self._has_compared = False

    def start(self, tensors: Tensors, version: int, is_untouched: bool) -> int:
        self._bind_plain_memory(tensors)
        self._push.wait(self._copier, self._copier.wait_for_offers, is_before_start=True)
        self._has_compared = self._compare_samples(0)
        can_import = self._importer.open(
            self._copier.about_devices(), tensors.is_on_gpu or not self._part.own
        )
        self._copier.accept(version, is_untouched, can_import)
        self._push.wait(self._copier, self._copier.start, is_before_start=True)
        if not self._copier.all_borrow():
            self._importer.close()
        return self._copier.latest_version()

    def receive(self, tensors: Tensors) -> Iterator[tuple[int, list[Any]]]:
        busy = sum(map(bool, self._receivers)) if self._copier.reads_in_place() else len(self._memories)
        threads = _threads_among(busy, bool(self._connections))
        why = self._importer.why_not or "they do not come from a GPU, or some rank cannot read them there"
        for tensor in self._to_stage:
            shards = tensors.shards_of(tensor)
            for shard, staged in zip(shards, self._move_staged(tensor, shards, threads, why), strict=False):
                if staged is not shard:
                    with sys.modules["torch"].inference_mode():
                        shard.copy_(staged)
                    arrays.synchronize([shard])
            if tensors.is_lazy:
                self._importer.copy([tensor], lambda _, shards=shards: shards)  # type: ignore[misc]
                yield tensor, shards
        self._move_until(_core.NO_TENSOR, threads)
        if not tensors.is_lazy:
            self._importer.copy(self._part.own, tensors.shards_of)

    def bytes_moved(self) -> int:
        return super().bytes_moved() + self._importer.bytes_moved

    def give_up(self, reason: str) -> None:
        self._importer.close()
        super().give_up(reason)

    def finish(self) -> None:
        self._importer.finish()
        if not self._has_compared:
            self._push.wait(self._copier, self._compare_samples)
        self._copier.finish()

    def _compare_samples(self, seconds: float) -> bool:
        if (samples := self._copier.wait_for_samples(seconds)) is not None:
            refuse_unequal(self._part, samples)
        return samples is not None
