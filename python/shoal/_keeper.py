"""The lives of a run's meshes, in the driver: starting, restarting and stopping their workers."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from . import _calls, _core
from ._actor_class import ActorClass
from ._errors import Error
from ._future import Future
from ._gpus import GpuLedger, Holder
from ._local_engine import Blueprint, LocalEngine, reserve_port
from ._mesh import Mesh
from ._run_folder import RunFolder
from ._runtime import Runtime
from ._worker.state import CLASS_ARGUMENT

if TYPE_CHECKING:
    from .weights import Channel


class _Life:
    """All that it takes to start a mesh's workers, for the first time or again."""

    def __init__(self, blueprint: Blueprint, arguments: _calls.Packed) -> None:
        self.blueprint = blueprint
        self.arguments: _calls.Packed | None = arguments  # until it is stopped
        self.port = reserve_port()
        self.origins: list[int] = []  # by rank: the first workers, by which handles know their places
        self.workers: list[int] = []  # by rank: the latest
        self.processes: list[int] = []  # those too, and earlier ones that may still be exiting
        self.constructions: dict[int, Future[Any]] = {}  # by rank
        self.holder = Holder(blueprint.mesh, self.processes, self.is_over)

    def is_over(self) -> bool:
        """Whether it was stopped, or every rank has ended with a failed constructor."""
        return self.arguments is None or all(made._call.failure() for made in self.constructions.values())

    def ranks_of(self, mesh: Mesh[Any]) -> list[int]:
        return [worker - self.origins[0] for worker in mesh._workers]


class Keeper:
    def __init__(self, folder: RunFolder, engine: LocalEngine) -> None:
        self._folder = folder
        self._engine = engine
        self._driver = engine.driver
        self.runtime = Runtime(folder.run, folder.path, self._driver, self)
        self._owner = os.getpid()
        self._lock = threading.RLock()
        self._lives: dict[int, _Life] = {}  # by each rank's origin
        self._named: dict[str, _Life] = {}
        self._gpus = GpuLedger()
        self.closed = False
        self.followers: dict[str, Channel] = {}  # the open channels that were connected here

    def spawn(
        self,
        actor: ActorClass,
        name: str | None,
        shape: dict[str, int],
        gpus: int | None,
        variables: dict[str, str],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
    ) -> Mesh[Any]:
        with self._changing():
            name = name or self._free_name(actor.name.lower())
            size = math.prod(shape.values())
            # Packed first, so that a bad argument starts no process.
            unborn = Mesh[Any](self.runtime, name, shape, [0] * size, actor, size)
            args, kwargs = arguments
            packed = _calls.Sender(unborn, "__init__").pack(args, {**kwargs, CLASS_ARGUMENT: actor.source})
            chosen = None if gpus is None else self._gpus.choose(name, size, gpus)
            life = _Life(self._engine.blueprint(name, shape, chosen, variables), packed)
            try:
                commands = self._engine.commands(life.blueprint, range(size), life.port, {})
                life.origins = self._driver.spawn(
                    name, commands, *self._gpus.wait_for(life.blueprint.all_gpus)
                )
                life.workers = list(life.origins)
                mesh = Mesh[Any](self.runtime, name, shape, life.origins, actor, size)
                self._construct(life, mesh, range(size), life.origins)
                self._driver.publish(name, life.origins, self.runtime.dump(mesh))
            except BaseException:
                self._end(life)  # nobody would have a handle on its workers
                raise
            if (namesake := self._named.get(name)) and namesake.is_over():
                self._forget(namesake)
            self._named[name] = life
            self._lives.update(dict.fromkeys(life.origins, life))
            self._folder.add_mesh(name, shape)
            return mesh

    def restart(self, mesh: Mesh[Any], only_dead: bool) -> None:
        with self._changing():
            life = self._lives.get(mesh._workers[0])
            if life is None or life.arguments is None:
                raise Error(f"mesh '{mesh.name}' was stopped, so it cannot be restarted; spawn it again")
            if self._named.get(mesh.name) is not life:
                raise Error(f"mesh '{mesh.name}' cannot be restarted, since a later mesh has taken its name")
            present = set(self._driver.workers())
            if only_dead:
                dead = [
                    at for at, rank in enumerate(life.ranks_of(mesh)) if life.workers[rank] not in present
                ]
                if not dead:
                    return
                mesh = mesh[dead]
            ranks = life.ranks_of(mesh)
            old = [life.workers[rank] for rank in ranks]
            holders, reason = self._gpus.wait_for(life.blueprint.all_gpus, life.holder)
            life.processes[:] = [worker for worker in life.processes if worker in present]
            # Every old one first, or a new rank could meet the old rank 0's store.
            gone = {*old, *holders} | (set(life.processes) - set(life.workers))
            feeding = {
                rank: [
                    key
                    for key, channel in list(self.followers.items())
                    if channel._feeds([life.origins[rank]])
                ]
                for rank in ranks
            }
            commands = self._engine.commands(life.blueprint, ranks, life.port, feeding)
            new = self._driver.respawn(
                old, commands, sorted(gone), reason or "for the workers it replaces to end"
            )
            try:
                self._construct(life, mesh, ranks, new)
            except BaseException:
                self._driver.stop(new)
                raise
            channels = [channel for channel in list(self.followers.values()) if channel._feeds(mesh._workers)]
            for channel in channels:
                channel._note_restart(mesh._workers)
            for channel in channels:
                channel._catch_up(mesh._workers)

    def stop(self, mesh: Mesh[Any]) -> None:
        if life := self._lives.get(mesh._workers[0]):
            self._end(life)

    def constructions_of(self, mesh: Mesh[Any]) -> list[Future[Any]]:
        life = self._lives.get(mesh._workers[0])
        made = [life.constructions.get(rank) for rank in life.ranks_of(mesh)] if life else []
        return [future for future in dict.fromkeys(made) if future]

    def close(self, then: Callable[[], None]) -> None:
        """Only the first call does anything, and ends with `then` even if it is interrupted."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
            try:
                self._driver.stop(self._driver.workers())
            finally:
                self._engine.close()
                self.runtime.leave()
                for life in set(self._lives.values()):
                    self._forget(life)
                then()

    def _changing(self) -> threading.RLock:
        if os.getpid() != self._owner:  # before the lock, which a fork may have copied while held
            raise Error("this process is a fork, and only its parent can spawn on the parent's cluster")
        if self.closed:
            raise Error("the cluster was stopped")
        return self._lock

    def _construct(self, life: _Life, mesh: Mesh[Any], ranks: Sequence[int], workers: list[int]) -> None:
        assert life.arguments is not None
        life.processes += workers
        arguments, pieces, inputs = life.arguments
        newborn = Mesh[Any](self.runtime, mesh.name, mesh.shape, workers, mesh._actor, mesh._whole)
        route = _calls.Sender(newborn, "__init__", _core.CallKind.constructor).route
        made = Future(
            route.submit(arguments, [pieces[rank] for rank in ranks] if pieces else [], inputs), list
        )
        for rank, worker in zip(ranks, workers, strict=True):
            life.workers[rank] = worker
            life.constructions[rank] = made
        self._gpus.record(life.blueprint.all_gpus, life.holder)

    def _end(self, life: _Life) -> None:
        self._driver.workers()  # refuses in a fork, before anything has changed
        with self._lock:
            life.arguments = None
        self._driver.stop([*life.processes, *life.workers])
        with self._lock:
            self._forget(life)

    def _forget(self, life: _Life) -> None:
        life.arguments = None
        life.constructions = {}
        life.port.close()
        for key in [key for key, channel in self.followers.items() if channel._leads_to(life.origins)]:
            del self.followers[key]
        for origin in life.origins:
            self._lives.pop(origin, None)
        if self._named.get(life.blueprint.mesh) is life:
            del self._named[life.blueprint.mesh]

    def _free_name(self, stem: str) -> str:
        """A mesh that has lost a rank keeps its name here, since it may yet be restarted."""
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in self._named or self._is_vacant(name))

    def _is_vacant(self, name: str) -> bool:
        return self._named[name].is_over() and not self._driver.is_taken(name)
