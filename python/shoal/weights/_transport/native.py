"""One end's side of a push. The core agrees it with the others, and moves bytes by shared memory or TCP.

Between one host's GPUs, CUDA IPC takes over. An external transport takes the pairs that it was chosen for.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._serde import arrays, cuda

from .._plan.description import Part, Side
from .._plan.shards import is_plain_memory
from .connections import PeerConnections
from .cuda_ipc import IpcExporter, IpcImporter
from .interface import External, Tensors
from .peers import Peers
from .proof import SpotCheck
from .round import Round
from .samples import refuse_unequal

_MOST_THREADS = 8  # more would find the memory bus full

_usable_cpus = functools.cache(_core.usable_cpus)

ring_bytes = 0  # the core chooses, unless a test does


class _Mover:
    _push: Round

    def __init__(
        self,
        part: Part,
        copier: _core.CopyEngine,
        memory: _core.EndMemory,
        connections: PeerConnections,
        external: External | None,
    ) -> None:
        self._part, self._core, self._external = part, copier, external
        self._peers = Peers(part, copier, memory, connections)
        self._spots = SpotCheck(part)
        self._is_tensorwise = any(end.is_lazy for end in (*part.senders, *part.receivers))
        self._bound_outline: object = None
        self._to_stage: dict[int, None] = {}
        self._why_staged = ""
        self._has_begun_external = False

    def meet(self, senders: Side, receivers: Side) -> None:
        self._peers.meet(senders, receivers)

    def begin(self, push: Round) -> None:
        """If this raises, as anything after it, the caller gives up."""
        self._push, self._why_staged = push, ""
        self._core.begin(push.series, push.number)
        self._peers.connections.mend()

    def give_up(self, reason: str) -> None:
        self._core.give_up(reason)
        self._end_external(has_failed=True)

    def bytes_moved(self) -> int:
        return self._core.bytes_moved() + (self._external.bytes_moved if self._external else 0)

    def _transports(self, uses_ipc: bool) -> dict[str, str]:
        used = dict(set(self._peers.chosen.values()))
        if uses_ipc and "shared_memory" in used:
            used["cuda_ipc"] = "the tensors are on GPUs of one host"
            if not self._core.bytes_moved():
                del used["shared_memory"]
        for name in used.keys() & {"shared_memory", "tcp"} if self._why_staged else ():
            used[name] += f"; tensors on GPUs went through host memory, since {self._why_staged}"
        return used

    def _wait_to_join(self, step: Callable[[float], bool]) -> None:
        self._push.wait(self._core, step, self._peers.connections.mend)

    def _version(self) -> int:
        return self._core.named_version() or self._core.latest_version() + self._push.is_new_version

    def _begin_external(self, allows_delta: bool) -> None:
        if self._external:
            self._has_begun_external = True
            self._external.begin(allows_delta, self._core.check_external_peers)

    def _end_external(self, *, has_failed: bool) -> None:
        if self._external and self._has_begun_external:
            self._has_begun_external = False
            self._external.end(has_failed)

    def _bind_plain_memory(self, tensors: Tensors) -> None:
        """The rest is bound one tensor at a time, so that a copy in host memory is never larger than one."""
        if tensors.outline is not None and tensors.outline is self._bound_outline:
            return
        self._bound_outline, self._to_stage, steady = None, {}, []
        for tensor in self._part.own:
            if tensors.is_lazy or not all(map(is_plain_memory, shards := tensors.shards_of(tensor))):
                self._to_stage[tensor] = None
            else:
                steady.append((tensor, list(map(arrays.locate, shards))))
        self._core.bind_steady(steady)
        self._bound_outline = tensors.outline

    def _threads(self, processes: int) -> int:
        share = _usable_cpus() // processes - self._peers.choices.spans_hosts  # one thread serves connections
        given = os.environ.get("OMP_NUM_THREADS", "")
        return max(1, min(share, int(given) if given.isdecimal() else share, _MOST_THREADS))

    def _move(self, tensors: Tensors, threads: int, why_staged: str) -> Iterator[tuple[int, list[Any]]]:
        """Yields the tensors that go one at a time, each once it has moved."""
        in_turn = self._external if self._is_tensorwise else None
        for tensor in self._part.own if in_turn else self._to_stage:
            shards = tensors.shards_of(tensor)
            self._move_until(tensor, threads)
            if tensor in self._to_stage and self._core.next_tensor() == tensor:
                self._move_staged(tensor, shards, threads, why_staged)
            if in_turn:
                self._move_until(tensor + 1, threads)
                in_turn.move({tensor: shards})
            yield tensor, shards
        self._move_until(_core.NO_TENSOR, threads)
        if self._external and not in_turn:
            self._external.move({tensor: tensors.shards_of(tensor) for tensor in self._part.own})

    def _move_until(self, end: int, threads: int) -> None:
        self._push.wait(self._core, functools.partial(self._core.move, end, threads))

    def _move_staged(self, tensor: int, shards: list[Any], threads: int, why: str) -> None:
        if any(map(cuda.is_on_gpu, shards)):
            is_remote = any(choice.name == "tcp" for choice in self._peers.chosen.values())
            self._why_staged = "the push has ranks on several hosts" if is_remote else why
            if not self._peers.choices.forced:
                cuda.say_staged("weights on a GPU", self._why_staged)
            arrays.synchronize(shards)
        staged = [arrays.in_host_memory(shard) for shard in shards]
        self._core.bind(tensor, list(map(arrays.locate, staged)))
        self._move_until(tensor + 1, threads)
        for shard, copy in () if self._part.is_sender else zip(shards, staged, strict=True):
            if copy is not shard:
                with sys.modules["torch"].inference_mode():
                    shard.copy_(copy)
                arrays.synchronize([shard])

    def _read_spots(self, tensors: Tensors) -> None:
        """Those of a lazy end are read as they pass."""
        self._spots.begin(self._core)
        if not tensors.is_lazy:
            self._spots.read(self._shards_of(tensors, self._to_stage))

    @staticmethod
    def _shards_of(tensors: Tensors, numbers: Iterable[int]) -> dict[int, list[Any]]:
        return {tensor: tensors.shards_of(tensor) for tensor in numbers}

    def _refuse_without_ipc(self, why: str) -> None:
        if self._peers.choices.forced == "cuda_ipc":
            raise Error(f'transport="cuda_ipc" cannot be used: {why}')


class Sending(_Mover):
    def __init__(
        self,
        part: Part,
        memory: _core.EndMemory,
        connections: PeerConnections,
        external: External | None,
        delta: bool,
    ) -> None:
        self._copier = _core.Sender(part.plan, delta, ring_bytes)
        super().__init__(part, self._copier, memory, connections, external)
        self._exporter = IpcExporter()
        self._exports = False

    def start(self, tensors: Tensors, version: int) -> int:
        """Returns when every end is ready, with the version that the push is to have."""
        self._bind_plain_memory(tensors)
        self._read_spots(tensors)
        is_near = any(choice.name in ("shared_memory", "cuda_ipc") for choice in self._peers.chosen.values())
        may_export = is_near and not tensors.is_lazy and self._peers.choices.forced != "shared_memory"
        exported, note = self._exporter.offer(self._shards_of(tensors, self._to_stage if may_export else ()))
        if self._part.own and not exported:
            self._refuse_without_ipc(
                self._exporter.why_not or "a generator gives them, or they are on no GPU"
            )
        if not tensors.is_lazy:
            self._post_samples(tensors)
        self._copier.offer(version, self._push.named_version, exported, note)
        self._wait_to_join(self._copier.start)
        self._exports = bool(exported) and self._copier.has_borrowers()
        self._begin_external(bool(self._external) and self._copier.receivers_hold_last_push())
        return self._version()

    def send(self, tensors: Tensors) -> None:
        why = self._exporter.why_not or "a generator gives them, or a receiver cannot reach this GPU"
        for tensor, shards in self._move(tensors, self._threads(len(self._peers.memories)), why):
            if tensors.is_lazy:
                self._spots.read({tensor: shards})

    def finish(self, tensors: Tensors) -> None:
        if tensors.is_lazy:
            self._post_samples(tensors)
        self._push.wait(self._copier, self._copier.finish)
        self._end_external(has_failed=False)

    def transports(self) -> dict[str, str]:
        return self._transports(self._exports)

    def _post_samples(self, tensors: Tensors) -> None:
        self._copier.post_samples(self._spots.digests() + bytes(tensors.samples))


class Receiving(_Mover):
    def __init__(
        self, part: Part, memory: _core.EndMemory, connections: PeerConnections, external: External | None
    ) -> None:
        self._copier = _core.Receiver(part.plan, ring_bytes)
        super().__init__(part, self._copier, memory, connections, external)
        self._importer = IpcImporter(part)
        self._samples: list[bytes] | None = None  # by sender

    def start(self, tensors: Tensors, version: int, is_untouched: bool) -> int:
        """As a sender's. Nothing has been written yet."""
        self._bind_plain_memory(tensors)
        self._wait_to_join(self._copier.wait_for_offers)
        self._compare_replicas(0)
        declined = self._importer.open(self._copier.about_devices(), tensors.is_on_gpu or not self._part.own)
        if declined:
            self._refuse_without_ipc(self._importer.why_not or "the targets are on no GPU")
        self._copier.accept(version, is_untouched, declined)
        self._wait_to_join(self._copier.start)
        self._begin_external(False)
        return self._version()

    def receive(self, tensors: Tensors) -> Iterator[tuple[int, list[Any]]]:
        """If they are lazy, yields each when it is whole."""
        peers = self._peers
        threads = self._threads(
            peers.receivers_here if self._copier.reads_in_place() else len(peers.memories)
        )
        why = self._importer.why_not or "they do not come from a GPU, or this rank cannot read them there"
        if tensors.is_lazy:
            self._read_spots(tensors)
        for tensor, shards in self._move(tensors, threads, why):
            if tensors.is_lazy:
                self._importer.copy([tensor], {tensor: shards}.__getitem__)
                self._spots.read({tensor: shards})
                yield tensor, shards
        if not tensors.is_lazy:
            self._importer.copy(self._part.own, tensors.shards_of)
            self._read_spots(tensors)

    def finish(self) -> None:
        self._importer.finish()
        if self._samples is None:
            self._push.wait(self._copier, self._compare_replicas)
        assert self._samples is not None
        self._spots.compare(self._samples, self.transports)
        self._end_external(has_failed=False)
        self._copier.finish()

    def bytes_moved(self) -> int:
        return super().bytes_moved() + self._importer.bytes_moved

    def transports(self) -> dict[str, str]:
        used = self._transports(self._importer.bytes_moved > 0)
        if self._peers.has_upstream and not self._copier.hears_upstream():
            used["tcp"] += "; a host could not reach the one that was to forward to it, so sources fed it"
        return used

    def give_up(self, reason: str) -> None:
        self._importer.close()
        super().give_up(reason)

    def _compare_replicas(self, seconds: float) -> bool:
        self._samples = self._copier.wait_for_samples(seconds)
        if self._samples is not None:
            refuse_unequal(self._part, [some[self._spots.bytes_of_a_source :] for some in self._samples])
        return self._samples is not None
