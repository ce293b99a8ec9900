"""A push between GPUs of one host: receivers copy straight out of the senders' tensors.

Exporting and opening handles is slow, and so is any Python for each tensor. So both sides keep what they
have worked out for as long as the tensors stay where they are, in the same allocations.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from shoal import _core
from shoal._serde import allocations, arrays, cuda

from .._plan.description import Part
from .interface import Tensors, box_of
from .lease import Lease, LeaseAddress, call_at_end
from .staging import WHOLE_BOXES

Aliases = dict[int, list[Any]]
"""By tensor, shards on GPUs that keep no memory alive. It is the same object until the outline changes."""

_being_sent: weakref.WeakValueDictionary[bytes, Tensors] = weakref.WeakValueDictionary()  # by offer
_closing = threading.Lock()  # torch would take a new handle for an equal one that is still being closed


def aliases_of(tensors: Tensors, numbers: Iterable[int]) -> Aliases:
    found = {} if tensors.is_lazy else {number: tensors.shards_of(number) for number in numbers}
    return {
        number: [*map(cuda.alias_of, some)]
        for number, some in found.items()
        if all(map(cuda.can_be_aliased, some))
    }


class _Offer(NamedTuple):
    pid: int
    key: bytes  # new whenever the tensors have moved
    tensors: frozenset[int]
    views: dict[int, list[cuda.View]]  # for other processes
    why_no_views: str
    lease: LeaseAddress | None
    leased: frozenset[cuda.IpcHandle]


class IpcExporter:
    """Leases only allocations that have lasted from one push to the next.

    A trainer that offloads after each push needs its memory back at once, not when a lease has ended.
    """

    def __init__(self) -> None:
        self.why_not = ""
        self._aliases: Aliases = {}
        self._one_on_each_gpu: list[Any] = []
        self._key = self._note = b""
        self._handles: dict[tuple[int, int], cuda.IpcHandle] = {}  # by their storages' addresses and sizes
        self._lease: Lease | None = None
        self._leased_ids: set[tuple[int, int]] = set()
        self._settled_for: tuple[bool, str] | None = None

    def offer(self, tensors: Tensors, aliases: Aliases, has_other_readers: bool) -> tuple[list[int], bytes]:
        """Which tensors it exports, and what an IpcImporter needs."""
        if aliases is not self._aliases:
            self._aliases, self._key, self._settled_for = aliases, os.urandom(12), None
            self._one_on_each_gpu = _one_on_each_gpu(shard for some in aliases.values() for shard in some)
        if not aliases:
            self.why_not, self._handles, self._lease = "", {}, None
            return [], b""
        conditions = has_other_readers, cuda.why_no_ipc()
        if conditions != self._settled_for or (self._lease and not self._lease.holds()):
            self._renew(tensors, *conditions)
        _being_sent[self._key] = tensors
        arrays.synchronize(self._one_on_each_gpu)
        return list(aliases), self._note

    def _renew(self, tensors: Tensors, has_other_readers: bool, why_no_ipc: str) -> None:
        lasted = {
            place: handle
            for place, handle in self._handles.items()
            if handle.allocations and allocations.are_alive(handle.allocations)
        }
        self._handles, self._settled_for, self.why_not, views = {}, None, why_no_ipc, {}
        try:
            if has_other_readers and not why_no_ipc:
                views = {
                    number: [self._view_of(shard, lasted) for shard in tensors.shards_of(number)]
                    for number in self._aliases
                }
        except RuntimeError as error:
            self._handles, self.why_not = {}, cuda.cause_of(error)
        leased = frozenset(lasted[place] for place in lasted.keys() & self._handles.keys())
        lease = self._lease_for(leased)
        offer = _Offer(os.getpid(), self._key, frozenset(self._aliases), views, self.why_not, lease, leased)
        self._note = pickle.dumps(offer)
        if len(leased) == len(self._handles) and self.why_not == why_no_ipc:
            self._settled_for = has_other_readers, why_no_ipc

    def _view_of(self, shard: Any, lasted: dict[tuple[int, int], cuda.IpcHandle]) -> cuda.View:
        storage = shard.untyped_storage()
        place = storage.data_ptr(), storage.nbytes()
        if place not in self._handles:
            self._handles[place] = lasted.get(place) or cuda.export(shard)
        return cuda.View.of(shard, self._handles[place])

    def _lease_for(self, handles: Iterable[cuda.IpcHandle]) -> LeaseAddress | None:
        covered = {one.ids: one for handle in handles for one in handle.allocations}
        if not (self._lease and self._leased_ids == covered.keys()):
            self._lease, self._leased_ids = Lease([*covered.values()]) if covered else None, set(covered)
        return self._lease.address if self._lease else None


class _Copies:
    """CUDA's batched copy is given only pairs that are alike.

    Older torch writes every target as the first one's dtype, and newer torch copies the whole batch one by
    one if a pair differs. It also lacks some dtypes, such as uint16.
    """

    def __init__(self, pairs: list[tuple[Any, Any]]) -> None:
        torch = sys.modules["torch"]
        usual = torch.float32, torch.bfloat16, torch.float16
        self.bytes = sum(target.nbytes for target, _ in pairs)
        self._one_on_each_gpu = _one_on_each_gpu(tensor for pair in pairs for tensor in pair)
        self._batches: dict[tuple[Any, ...], tuple[list[Any], list[Any]]] = {}
        self._singles = []
        for target, source in pairs:
            if target.dtype in usual and target.is_contiguous() and target.stride() == source.stride():
                likeness = target.dtype, source.dtype, target.device, source.device
                targets, sources = self._batches.setdefault(likeness, ([], []))
                targets.append(target)
                sources.append(source)
            else:
                self._singles.append((target, source))

    def run(self) -> None:
        torch = sys.modules["torch"]
        arrays.synchronize(self._one_on_each_gpu)  # the user's streams may still be reading the old weights
        with torch.inference_mode():
            for batch in self._batches.values():
                torch._foreach_copy_(*batch)
            for target, source in self._singles:
                target.copy_(source)
        arrays.synchronize(self._one_on_each_gpu)


class _Source:
    """What this receiver reads of one sender."""

    def __init__(self, segments: list[_core.Segment], gpu: int | None) -> None:
        self._gpus = set() if gpu is None else {gpu}  # that targets are on, before they exist
        self.boxes: dict[int, list[tuple[Any, _core.Segment]]] = {}  # by tensor
        self.into_aliases: _Copies | None = None
        self.is_whole = False  # whether nothing of this sender's is left for the core
        self._segments = segments
        self._storages: dict[tuple[cuda.IpcHandle, int], Any] = {}  # by handle and GPU
        self._opened_for: tuple[_Offer, Aliases] | None = None
        self._unleased: list[tuple[cuda.IpcHandle, int]] = []

    def open(self, offer: _Offer, targets: Aliases, in_process: Tensors | None) -> None:
        """Raises RuntimeError."""
        if self._opened_for and self._opened_for[0] is offer and self._opened_for[1] is targets:
            return
        self._forget_boxes()
        segments = [segment for segment in self._segments if segment[0] in offer.tensors]
        if in_process:
            shards = [cuda.alias_of(in_process.shards_of(tensor)[shard]) for tensor, shard, *_ in segments]
        else:
            shards = self._import(offer, segments, targets)
        for shard, segment in zip(shards, segments, strict=True):
            self.boxes.setdefault(segment[0], []).append((box_of(shard, segment[2], segment[5]), segment))
        pairs = [
            pair for tensor in self.boxes.keys() & targets for pair in self.pairs(tensor, targets[tensor])
        ]
        self.into_aliases = _Copies(pairs) if pairs else None
        self._opened_for, self.is_whole = (offer, targets), len(segments) == len(self._segments)

    def pairs(self, tensor: int, shards: list[Any]) -> list[tuple[Any, Any]]:
        """Of a target and its source."""
        return [
            (box_of(shards[shard], offset, extent), box)
            for box, (_, _, _, shard, offset, extent, _, _) in self.boxes.get(tensor, ())
        ]

    def close_unleased(self) -> None:
        if self._unleased:
            self._forget_boxes()
        while self._unleased:
            del self._storages[self._unleased.pop()]

    def _forget_boxes(self) -> None:
        self.boxes, self.into_aliases, self._opened_for = {}, None, None

    def _import(self, offer: _Offer, segments: list[_core.Segment], targets: Aliases) -> list[Any]:
        if segments and not offer.views:
            raise RuntimeError(offer.why_no_views)
        gpus = self._gpus | {
            targets[tensor][shard].device.index for tensor, _, _, shard, *_ in segments if tensor in targets
        }
        # Torch maps an allocation once in a process, so all that comes from one GPU is opened on one.
        gpu_for = functools.cache(lambda uuid: cuda.gpu_among(sorted(gpus), uuid))
        views = [offer.views[tensor][shard] for tensor, shard, *_ in segments]
        keys = [(view.storage, gpu_for(view.storage.gpu)) for view in views]
        self._storages = {key: self._storages[key] for key in self._storages.keys() & keys}
        for key in keys:
            if key not in self._storages:
                self._storages[key] = cuda.open_storage(*key)
        self._unleased = [key for key in self._storages if key[0] not in offer.leased]
        return [view.onto(self._storages[key]) for view, key in zip(views, keys, strict=True)]


class IpcImporter:
    def __init__(self, part: Part) -> None:
        self.why_not = ""
        self.bytes_moved = 0
        self.whole_sources: set[int] = set()  # those that this push reads by IPC alone
        self._part = part
        self._segments: dict[int, list[_core.Segment]] = {}  # by source
        self._offers: dict[bytes, _Offer] = {}  # by note
        self._kept: dict[tuple[int, LeaseAddress | None], _Source] = {}  # each until its lease ends
        self._sources: dict[int, _Source] = {}  # of this push
        self._in_use: list[Tensors] = []  # of senders in this process, which may give up and free them

    def open(self, notes: list[bytes], is_on_gpu: bool, targets: Aliases, gpu: int | None) -> list[int]:
        """Returns the senders whose offers it cannot read."""
        self.why_not, self.bytes_moved, self.whole_sources = "", 0, set()
        self._offers = {note: self._offers.get(note) or pickle.loads(note) for note in notes if note}
        offers = {source: self._offers[note] for source, note in enumerate(notes) if note}
        with _closing:
            for key in self._kept.keys() - {(source, offer.lease) for source, offer in offers.items()}:
                del self._kept[key]
            if offers and not is_on_gpu:
                self._kept.clear()
                self.why_not = "a target is on no GPU"
                return list(offers)
            return [source for source, offer in offers.items() if not self._open(source, offer, targets, gpu)]

    def brings(self, tensor: int, source: int) -> bool:
        return source in self._sources and tensor in self._sources[source].boxes

    def copy(self, tensor: int, shards: list[Any]) -> None:
        if pairs := [pair for source in self._sources.values() for pair in source.pairs(tensor, shards)]:
            self._run(_Copies(pairs))

    def copy_all(self, tensors: Tensors, targets: Aliases) -> None:
        for source in self._sources.values():
            if source.into_aliases:
                self._run(source.into_aliases)
        for tensor in {tensor for one in self._sources.values() for tensor in one.boxes.keys() - targets}:
            self.copy(tensor, tensors.shards_of(tensor))

    def finish(self) -> None:
        with _closing:
            while self._sources:
                self._sources.popitem()[1].close_unleased()
        self._in_use = []

    def close(self) -> None:
        with _closing:
            self._kept.clear()
            self._sources, self._in_use = {}, []

    def _run(self, copies: _Copies) -> None:
        copies.run()
        self.bytes_moved += copies.bytes

    def _open(self, source: int, offer: _Offer, targets: Aliases, gpu: int | None) -> bool:
        key, part = (source, offer.lease), self._part
        if source not in self._segments:
            self._segments[source] = part.plan.segments(source, part.targets[part.index], WHOLE_BOXES)
        # A process cannot open its own handle.
        in_process = _being_sent.get(offer.key) if offer.pid == os.getpid() else None
        try:
            if offer.pid == os.getpid() and not in_process:
                raise RuntimeError("the sender has left the push")
            if key not in self._kept:
                self._kept[key] = _Source(self._segments[source], gpu)
                if offer.lease:
                    release = functools.partial(_release, weakref.ref(self), key)
                    call_at_end(offer.lease, self._kept[key], release)
            self._kept[key].open(offer, targets, in_process)
        except (RuntimeError, OSError) as error:
            self._kept.pop(key, None)
            self.why_not = cuda.cause_of(error)
            return False
        self._sources[source] = self._kept[key]
        self._in_use += [in_process] if in_process else []
        if self._kept[key].is_whole:
            self.whole_sources.add(source)
        return True


def _release(importer: weakref.ref[IpcImporter], key: tuple[int, LeaseAddress | None]) -> None:
    with _closing:
        if alive := importer():
            alive._kept.pop(key, None)


def _one_on_each_gpu(tensors: Iterable[Any]) -> list[Any]:
    return list({tensor.device: tensor for tensor in tensors}.values())
