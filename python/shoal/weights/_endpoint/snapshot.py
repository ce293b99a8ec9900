"""A copy of a source's shards, from which a thread pushes while the source goes on."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shoal._serde import arrays

from .._plan.shards import Shard, Weights, as_planned, local_tensor
from .._transport.round import Round
from .sender import Sender

if TYPE_CHECKING:
    from shoal._core import Kind


class Snapshot:
    """Its memory is kept from push to push, and lies on the same devices as the shards."""

    def __init__(self, sender: Sender) -> None:
        self.weights: Weights = {}
        self._sender = sender
        self._thread: threading.Thread | None = None
        self._is_abandoned = False
        self._lock = threading.Lock()
        self._when_sent: Callable[[], object] | None = None  # while a push is on its way

    def take(self, given: Weights | Iterator[tuple[str, Any]]) -> Weights:
        earlier, self.weights = dict(self.weights), {}
        self.weights = copy_of_shards(given, self._sender, earlier)
        return self.weights

    def send(self, push: Round) -> None:
        """Returns at once. The targets' call reports how it went."""
        self._is_abandoned, self._when_sent = False, bool
        has_failed = push.is_given_up
        push = dataclasses.replace(push, is_given_up=lambda: self._is_abandoned or has_failed())
        self._thread = threading.Thread(
            target=self._run, args=(push, self.weights), name="shoal-snapshot", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def abandon(self) -> None:
        """The last push then fails, unless all its ends have joined it."""
        self._is_abandoned = True
        self.wait()

    def once_sent(self, then: Callable[[], object]) -> None:
        with self._lock:
            if self._when_sent:
                self._when_sent = then
                return
        then()

    def _run(self, push: Round, weights: Weights) -> None:
        with contextlib.suppress(Exception):
            self._sender._push(push, weights)
        with self._lock:
            then, self._when_sent = self._when_sent, None
        if then:
            then()


def copy_of_shards(
    given: Weights | Iterator[tuple[str, Any]],
    sender: Sender,
    earlier: dict[str, Any],
    *,
    in_host_memory: bool = False,
) -> Weights:
    """Those that the sender's plan wants. It takes the memory of an earlier copy, where that fits."""
    part = sender._part
    assert part
    wanted = dict(part.own.values()) | {name: kind for name, (kind, _) in part.replicas.items()}
    is_mapping = isinstance(given, Mapping)
    tied = {name for pair in part.ties for name in pair} if is_mapping else set()
    copies: dict[str, list[Shard]] = {}
    by_place: dict[object, list[Shard]] = {}
    for name, value in given.items() if isinstance(given, Mapping) else given:
        if name in wanted or name in tied:
            held = local_tensor(name, value)
            as_planned(name, held, wanted.get(name, held.kind))
            place = (name in tied and held.place()) or name
            if place not in by_place:
                reused = [shard.tensor for shard in earlier.pop(name, ())] if name in wanted else []
                by_place[place] = _copied(held.arrays, held.kind, reused, in_host_memory)
            copies[name] = by_place[place] or value
    arrays.synchronize(shard.tensor for shards in by_place.values() for shard in shards)
    return copies


def _copied(shards: list[Any], kind: Kind, reused: list[Any], in_host_memory: bool) -> list[Shard]:
    arrays.synchronize(shards)
    copies = []
    for index, (shard, (offset, _)) in enumerate(zip(shards, kind[3], strict=True)):
        old = reused[index] if index < len(reused) else None
        device = "cpu" if in_host_memory else getattr(shard, "device", "cpu")
        if type(old) is not type(shard) or str(getattr(old, "device", "cpu")) != str(device):
            old = None
        copies.append(Shard(_copy_into(old, shard, device), kind[2], offset))
    return copies


def _copy_into(old: Any, shard: Any, device: Any) -> Any:
    if arrays.is_ndarray(shard):
        if old is None:
            return shard.copy()
        old[...] = shard
        return old
    torch = sys.modules["torch"]
    with torch.inference_mode():
        if old is None:
            old = torch.empty_like(shard, device=device, memory_format=torch.contiguous_format)
        return old.copy_(shard)
