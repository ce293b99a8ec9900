"""The lives of a run's meshes, in the driver: starting, restarting and stopping their workers."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from . import _calls, _core
from ._actor_class import ActorClass
from ._engines.agent import OwnAgent
from ._engines.engine import Engine
from ._engines.seating import Seating
from ._errors import Error
from ._future import Future
from ._lives import Life, Tenancy
from ._mesh import Mesh
from ._roles.blueprint import Blueprint, RunSettings
from ._roles.placement import Ledger
from ._roles.role import Role, refuse_masks
from ._run_folder import RunFolder
from ._runtime import Runtime
from ._worker import state

if TYPE_CHECKING:
    from .weights import Channel


class Keeper:
    def __init__(self, folder: RunFolder, agent: OwnAgent, engine: Engine) -> None:
        self._folder = folder
        self._agent = agent
        self._driver = agent.driver
        self.engine = engine
        self._settings = RunSettings(folder.run, agent.settings["memory_limit"])
        self.runtime = Runtime(folder.run, folder.path, self._driver, self)
        self._owner = os.getpid()
        self._lock = threading.RLock()
        self._lives: dict[int, Life] = {}  # by each rank's origin
        self._named: dict[str, tuple[Life, Tenancy]] = {}
        self._ledger = Ledger()
        self._guests = itertools.count(1)
        self.closed = False
        self.followers: dict[str, Channel] = {}  # the open channels that were connected here

    def spawn(
        self, actor: ActorClass, role: Role, arguments: tuple[tuple[Any, ...], dict[str, Any]]
    ) -> Mesh[Any]:
        with self._changing():
            name = role.name or self._free_name(actor.name.lower())
            guest = next(self._guests) if role.inside is not None else 0
            # Packed first, so that a bad argument starts no process.
            unborn = Mesh[Any](self.runtime, name, role.shape, [0] * role.size, actor, role.size, None, guest)
            args, kwargs = arguments
            about = state.Arrival(actor.source, name, role.shape)
            tenancy = Tenancy(
                unborn, _calls.Sender(unborn, "__init__").pack(args, {**kwargs, state.ARRIVAL: about})
            )
            self._vacate(name)
            life = self._start(role, tenancy) if role.inside is None else self._move_in(role.inside, tenancy)
            self._named[name] = life, tenancy
            self._folder.add_mesh(name, role.shape, guest, life.blueprint.mesh if guest else None)
            return tenancy.mesh

    def restart(self, mesh: Mesh[Any], only_dead: bool) -> None:
        with self._changing():
            life = self._life_of(mesh, "be restarted; spawn it again")
            if self._named.get(life.blueprint.mesh, (None,))[0] is not life:
                raise Error(f"mesh '{mesh.name}' cannot be restarted, since a later mesh has taken its name")
            present = set(self._driver.workers())
            ranks = [
                rank for rank in life.ranks_of(mesh) if not (only_dead and life.workers[rank] in present)
            ]
            if not ranks:
                return
            life.seating.leave_lost_hosts(ranks)
            life.seating.check_reach()
            life.blueprint.seat(life.seating.seats)
            old = [life.workers[rank] for rank in ranks]
            holders, reason = self._ledger.wait_for(life.blueprint.seats, life.holder)
            life.processes[:] = [worker for worker in life.processes if worker in present]
            # Every old one first, or a new rank could meet the old rank 0's store.
            gone = {*old, *holders} | (set(life.processes) - set(life.workers))
            extras = {rank: self._left_to_come(life, rank) for rank in ranks}
            new = self._driver.respawn(
                old,
                life.blueprint.launches(ranks, extras),
                sorted(gone),
                reason or "for the workers it replaces to end",
            )
            try:
                life.construct(ranks, new)
            except BaseException:
                self._driver.stop(new)
                raise
            self._ledger.record(life.blueprint.seats, life.holder)
            origins = [life.origins[rank] for rank in ranks]
            channels = [channel for channel in list(self.followers.values()) if channel._feeds(origins)]
            for channel in channels:
                channel._note_restart(origins)
            for channel in channels:
                channel._catch_up(origins)

    def stop(self, mesh: Mesh[Any]) -> None:
        if (life := self._lives.get(mesh._workers[0])) is None:
            return
        if not mesh._guest:
            self._end(life)
            return
        with self._changing():
            leavings = self._move_out(life, mesh._guest)
        for leaving in leavings:
            leaving.wait(None)

    def constructions_of(self, mesh: Mesh[Any]) -> list[Future[Any]]:
        life = self._lives.get(mesh._workers[0])
        if life is None or (tenancy := life.tenancies.get(mesh._guest)) is None:
            return []
        made = [tenancy.constructions.get(rank) for rank in life.ranks_of(mesh)]
        return [future for future in dict.fromkeys(made) if future]

    def variables_of(self, mesh: Mesh[Any]) -> list[Mapping[str, str]]:
        life = self._life_of(mesh, "list its variables")
        return [life.blueprint.variables(rank) for rank in life.ranks_of(mesh)]

    def close(self, then: Callable[[], None]) -> None:
        """Only the first call does anything, and ends with `then` even if it is interrupted."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
            try:
                self._driver.stop(self._driver.workers(), self.engine.fleet.patience_at_end)
            finally:
                with contextlib.ExitStack() as ending:
                    ending.callback(then)
                    ending.callback(self.engine.close)
                    for life in set(self._lives.values()):
                        ending.callback(self._forget, life)
                    ending.callback(self.engine.fleet.close)
                    ending.callback(self.runtime.leave)
                    self._agent.close()

    def _changing(self) -> threading.RLock:
        if os.getpid() != self._owner:  # before the lock, which a fork may have copied while held
            raise Error("this process is a fork, and only its parent can spawn on the parent's cluster")
        if self.closed:
            raise Error("the cluster was stopped")
        return self._lock

    def _life_of(self, mesh: Mesh[Any], purpose: str) -> Life:
        if mesh._runtime is not self.runtime:
            raise ValueError(f"mesh '{mesh.name}' belongs to another cluster, so it cannot {purpose}")
        life = self._lives.get(mesh._workers[0])
        if life is None or mesh._guest not in life.tenancies:
            raise Error(f"mesh '{mesh.name}' was stopped, so it cannot {purpose}")
        return life

    def _start(self, role: Role, tenancy: Tenancy) -> Life:
        name, beside = tenancy.mesh.name, None
        if role.beside is not None:
            neighbour = self._life_of(role.beside, "have another beside it")
            beside = neighbour.seating, neighbour.ranks_of(role.beside)
        if (
            (namesake := self._named.get(name))
            and namesake[0].is_over()
            and namesake[0].seating.company.releases
        ):
            self._end(namesake[0])  # the engine cannot grant what it still holds
        seating = Seating(self.engine, self._ledger, name, role, beside)
        seats = seating.seats
        try:
            if any(seat.gpus for seat in seats):
                refuse_masks(role)
            seating.check_reach()
            life = Life(Blueprint(self._settings, name, role, seats), seating, tenancy)
        except BaseException:
            seating.release()
            raise
        try:
            launches = life.blueprint.launches(range(role.size), {})
            life.begin(self._driver.spawn(name, launches, *self._ledger.wait_for(seats, life.holder)))
            self._ledger.record(seats, life.holder)
            self._driver.publish(name, life.origins, self.runtime.dump(tenancy.mesh))
        except BaseException:
            self._end(life)  # nobody would have a handle on its workers
            raise
        if (namesake := self._named.get(name)) and namesake[0].is_over():
            self._forget(namesake[0])
        self._lives.update(dict.fromkeys(life.origins, life))
        return life

    def _move_in(self, host: Mesh[Any], tenancy: Tenancy) -> Life:
        life, name = self._life_of(host, "have another inside it"), tenancy.mesh.name
        if list(host._workers) != life.origins:
            raise ValueError(f"inside= takes mesh '{host.name}' with its ranks in their own order")
        if self._driver.is_taken(name):
            raise ValueError(f"a mesh named '{name}' is already running")
        life.take_in(tenancy)
        self._driver.publish(name, life.origins, self.runtime.dump(tenancy.mesh))
        return life

    def _move_out(self, life: Life, guest: int) -> list[_core.Call]:
        if (tenancy := life.tenancies.pop(guest, None)) is None:
            return []
        mesh = tenancy.mesh
        if self._named.get(mesh.name) == (life, tenancy):
            del self._named[mesh.name]
            self._driver.withdraw(mesh.name)
        self._drop_followers(lambda channel: channel._touches(guest))
        # One by one, since some may be dead.
        return [_calls.Sender(mesh[rank], state.DISMISSAL).send((), {}) for rank in range(len(mesh))]

    def _vacate(self, name: str) -> None:
        """A guest whose constructor failed gives up its name, as a mesh does."""
        life, tenancy = self._named.get(name, (None, None))
        if life and tenancy and tenancy.mesh._guest and tenancy.has_failed(any):
            self._move_out(life, tenancy.mesh._guest)

    def _left_to_come(self, life: Life, rank: int) -> dict[str, Any]:
        """A restarted worker's guests, and the channels that must push to it before it serves."""
        feeding = [
            (key, channel._target._guest)
            for key, channel in list(self.followers.items())
            if channel._feeds([life.origins[rank]])
        ]
        return {"channels": feeding, "guests": list(life.tenancies)}

    def _end(self, life: Life) -> None:
        self._driver.workers()  # refuses in a fork, before anything has changed
        with self._lock:
            life.tenancies.clear()
        self._driver.stop([*life.processes, *life.workers])
        with self._lock:
            self._forget(life)

    def _forget(self, life: Life) -> None:
        life.tenancies.clear()
        life.blueprint.release()
        life.seating.release()
        self._drop_followers(lambda channel: channel._leads_to(life.origins))
        for key, channel in list(self.followers.items()):
            # It stays a follower, so that a restarted target still knows that it lacks weights.
            if not self.closed and channel._leads_from(life.origins):
                channel._free_ends(key)
        for origin in life.origins:
            self._lives.pop(origin, None)
        self._named = {name: named for name, named in self._named.items() if named[0] is not life}

    def _drop_followers(self, is_over: Callable[[Channel], bool]) -> None:
        for key in [key for key, channel in self.followers.items() if is_over(channel)]:
            channel = self.followers.pop(key)
            if not self.closed:
                channel._free_ends(key)  # or the other side would hold its rings for good

    def _free_name(self, stem: str) -> str:
        """A mesh that has lost a rank keeps its name here, since it may yet be restarted."""
        self._vacate(stem)
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in self._named or self._is_vacant(name))

    def _is_vacant(self, name: str) -> bool:
        return self._named[name][0].is_over() and not self._driver.is_taken(name)
