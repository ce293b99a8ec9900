"""Forms a group, in the driver. No rank waits for another until all have shown that they can come."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shoal import _core
from shoal._client.calls import RemoteMethod
from shoal._client.future import Future, as_completed
from shoal._client.markers import each
from shoal._client.mesh import Mesh
from shoal._engines.hosts.host import Host, ThisHost
from shoal._errors import Error, WaitTimeout
from shoal._net.addresses import in_words
from shoal._util import timeouts
from shoal._util.checks import checked_seconds
from shoal._util.words import first_few

from ..controller import MeshController
from . import in_worker
from .in_worker import Rendezvous, TorchRank

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from shoal._observe.records.status import WorkerStatus

_BACKENDS = ("gloo", "nccl")
_BACKEND_WAITS = 2  # once the ranks have begun: for the store, and then for each other
_MOST_NAMED = 10
_LABEL = "torch_group"  # of its calls


class TorchGroup:
    """A torch.distributed group across meshes. Get it from `torch_group()`, and pass it to its members."""

    __module__ = "shoal"

    def __init__(self, key: str, everyone: Mesh[Any]) -> None:
        self._key, self._everyone = key, everyone

    def get(self) -> ProcessGroup:
        """For use inside a member. Name its ranks with `group_src=` and `group_dst=`."""
        if (group := in_worker.get(self._key)) is None:
            raise Error(
                "this process is not in the torch group: it was never a member, it was restarted, or the "
                "group was closed. Form a new one with shoal.torch_group()."
            )
        return group

    def close(self) -> None:
        """Frees it in the members, after this process's earlier calls to them. It returns at once."""
        for rank in range(len(self)):  # one by one, since some may be dead
            _send(self._everyone[rank], in_worker.leave, self._key)._call.abandon(forgive=True)

    def __len__(self) -> int:
        return len(self._everyone)

    def __repr__(self) -> str:
        return f"<shoal.TorchGroup of {len(self)} ranks>"


class _Members(NamedTuple):
    everyone: Mesh[Any]
    peers: Sequence[TorchRank]  # by rank. Each is told only of itself and the first.
    rendezvous: Rendezvous


def torch_group(
    meshes: Sequence[Mesh[Any]],
    backend: Literal["gloo", "nccl"] = "gloo",
    *,
    join_timeout: float = 10.0,
    timeout: float = 1800.0,
) -> TorchGroup:
    """Forms a group of these meshes' ranks, in this order, and leaves their default groups alone.

    It waits for their constructors, and then until the group is formed. Otherwise it raises `shoal.Error`,
    with who is missing and the address each was given.

    Args:
        meshes: Meshes or slices, such as `[trainer[0], sampler]`.
        join_timeout: Seconds that a member has to finish its earlier calls and join.
        timeout: Seconds that each of the group's collectives may take.
    """
    everyone = _as_one(meshes)
    if backend not in _BACKENDS:
        raise ValueError(f"backend is {' or '.join(map(repr, _BACKENDS))}, not {backend!r}")
    limits = checked_seconds("join_timeout", join_timeout), checked_seconds("timeout", timeout)
    peers, hosts = _locate(meshes)
    for mesh in meshes:
        mesh.ready()
    _check_reach(peers, hosts)

    port = hosts[0].run(ThisHost.reserve_port)
    try:
        rendezvous = Rendezvous(os.urandom(8).hex(), peers[0], len(peers), port, backend, *limits)
        return _form(_Members(everyone, peers, rendezvous))
    finally:
        hosts[0].tell(ThisHost.release_port, port)


def _as_one(meshes: Sequence[Mesh[Any]]) -> Mesh[Any]:
    if not isinstance(meshes, Sequence) or not all(isinstance(mesh, Mesh) for mesh in meshes):
        raise TypeError(
            f"torch_group() takes a list of meshes, such as [trainer[0], sampler], not {meshes!r}"
        )
    if not meshes:
        raise ValueError("torch_group() needs at least one mesh")
    first, workers = meshes[0], dict[int, str]()
    for mesh in meshes:
        if mesh._runtime is not first._runtime:
            raise ValueError("torch_group() joins meshes of one cluster")
        if shared := workers.keys() & mesh._workers:
            raise ValueError(
                f"a worker can be in a torch group only once, but '{workers[min(shared)]}' and '{mesh.name}' "
                f"share {len(shared)}"
            )
        workers |= dict.fromkeys(mesh._workers, mesh.name)
    return Mesh(first._runtime, first.name, {"rank": len(workers)}, list(workers), first._actor, 0)


def _locate(meshes: Sequence[Mesh[Any]]) -> tuple[list[TorchRank], list[Host]]:
    peers, hosts = [], []
    for mesh in meshes:
        controller = mesh._controller("form a torch group with")
        assert isinstance(controller, MeshController)
        workers = controller._group_of(mesh, "join a torch group")
        for rank in workers.ranks_of(mesh):
            hosts.append(host := workers.launcher.slots[rank].host)
            peers.append(TorchRank(f"{mesh.name}[{rank}]", host.name, host.listen_address[0]))
    return peers, hosts


def _check_reach(peers: Sequence[TorchRank], hosts: Sequence[Host]) -> None:
    """Anew, since the registry trusts a pair that has once connected. Calls say which ranks were lost."""
    living = [host for host in dict.fromkeys(hosts) if not host.loss]
    if len(living) < 2:
        return
    from shoal._engines.hosts.reach import pairs_to_try, refuse_unless_reached

    labels: dict[Host, list[str]] = {}
    for peer, host in zip(peers, hosts, strict=True):
        labels.setdefault(host, []).append(peer.label)
    places = [f"{_few(labels[host])} on {host.name}" for host in living]
    refuse_unless_reached(pairs_to_try(living), f"no torch group can be formed of {_few(places, '; ')}")


def _few(names: Sequence[str], between: str = ", ") -> str:
    return between.join(first_few(names, _MOST_NAMED))


def _form(members: _Members) -> TorchGroup:
    everyone, peers, rendezvous = members
    group, ranks = TorchGroup(rendezvous.key, everyone), range(len(everyone))
    # Nothing is owed to a rank that fails this, so no clean-up waits in its queue.
    answers = [_send(everyone[rank], in_worker.answer) for rank in ranks]
    _hear_from_each(members, answers, rendezvous.join_timeout)
    try:
        preparations = [
            _send(everyone[rank], in_worker.prepare, rendezvous, rank, peers[rank]) for rank in ranks
        ]
        _hear_from_each(members, preparations, max(rendezvous.join_timeout, timeouts.TORCH_IMPORT))
        _join(members)
    except BaseException:
        with contextlib.suppress(Error):
            group.close()
        raise
    return group


def _hear_from_each(members: _Members, calls: list[Future[Any]], seconds: float) -> None:
    with _cancelling(calls):
        if late := _late_among(calls, seconds):
            raise _did_not_join(members, _statuses(members.everyone, late), seconds)


def _join(members: _Members) -> None:
    """Like a push, this starts only when all are between calls, and another caller may have come first."""
    everyone, peers, rendezvous = members
    ranks, seconds = list(range(len(everyone))), rendezvous.join_timeout
    calls = [_send(everyone, in_worker.join, rendezvous, each(list(enumerate(peers))))]
    with _cancelling(calls):
        if not _late_among(calls, seconds):
            return
        statuses = _statuses(everyone, ranks)
        busy = {
            rank: one
            for rank, one in statuses.items()
            if one and one.phase != "idle" and not one.detail.startswith(f"{_LABEL}(")
        }
        if busy and not calls[0].done():
            raise _did_not_join(members, busy, seconds)
        if _late_among(calls, seconds * _BACKEND_WAITS):
            raise _did_not_join(members, _statuses(everyone, ranks), seconds * (1 + _BACKEND_WAITS))


def _late_among(calls: list[Future[Any]], seconds: float) -> list[int]:
    """Raises the first failure."""
    late = {call: index for index, call in enumerate(calls)}
    with contextlib.suppress(WaitTimeout):
        for call in as_completed(calls, seconds):
            call.result()
            del late[call]
    return list(late.values())


@contextlib.contextmanager
def _cancelling(calls: list[Future[Any]]) -> Iterator[None]:
    """After an error. A cancel waits for its worker to agree, and that one may be frozen."""

    def cancel() -> None:
        for call in calls:
            with contextlib.suppress(Error):
                call.cancel()

    try:
        yield
    except BaseException:
        thread = threading.Thread(target=cancel, name="shoal-cancel", daemon=True)
        thread.start()
        thread.join(timeouts.CANCEL)
        raise


def _statuses(everyone: Mesh[Any], ranks: list[int]) -> dict[int, WorkerStatus | None]:
    try:
        return dict(zip(ranks, everyone[ranks].status(), strict=True))
    except (Error, OSError):
        return dict.fromkeys(ranks)


def _did_not_join(members: _Members, missing: Mapping[int, WorkerStatus | None], seconds: float) -> Error:
    _, peers, rendezvous = members
    given = in_words(peers[0].address, rendezvous.port)
    lines = [
        f"{peers[rank]} was given {given}" + (f"; it is {one.phase} {one.detail}".rstrip() if one else "")
        for rank, one in missing.items()
    ]
    summary = f"{len(lines)} of {len(peers)} members did not join the torch group in {seconds:g} s:"
    hint = "A member joins between its calls. Wait for those first, or raise join_timeout."
    return Error("\n  ".join([summary, _few(lines, "\n  "), hint]))


def _send(mesh: Mesh[Any], step: Callable[..., None], *args: Any) -> Future[Any]:
    return Future(RemoteMethod(mesh, _LABEL, _core.CallKind.push).send((step, *args), {}), list)
