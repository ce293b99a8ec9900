"""One end's side of a push. The core agrees it with the others, and moves bytes by shared memory or TCP.

Between one host's GPUs, CUDA IPC takes over. An external transport takes the pairs that it was chosen for.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._serde import arrays, cuda
from shoal._util import timeouts
from shoal._util.affinity import unbound_cpus

from .._plan.description import Part, Side
from .._plan.shards import is_plain_memory
from . import reasons
from .connections import PeerConnections
from .cuda_ipc import Aliases, IpcExporter, IpcImporter, aliases_of
from .external import external_of
from .interface import External, Tensors
from .peers import Peers
from .proof import SpotCheck
from .round import Round
from .samples import refuse_unequal
from .staging import Staging

_MOST_THREADS = 8  # more would find the memory bus full


ring_bytes = 0  # the core chooses, unless a test does


class _Mover:
    _push: Round

    def __init__(
        self,
        part: Part,
        copier: _core.CopyEngine,
        memory: _core.EndMemory,
        connections: PeerConnections,
        group: Any,
    ) -> None:
        self._part, self._core, self._group = part, copier, group
        self._external: External | None = None
        self._peers = Peers(part, copier, memory, connections)
        self._spots = SpotCheck(part)
        self._is_tensorwise = any(end.is_lazy for end in (*part.senders, *part.receivers))
        self._bound_outline: object = None
        self._to_stage: dict[int, None] = {}
        self._aliases: Aliases = {}  # of those of them that CUDA IPC can take
        self._staging = Staging(part)
        self._has_staged = False
        self._has_begun_external = False

    def meet(self, senders: Side, receivers: Side) -> None:
        self._peers.meet(senders, receivers)
        self._external = external_of(self._part, self._peers, self._group)

    @property
    def has_external(self) -> bool:
        return self._external is not None

    def begin(self, push: Round) -> None:
        """If this raises, as anything after it, the caller gives up."""
        self._push, self._has_staged = push, False
        self._core.begin(push.series, push.number)
        self._peers.connections.mend()

    def give_up(self, reason: str) -> None:
        self._core.give_up(reason)
        self._end_external(has_failed=True)

    def bytes_moved(self) -> int:
        return self._core.bytes_moved() + (self._external.bytes_moved if self._external else 0)

    def _wait_to_join(self, step: Callable[[float], bool]) -> None:
        self._push.wait(self._core, step, self._peers.connections.mend)

    def _version(self) -> int:
        return self._core.named_version() or self._core.latest_version() + self._push.is_new_version

    def _begin_external(self, allows_delta: bool) -> None:
        if self._external:
            self._has_begun_external = True
            self._external.begin(self._push, self._wait_watching_peers, allows_delta)

    def _wait_watching_peers(self, step: Callable[[float], bool]) -> None:
        """A receiver fails with any of its senders, but a sender goes on for the other receivers."""

        def watching(seconds: float) -> bool:
            if not (is_over := step(min(seconds, timeouts.PEER_CHECK))) and not self._part.is_sender:
                self._core.check_external_peers()
            return is_over

        self._push.wait(self._core, watching)

    def _finish_external(self) -> None:
        if self._external:
            self._external.finish()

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
        self._aliases = aliases_of(tensors, self._to_stage)
        self._bound_outline = tensors.outline

    def _threads(self, processes: int) -> int:
        share = unbound_cpus() // processes - self._peers.choices.spans_hosts  # one thread serves connections
        given = os.environ.get("OMP_NUM_THREADS", "")
        return max(1, min(share, int(given) if given.isdecimal() else share, _MOST_THREADS))

    def _move(self, tensors: Tensors, threads: int) -> Iterator[tuple[int, list[Any]]]:
        """Yields the tensors that go one at a time, each once it has moved."""
        in_turn = self._external if self._is_tensorwise else None
        for tensor in self._part.own if in_turn else self._to_stage:
            if not (in_turn or tensors.is_lazy) and self._core.next_tensor() > tensor:
                continue
            shards = tensors.shards_of(tensor)
            self._move_until(tensor, threads)
            if tensor in self._to_stage and self._core.next_tensor() == tensor:
                move = self._move_one if all(map(is_plain_memory, shards)) else self._move_staged
                move(tensor, shards, threads)
            if in_turn:
                self._move_until(tensor + 1, threads)
                in_turn.move({tensor: shards})
            yield tensor, shards
        self._move_until(_core.NO_TENSOR, threads)
        if self._external and not in_turn:
            self._external.move({tensor: tensors.shards_of(tensor) for tensor in self._part.own})

    def _move_until(self, end: int, threads: int) -> None:
        self._push.wait(self._core, functools.partial(self._core.move, end, threads))

    def _move_one(self, tensor: int, shards: list[Any], threads: int) -> None:
        self._core.bind(tensor, list(map(arrays.locate, shards)))
        self._move_until(tensor + 1, threads)

    def _move_staged(self, tensor: int, shards: list[Any], threads: int) -> None:
        if not self._has_staged and any(map(cuda.is_on_gpu, shards)):
            self._has_staged = True
            if not self._peers.choices.forced:
                cuda.say_staged("weights on a GPU", self._why_staged())
        places = self._staging.places_for(shards)
        with self._staged(tensor, shards, places):
            self._move_one(tensor, places, threads)

    def _staged(self, tensor: int, shards: list[Any], places: list[Any]) -> AbstractContextManager[None]:
        """Copies between the shards and their places in host memory, around the core's use of those."""
        raise NotImplementedError

    def _why_staged(self) -> str:
        raise NotImplementedError

    def _read_spots(self, tensors: Tensors) -> None:
        """Those of a lazy end are read as they pass."""
        self._spots.begin(self._core)
        if not tensors.is_lazy:
            some = self._spots.worth_reading(self._to_stage)
            self._spots.read({one: self._aliases.get(one) or tensors.shards_of(one) for one in some})

    def _refuse_without_ipc(self, why: str) -> None:
        if self._peers.choices.forced == "cuda_ipc":
            raise Error(f'transport="cuda_ipc" cannot be used: {why}')


class Sending(_Mover):
    def __init__(
        self,
        part: Part,
        memory: _core.EndMemory,
        connections: PeerConnections,
        group: Any,
        delta: bool,
    ) -> None:
        self._copier = _core.Sender(part.plan, delta, ring_bytes)
        super().__init__(part, self._copier, memory, connections, group)
        self._exporter = IpcExporter()
        self._exports = self._has_other_readers = False

    def meet(self, senders: Side, receivers: Side) -> None:
        super().meet(senders, receivers)
        pids = {end.address[0] for rank in self._peers.near if (end := receivers[rank])}
        self._has_other_readers = bool(pids - {os.getpid()})

    def start(self, tensors: Tensors, version: int) -> int:
        """Returns when every end is ready, with the version that the push is to have."""
        self._bind_plain_memory(tensors)
        self._read_spots(tensors)
        may_export = self._peers.near and self._peers.choices.forced != "shared_memory"
        offered = self._aliases if may_export else {}
        exported, note = self._exporter.offer(tensors, offered, self._has_other_readers)
        if self._part.own and not exported:
            self._refuse_without_ipc(reasons.NOT_OFFERED)
        if not tensors.is_lazy:
            self._post_samples(tensors)
        self._copier.offer(version, self._push.named_version, exported, note)
        self._wait_to_join(self._copier.start)
        self._exports = bool(exported) and self._copier.has_borrowers()
        self._begin_external(bool(self._external) and self._copier.receivers_hold_last_push())
        return self._version()

    def send(self, tensors: Tensors) -> None:
        for tensor, shards in self._move(tensors, self._threads(len(self._peers.memories))):
            if tensors.is_lazy:
                self._spots.read({tensor: shards})

    def finish(self, tensors: Tensors) -> None:
        if tensors.is_lazy:
            self._post_samples(tensors)
        self._finish_external()
        self._end_external(has_failed=False)
        self._push.wait(self._core, self._copier.finish)

    def transports(self) -> dict[str, str]:
        near, is_all_offered = self._peers.near, len(self._aliases) == len(self._part.own)
        uses_memory = self._core.bytes_moved() > 0 and not (is_all_offered and len(near) == 1)
        return reasons.by_transport(
            self._peers,
            uses_ipc=self._exports,
            uses_memory=uses_memory,
            has_staged=self._has_staged,
            why_no_ipc=self._why_staged() if self._has_staged else "",
        )

    @contextmanager
    def _staged(self, tensor: int, shards: list[Any], places: list[Any]) -> Iterator[None]:
        lanes = {self._part.targets[rank] for rank, way in self._peers.chosen.items() if not way.is_external}
        self._staging.copy(tensor, places, shards, lanes.__contains__)
        yield

    def _why_staged(self) -> str:
        why_no_ipc = reasons.why_not_exported(self._exporter.why_not, has_offered=bool(self._aliases))
        return reasons.why_staged(self._peers, why_no_ipc)

    def _post_samples(self, tensors: Tensors) -> None:
        self._copier.post_samples(self._spots.digests() + bytes(tensors.samples))


class Receiving(_Mover):
    def __init__(self, part: Part, memory: _core.EndMemory, connections: PeerConnections, group: Any) -> None:
        self._copier = _core.Receiver(part.plan, ring_bytes)
        super().__init__(part, self._copier, memory, connections, group)
        self._importer = IpcImporter(part)
        self._samples: list[bytes] | None = None  # by sender
        self._may_get_deltas = False

    def start(self, tensors: Tensors, version: int, is_untouched: bool) -> int:
        """As a sender's. Nothing has been written yet."""
        self._bind_plain_memory(tensors)
        self._wait_to_join(self._copier.wait_for_offers)
        self._compare_replicas(0)
        is_on_gpu = tensors.is_on_gpu or not self._part.own
        if declined := self._importer.open(
            self._copier.about_devices(), is_on_gpu, self._aliases, tensors.gpu
        ):
            self._refuse_without_ipc(self._importer.why_not)
        self._may_get_deltas = is_untouched
        if self._external:
            self._has_begun_external = True
            self._external.join(self._push)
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
        if tensors.is_lazy:
            self._read_spots(tensors)
        for tensor, shards in self._move(tensors, threads):
            if tensors.is_lazy:
                self._importer.copy(tensor, shards)
                self._spots.read({tensor: shards})
                yield tensor, shards
        if not tensors.is_lazy:
            self._importer.copy_all(tensors, self._aliases)
            self._read_spots(tensors)

    def finish(self) -> None:
        self._importer.finish()
        if self._samples is None:
            self._push.wait(self._copier, self._compare_replicas)
        assert self._samples is not None
        self._spots.compare(self._samples, self.transports)
        self._finish_external()
        self._end_external(has_failed=False)
        self._copier.finish()

    def bytes_moved(self) -> int:
        return super().bytes_moved() + self._importer.bytes_moved

    def transports(self) -> dict[str, str]:
        importer = self._importer
        uses_memory = self._core.bytes_moved() > 0 and not importer.whole_sources >= self._peers.near
        used = reasons.by_transport(
            self._peers,
            uses_ipc=importer.bytes_moved > 0,
            uses_memory=uses_memory,
            has_staged=self._has_staged,
            why_no_ipc=self._why_staged() if self._has_staged else importer.why_not,
        )
        if self._peers.has_upstream and not self._copier.hears_upstream():
            used["tcp"] += f"; {reasons.NOT_FORWARDED}"
        return used

    def give_up(self, reason: str) -> None:
        self._importer.close()
        super().give_up(reason)

    @contextmanager
    def _staged(self, tensor: int, shards: list[Any], places: list[Any]) -> Iterator[None]:
        """Boxes that come another way are left alone on the device."""

        def comes_here(source: int) -> bool:
            return not (self._peers.chosen[source].is_external or self._importer.brings(tensor, source))

        if self._may_get_deltas:
            self._staging.copy(tensor, places, shards, comes_here)
        yield
        self._staging.copy(tensor, shards, places, comes_here)

    def _why_staged(self) -> str:
        return reasons.why_staged(self._peers, reasons.why_not_imported(self._importer.why_not, self._peers))

    def _compare_replicas(self, seconds: float) -> bool:
        self._samples = self._copier.wait_for_samples(seconds)
        if self._samples is not None:
            refuse_unequal(self._part, [some[self._spots.bytes_of_a_source :] for some in self._samples])
        return self._samples is not None
