"""A group as its ranks run it. Other than `get`, each public function is a call that the driver makes."""

from __future__ import annotations

import contextlib
import os
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from shoal._errors import Error, Unreachable
from shoal._net.addresses import in_words
from shoal._net.torch_groups import gloo_backend, group_around, nccl_backend, open_store, serve_store

if TYPE_CHECKING:
    from torch._C._distributed_c10d import ProcessGroup, Store

# Torch's P2POp needs a group's ranks to be in the default group. Past every real one, these make `src=` and
# `dist.get_rank(group)` raise where they would name the wrong process.
_NO_GLOBAL_RANK = 2**30

_stores: dict[str, Store] = {}  # in each group's rank 0
_groups: dict[str, ProcessGroup] = {}
_owner = 0  # a fork has them too, but not their threads


class TorchRank(NamedTuple):
    label: str
    host: str
    address: str

    def __str__(self) -> str:
        return f"{self.label} on {self.host} ({self.address})"


class Rendezvous(NamedTuple):
    key: str
    first: TorchRank  # which has the store
    size: int
    port: int
    backend: str
    join_timeout: float
    timeout: float


def get(key: str) -> ProcessGroup | None:
    if (group := _groups.get(key)) is None or _owner != os.getpid():
        return None
    # Each time, since destroying the default group empties this.
    if group not in (known := _global_ranks()):
        known[group] = {_NO_GLOBAL_RANK + rank: rank for rank in range(group.size())}
    return group


def answer() -> None:
    """Shows that this worker is free."""


def prepare(rendezvous: Rendezvous, rank: int, own: TorchRank) -> None:
    """Does what may be slow, and waits for no other rank."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_backend_available(rendezvous.backend)):
        raise Error(f"the torch of {own} was built without {rendezvous.backend}")
    if rank == 0:
        _stores[rendezvous.key] = serve_store(own.address, rendezvous.port, rendezvous.join_timeout)


def join(rendezvous: Rendezvous, place: tuple[int, TorchRank]) -> None:
    from shoal._net.handshake import connect

    global _owner
    (rank, own), first = place, rendezvous.first
    try:
        connect(first.address, rendezvous.port).close()  # torch would try again and again, and name nobody
    except Unreachable as error:
        raise Unreachable(
            f"{own} cannot reach the torch group's store, in {first.label}, at {error}. Look for a firewall."
        ) from None
    try:
        store = _stores.get(rendezvous.key) or open_store(
            first.address, rendezvous.port, rendezvous.join_timeout
        )
        _groups[rendezvous.key], _owner = _group_of(store, rendezvous, rank, own.address), os.getpid()
    except RuntimeError as error:
        where = in_words(first.address, rendezvous.port)
        raise Error(f"{own} was given {where}, and could not join the torch group: {error}") from error


def leave(key: str) -> None:
    """Never raises, since it follows errors that matter more."""
    if (group := _groups.pop(key, None)) is not None:
        _global_ranks().pop(group, None)
        with contextlib.suppress(RuntimeError):
            group.abort()  # shutdown() would wait for ranks that may be dead
    _stores.pop(key, None)


def _global_ranks() -> dict[ProcessGroup, dict[int, int]]:
    from torch.distributed.distributed_c10d import _world

    return _world.pg_group_ranks


def _group_of(store: Store, rendezvous: Rendezvous, rank: int, address: str) -> ProcessGroup:
    from torch._C._distributed_c10d import PrefixStore

    own_store, size = PrefixStore("backend", store), rendezvous.size
    if rendezvous.backend == "gloo":
        # Gloo keeps the time-out with which it connected for every send and recv. So a first backend shows,
        # within the shorter one, that all can connect. It lives until every rank is past that.
        place = rank, size, address
        _trial = gloo_backend(PrefixStore("trial", store), *place, rendezvous.join_timeout)
        backend, devices = gloo_backend(own_store, *place, rendezvous.timeout), ["cpu", "cuda"]
    else:
        backend, devices = nccl_backend(own_store, rank, size, rendezvous.key, rendezvous.timeout), ["cuda"]
    store.set_timeout(timedelta(seconds=rendezvous.timeout))  # NCCL meets there at its first collective
    group: ProcessGroup = group_around(backend, rendezvous.backend, store, devices)
    return group
