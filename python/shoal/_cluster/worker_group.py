"""All that it takes to make a mesh's workers and actors, for the first time or again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shoal import _core
from shoal._client import calls
from shoal._client.future import Future
from shoal._client.mesh import Mesh
from shoal._client.mesh_ref import MeshRef
from shoal._engines.hosts.host import Host
from shoal._engines.placement.slots import GpuLease, Slot

from .allocation import Allocation
from .launcher import WorkerLauncher


class ActorGroup:
    """One mesh's actors: the workers' own, or guests."""

    def __init__(self, mesh: Mesh[Any], arguments: calls.Packed) -> None:
        self.mesh = mesh
        self.constructions: dict[int, Future[Any]] = {}  # by rank
        self._distinct: set[Future[Any]] = set()  # of those
        self._arguments = arguments

    def copy_for(self, ranks: Sequence[int]) -> "ActorGroup":
        """For other workers, which get the arguments of these ranks."""
        arguments, pieces, inputs = self._arguments
        return ActorGroup(self.mesh, (arguments, [pieces[rank] for rank in ranks] if pieces else [], inputs))

    @property
    def differs_by_rank(self) -> bool:
        return bool(self._arguments[1])

    def has_failed(self, on: Callable[[Iterable[object]], bool]) -> bool:
        return on(made._call.failure() for made in self._distinct)

    def construct(self, ranks: Sequence[int], workers: Sequence[int]) -> None:
        arguments, pieces, inputs = self._arguments
        kind = _core.CallKind.guest_constructor if self.mesh._guest else _core.CallKind.constructor
        route = calls.RemoteMethod(self.mesh._like(self.mesh.shape, workers, None), "__init__", kind).route
        call = route.submit(arguments, [pieces[rank] for rank in ranks] if pieces else [], inputs, 0)
        if self.mesh._guest:
            call.abandon(forgive=True)  # each call to it raises that error anew
        self.constructions |= dict.fromkeys(ranks, Future(call, list))
        self._distinct = set(self.constructions.values())


class WorkerGroup:
    """A mesh's workers, through their restarts."""

    def __init__(self, launcher: WorkerLauncher, allocation: Allocation, own: ActorGroup) -> None:
        self.launcher, self.allocation = launcher, allocation
        self.actor_groups = {0: own}  # by guest, until each is stopped
        self.origins: list[int] = []  # by rank: the first workers, by which handles know their places
        self.workers: list[int] = []  # by rank: the latest
        self.processes: list[int] = []  # those too, and earlier ones that may still be exiting
        self.vacant: set[int] = set()  # ranks that have left their pool
        self.lease: GpuLease = GpuLease(launcher.mesh, self.processes, self.is_over, allocation.colocation)

    def is_over(self) -> bool:
        """Whether it was stopped, or every rank has ended with a failed constructor."""
        own = self.actor_groups.get(0)
        return own is None or own.has_failed(all)

    def occupied_slots(self, also: Sequence[int] = ()) -> list[Slot]:
        vacant = self.vacant.difference(also)
        return [slot for rank, slot in enumerate(self.launcher.slots) if rank not in vacant]

    def occupied_slots_on(self, hosts: Iterable[Host]) -> list[Slot]:
        ranks = (rank for host in hosts for rank in self.launcher.ranks_on[host])
        return [self.launcher.slots[rank] for rank in ranks if rank not in self.vacant]

    def ranks_of(self, mesh: MeshRef) -> list[int]:
        return [worker - self.origins[0] for worker in mesh._workers]

    def begin(self, origins: list[int]) -> None:
        self.origins, self.workers = origins, list(origins)
        self.processes += origins
        self.add_actors(self.actor_groups[0])

    def add_actors(self, actors: ActorGroup) -> None:
        actors.mesh = actors.mesh._like(actors.mesh.shape, self.origins, None)
        actors.construct(range(len(self.origins)), self.workers)
        self.actor_groups[actors.mesh._guest] = actors

    def construct(self, ranks: Sequence[int], workers: list[int]) -> None:
        """In workers that replace those of these ranks."""
        self.processes += workers
        for actors in self.actor_groups.values():
            actors.construct(ranks, workers)
        for rank, worker in zip(ranks, workers, strict=True):
            self.workers[rank] = worker
