"""A run's meshes, in the driver: starting, restarting and stopping their workers."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from shoal import _core
from shoal._client import calls
from shoal._client.actor_class import ActorClass
from shoal._client.driver_runtime import DriverRuntime
from shoal._client.future import Future
from shoal._client.layout import Layout
from shoal._client.mesh import Mesh
from shoal._client.mesh_ref import MeshRef
from shoal._engines.engine import Engine
from shoal._engines.hosts.agent import OwnAgent
from shoal._engines.placement.role import Role, refuse_masks
from shoal._engines.placement.slots import GpuAllocator
from shoal._errors import Error
from shoal._observe.records.run_folder import RunFolder
from shoal._serde.pickling import Pickler
from shoal._util import signals
from shoal._worker import state

from .allocation import Allocation
from .ending import is_failure, wait_for_calls
from .launcher import Position, RunSettings, WorkerLauncher
from .open_channels import OpenChannel, OpenChannels, fed_by
from .worker_group import ActorGroup, WorkerGroup

if TYPE_CHECKING:
    from .pools.supervisor import PoolSupervisor


class MeshController:
    """Each change happens wholly or not at all, whenever Ctrl-C comes."""

    def __init__(self, folder: RunFolder, agent: OwnAgent, engine: Engine, stall_after: float | None) -> None:
        self._stall_after = stall_after
        self._earlier_exception = sys.exception()
        self._folder = folder
        self._agent = agent
        self._driver = agent.driver
        self.engine = engine
        self._settings = RunSettings(folder.run, agent.settings["memory_limit"])
        self.runtime = DriverRuntime(folder.run, folder.path, self._driver, self)
        self.runtime.cause_of_loss = engine.cause_of_loss
        self._owner = os.getpid()
        self._lock = threading.RLock()
        self._groups: dict[int, WorkerGroup] = {}  # by each rank's origin
        self._named: dict[str, tuple[WorkerGroup, ActorGroup]] = {}
        self._allocator = GpuAllocator()
        self._guests = itertools.count(1)
        self._channels = OpenChannels(self._driver)
        self.pools: PoolSupervisor | None = None  # from the first of them on
        self.closed = False

    def spawn(
        self, actor: ActorClass, role: Role, arguments: tuple[tuple[Any, ...], dict[str, Any]]
    ) -> Mesh[Any]:
        with self.changing():
            name = role.name or self._free_name(actor.name.lower())
            guest = next(self._guests) if role.inside is not None else 0
            # Packed first, so that a bad argument starts no process.
            placeholder = Mesh[Any](
                self.runtime, name, role.shape, [0] * role.size, actor, role.size, None, guest
            )
            args, kwargs = arguments
            spec = state.ActorSpec(actor.source, name, role.shape)
            actors = ActorGroup(
                placeholder,
                calls.RemoteMethod(placeholder, "__init__").pack(args, {**kwargs, state.ACTOR_SPEC: spec}),
            )
            with signals.held():
                self._remove_if_failed(name)
                group = (
                    self._start(role, actors) if role.inside is None else self._add_guest(role.inside, actors)
                )
                self._named[name] = group, actors
                self._folder.add_mesh(name, role.shape, guest, group.launcher.mesh if guest else None)
            return actors.mesh

    def restart(self, mesh: MeshRef, only_dead: bool) -> None:
        with self.changing():
            group = self._group_of(mesh, "be restarted; spawn it again")
            if self._named.get(group.launcher.mesh, (None,))[0] is not group:
                raise Error(f"mesh '{mesh.name}' cannot be restarted, since a later mesh has taken its name")
            present = set(self._driver.workers())
            ranks = [
                rank
                for rank in group.ranks_of(mesh)
                if rank not in group.vacant and not (only_dead and group.workers[rank] in present)
            ]
            if ranks:
                self.restart_ranks(group, ranks)

    def restart_ranks(self, group: WorkerGroup, ranks: list[int]) -> None:
        group.allocation.leave_lost_hosts(ranks)
        group.allocation.check_reach()
        with signals.held():
            restarted = {group.origins[rank] for rank in ranks}
            channels = self._channels.feeding(restarted)
            self._replace(group, ranks, set(self._driver.workers()), channels)
            # Another thread or process may have closed one meanwhile, or pushed one for the first time.
            self._catch_up(restarted, (channels | self._channels.feeding(restarted)).values())

    def pooled_mesh(self, name: str) -> Mesh[Any] | None:
        """A pool runs on while none of its mesh's own workers does."""
        with self._lock:
            group, actors = self._named.get(name, (None, None))
            return actors.mesh if group and actors and self.pools and self.pools.serves(group) else None

    def pool_of(self, mesh: MeshRef) -> int | None:
        with self.changing():
            return self.pools.number_of(mesh, self._group_of(mesh, "become a pool")) if self.pools else None

    def open_pool(self, mesh: MeshRef, layout: Layout, along: object, limit: int) -> int:
        from .pools.supervisor import PoolSupervisor

        with self.changing(), signals.held():
            group = self._group_of(mesh, "become a pool")
            self.pools = self.pools or PoolSupervisor(self, self._driver, self.runtime)
            return self.pools.open(mesh, group, layout, along, limit)

    def open_queue(self, name: str, items: int, size: int) -> int:
        with self.changing():
            return self._driver.open_queue(name, items, size)

    def extend(
        self, first: WorkerGroup, role: Role, actors: ActorGroup, positions: list[Position]
    ) -> WorkerGroup:
        """Starts more workers of a mesh, which are placed, and later ended, on their own."""
        name = first.launcher.mesh
        allocation = Allocation(self.engine, self._allocator, name, role, None)
        try:
            allocation.check_reach()
            group = WorkerGroup(
                first.launcher.for_more(role, allocation.slots, positions), allocation, actors
            )
        except BaseException:
            allocation.release()
            raise
        try:
            if role.size > 1:
                group.launcher.set_apart(range(role.size))
            launches = group.launcher.launches(range(role.size), {})
            turn = self._allocator.wait_for(allocation.slots, group.lease)
            group.begin(
                self._driver.extend((name, [position.rank for position in positions]), launches, *turn)
            )
            self._allocator.record(allocation.slots, group.lease)
        except BaseException:
            self.end(group)
            raise
        self._groups.update(dict.fromkeys(group.origins, group))
        return group

    def vacate(self, group: WorkerGroup, ranks: Collection[int]) -> None:
        """They have left their pool, and are not to be replaced."""
        self._stop_workers([group.workers[rank] for rank in ranks])  # a restart may have come as they left
        group.vacant.update(ranks)
        left = [group.launcher.slots[rank] for rank in ranks]
        self._allocator.vacate(left, group.occupied_slots_on({slot.host for slot in left}), group.lease)

    def stop(self, mesh: MeshRef, wait: bool | None) -> None:
        if (group := self._groups.get(mesh._workers[0])) is None:
            return
        try:
            if self.should_wait(wait):
                workers, stopping = [*group.processes, *group.workers], f"mesh '{mesh.name}'"
                with self._channels.finishing_snapshots(group.origins, mesh._guest):
                    wait_for_calls(self._driver, workers, mesh._guest, stopping, self._stall_after)
        finally:
            if mesh._guest:
                self._stop_guest(group, mesh._guest)
            else:
                with self._lock:
                    added = self.pools.close_on(group) if self.pools else []
                self.end(group, *added)

    def present_failure(self) -> BaseException | None:
        """What is being raised or handled, unless the whole run lies inside its handler."""
        error = sys.exception()
        return error if error is not self._earlier_exception and is_failure(error) else None

    def should_wait(self, wait: bool | None) -> bool:
        return self.present_failure() is None if wait is None else wait

    def wait_for_calls(self) -> None:
        self._driver.close_queues()
        wait_for_calls(self._driver, self._driver.workers(), 0, "the run", self._stall_after)

    def unread_errors(self) -> list[tuple[str, _core.Failure | None]]:
        return self._driver.unread_errors()

    def constructions_of(self, mesh: MeshRef) -> list[Future[Any]]:
        group = self._groups.get(mesh._workers[0])
        if group is None or (actors := group.actor_groups.get(mesh._guest)) is None:
            return []
        made = [actors.constructions.get(rank) for rank in group.ranks_of(mesh)]
        return [future for future in dict.fromkeys(made) if future]

    def variables_of(self, mesh: MeshRef) -> list[Mapping[str, str]]:
        group = self._group_of(mesh, "list its variables")
        return [group.launcher.variables(rank) for rank in group.ranks_of(mesh)]

    def close(self, then: Callable[[], None]) -> None:
        """Only the first call does anything, and ends with `then` even if it is interrupted."""
        with self._lock, contextlib.ExitStack() as ending, signals.held():
            if self.closed:
                return
            self.closed = True
            ending.callback(then)
            ending.callback(self.engine.close)
            for group in set(self._groups.values()):
                ending.callback(self._forget, group)
            ending.callback(self.engine.registry.close)
            ending.callback(self.runtime.leave)
            if self.pools:
                ending.callback(self.pools.resizes.close)
            ending.callback(self._agent.close)
            self._driver.note_closing()
            with self._channels.finishing_snapshots(self._groups, 0):
                self._stop_workers(self._driver.workers(), self.engine.registry.exit_timeout)

    def changing(self) -> threading.RLock:
        if os.getpid() != self._owner:  # before the lock, which a fork may have copied while held
            raise Error("this process is a fork, and only its parent can spawn on the parent's cluster")
        if self.closed:
            raise Error("the cluster was stopped")
        return self._lock

    def _group_of(self, mesh: MeshRef, purpose: str) -> WorkerGroup:
        if mesh._runtime is not self.runtime:
            raise ValueError(f"mesh '{mesh.name}' belongs to another cluster, so it cannot {purpose}")
        group = self._groups.get(mesh._workers[0])
        if group is None or mesh._guest not in group.actor_groups:
            raise Error(f"mesh '{mesh.name}' was stopped, so it cannot {purpose}")
        return group

    def _start(self, role: Role, actors: ActorGroup) -> WorkerGroup:
        name, beside = actors.mesh.name, None
        if role.beside is not None:
            neighbour = self._group_of(role.beside, "have another beside it")
            beside = neighbour.allocation, neighbour.ranks_of(role.beside)
        if (
            (namesake := self._named.get(name))
            and namesake[0].is_over()
            and namesake[0].allocation.colocation.releases
        ):
            self.end(namesake[0])  # the engine cannot grant what it still holds
        allocation = None
        try:
            with signals.interruptible():  # the engine may queue
                allocation = Allocation(self.engine, self._allocator, name, role, beside)
                slots = allocation.slots
                if any(slot.gpus for slot in slots):
                    refuse_masks(role)
                allocation.check_reach()
            group = WorkerGroup(WorkerLauncher(self._settings, name, role, slots), allocation, actors)
        except BaseException:
            if allocation:
                allocation.release()
            raise
        try:
            launches = group.launcher.launches(range(role.size), {})
            group.begin(self._driver.spawn(name, launches, *self._allocator.wait_for(slots, group.lease)))
            self._allocator.record(slots, group.lease)
            self._driver.publish(name, group.origins, Pickler(self.runtime).pack(actors.mesh))
        except BaseException:
            self.end(group)  # nobody would have a handle on its workers
            raise
        if (namesake := self._named.get(name)) and namesake[0].is_over():
            self._forget(namesake[0])
        self._groups.update(dict.fromkeys(group.origins, group))
        return group

    def _replace(
        self, group: WorkerGroup, ranks: list[int], present: set[int], channels: dict[str, OpenChannel]
    ) -> None:
        group.launcher.place(group.allocation.slots)
        old = [group.workers[rank] for rank in ranks]
        slots = group.occupied_slots(also=ranks)
        previous, reason = self._allocator.wait_for(slots, group.lease)
        group.processes[:] = [worker for worker in group.processes if worker in present]
        # Every old one first, or a new rank could meet the old rank 0's store.
        gone = {*old, *previous} | (set(group.processes) - set(group.workers))
        launches = group.launcher.launches(ranks, _restart_setup(group, ranks, channels))
        new = self._driver.respawn(
            old, launches, sorted(gone), reason or "for the workers it replaces to end"
        )
        try:
            group.construct(ranks, new)
        except BaseException:
            self._stop_workers(new)
            raise
        group.vacant.difference_update(ranks)
        self._allocator.record(slots, group.lease)

    def _catch_up(self, restarted: set[int], channels: Collection[OpenChannel]) -> None:
        if not channels:
            return
        present = set(self._driver.workers())
        living = {
            (origin, guest)
            for group in set(self._groups.values())
            for origin, worker in zip(group.origins, group.workers, strict=True)
            for guest in group.actor_groups
            if worker in present and not group.is_over()
        }
        for channel in channels:
            channel._note_restart(restarted & fed_by(channel))
        for channel in channels:
            channel._catch_up(restarted & fed_by(channel), living)

    def _add_guest(self, host: Mesh[Any], actors: ActorGroup) -> WorkerGroup:
        group, name = self._group_of(host, "have another inside it"), actors.mesh.name
        if list(host._workers) != group.origins:
            raise ValueError(f"inside= takes mesh '{host.name}' with its ranks in their own order")
        if self._driver.is_taken(name):
            raise ValueError(f"a mesh named '{name}' is already running")
        group.add_actors(actors)
        self._driver.publish(name, group.origins, Pickler(self.runtime).pack(actors.mesh))
        return group

    def _stop_guest(self, group: WorkerGroup, guest: int) -> None:
        with self.changing(), signals.held():
            stops = self._remove_guest(group, guest)
        for stop in stops:
            stop.wait(None)

    def _remove_guest(self, group: WorkerGroup, guest: int) -> list[_core.Call]:
        if (actors := group.actor_groups.pop(guest, None)) is None:
            return []
        mesh = actors.mesh
        if self._named.get(mesh.name) == (group, actors):
            del self._named[mesh.name]
            self._driver.withdraw(mesh.name)
        self._channels.note_stop(group.origins, guest)
        # One by one, since some may be dead.
        return [
            calls.RemoteMethod(mesh[rank], state.STOP_GUEST).send_and_forget() for rank in range(len(mesh))
        ]

    def _remove_if_failed(self, name: str) -> None:
        """A guest whose constructor failed gives up its name, as a mesh does."""
        group, actors = self._named.get(name, (None, None))
        if group and actors and actors.mesh._guest and actors.has_failed(any):
            self._remove_guest(group, actors.mesh._guest)

    def end(self, *groups: WorkerGroup) -> None:
        self._driver.workers()  # refuses in a fork, before anything has changed
        with signals.held():
            with self._lock:
                for group in groups:
                    group.actor_groups.clear()
            try:
                with self._channels.finishing_snapshots(
                    [origin for group in groups for origin in group.origins], 0
                ):
                    self._stop_workers(
                        [worker for group in groups for worker in (*group.processes, *group.workers)]
                    )
            finally:
                with self._lock:
                    for group in groups:
                        self._forget(group)

    def _stop_workers(self, workers: list[int], timeout: float | None = None) -> None:
        self._driver.stop(workers)
        with signals.interruptible():
            self._driver.wait_until_gone(workers, timeout)

    def _forget(self, group: WorkerGroup) -> None:
        group.actor_groups.clear()
        group.launcher.release()
        group.allocation.release()
        if not self.closed:
            self._channels.note_stop(group.origins, 0)
        for origin in group.origins:
            self._groups.pop(origin, None)
        self._named = {name: named for name, named in self._named.items() if named[0] is not group}

    def _free_name(self, stem: str) -> str:
        """A mesh that has lost a rank keeps its name here, since it may yet be restarted."""
        self._remove_if_failed(stem)
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in self._named or self._is_name_free(name))

    def _is_name_free(self, name: str) -> bool:
        return self._named[name][0].is_over() and not self._driver.is_taken(name)


def _restart_setup(
    group: WorkerGroup, ranks: list[int], channels: dict[str, OpenChannel]
) -> dict[int, dict[str, Any]]:
    """Each restarted worker's guests, and the channels that must push to it before it serves."""
    feeding = [(name, channel._target._guest, fed_by(channel)) for name, channel in channels.items()]
    return {
        rank: {
            "channels": [(name, guest) for name, guest, fed in feeding if group.origins[rank] in fed],
            "guests": list(group.actor_groups),
        }
        for rank in ranks
    }
