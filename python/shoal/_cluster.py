"""Starting a run, and spawning meshes in it."""

from __future__ import annotations

import atexit
import itertools
import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn, ParamSpec, Self, TypeVar, overload

from . import _calls, _core, _layout
from ._actor_class import ActorClass
from ._errors import Error
from ._future import Future
from ._layout import Shape
from ._local_engine import LocalEngine, reserve_port
from ._mesh import Mesh
from ._run_folder import RunFolder
from ._runtime import Runtime
from ._worker.state import CLASS_ARGUMENT

T = TypeVar("T")
P = ParamSpec("P")


def start(engine: Literal["auto", "local"] = "auto", *, name: str | None = None) -> Cluster:
    """Starts a run on this machine. It ends with `stop()`, a `with` block, or this process."""
    if engine not in ("auto", "local"):
        raise ValueError(f"engine is 'auto' or 'local', not {engine!r}")
    return Cluster(_checked_name(name))


class Cluster:
    """The workers of one run. Get it from `start()`."""

    __module__ = "shoal"

    def __init__(self, name: str | None) -> None:
        host = socket.gethostname()
        self._folder = RunFolder(name, host)
        self.name: str = self._folder.name
        self._engine = LocalEngine(self._folder.run, host, self._folder.path)
        self._driver = self._engine.driver
        self._runtime = Runtime(self._folder.run, self._driver, self._stop_workers)
        self._owner = os.getpid()
        self._lock = threading.RLock()
        self._stopped = False
        self._ports: dict[int, socket.socket] = {}  # by each mesh's first worker
        atexit.register(self.stop)

    @overload
    def spawn(
        self,
        actor: Callable[P, T],
        shape: Shape = 1,
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Callable[P, Mesh[T]]: ...
    @overload
    def spawn(
        self, actor: str, shape: Shape = 1, *, name: str | None = None, env: Mapping[str, str] | None = None
    ) -> Callable[..., Mesh[Any]]: ...
    def spawn(
        self, actor: Any, shape: Shape = 1, *, name: str | None = None, env: Mapping[str, str] | None = None
    ) -> Callable[..., Mesh[Any]]:
        """Returns a function that takes the constructor's arguments, starts the workers and returns at once.

        Args:
            actor: A plain class, or "package.module:Class", which only the workers import.
            shape: How many workers, or named axes such as {"dp": 2, "tp": 2}.
            name: For `find` and for messages. By default the class's name in lower case.
            env: Variables to add to the driver's, set before each worker's interpreter starts.
        """
        axes = {_plain(axis): size for axis, size in _layout.axes_of(shape).items()}
        name = _checked_name(name)
        variables = _checked_variables(env or {})
        known = ActorClass.of(actor)

        def launch(*args: Any, **kwargs: Any) -> Mesh[Any]:
            if os.getpid() != self._owner:  # before the lock, which a fork may have copied while held
                raise Error("this process is a fork, and only its parent can spawn on the parent's cluster")
            with self._lock:
                if self._stopped:
                    raise Error("the cluster was stopped")
                return self._launch(
                    known, name or self._free_name(known.name.lower()), axes, variables, args, kwargs
                )

        mistakes = ("all", "one", "map", "stream", "slice", "ready")
        return _calls.awaiting_arguments(launch, mistakes, f"cluster.spawn({known.name})(...)")

    def stop(self) -> None:
        """Ends every process of the run. Queued calls get three seconds to finish, async ones two."""
        if os.getpid() != self._owner:  # a fork's exit is not the run's end
            return
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
            try:
                self._stop_workers(self._driver.workers())
            finally:
                self._engine.close()
                self._runtime.leave()
                atexit.unregister(self.stop)
                for port in self._ports.values():
                    port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<shoal.Cluster '{self.name}'{', stopped' if self._stopped else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cluster stays in the driver. Workers can be given a mesh, or use shoal.find()")

    def _launch(
        self,
        actor: ActorClass,
        name: str,
        shape: dict[str, int],
        variables: dict[str, str],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Mesh[Any]:
        def mesh_of(workers: Sequence[int]) -> Mesh[Any]:
            return Mesh(self._runtime, name, shape, workers, actor, len(workers))

        # Packed first, so that a bad argument starts no process.
        unborn = mesh_of([0] * len(_layout.coordinates(shape)))
        packed = _calls.Sender(unborn, "__init__").pack(args, {**kwargs, CLASS_ARGUMENT: actor.source})
        port = reserve_port()
        try:
            workers = self._driver.spawn(
                name, self._engine.commands(name, shape, port.getsockname()[1], variables)
            )
        except BaseException:
            port.close()
            raise
        self._ports[workers[0]] = port
        mesh = mesh_of(workers)
        try:
            handle = self._runtime.dump(mesh)
            constructor = _calls.Sender(mesh, "__init__", _core.CallKind.constructor)
            mesh._construction = Future(constructor.route.submit(*packed), list)
            self._driver.publish(name, workers, handle)
        except BaseException:
            self._stop_workers(workers)  # nobody would have a handle on them
            raise
        self._folder.add_mesh(name, shape, workers)
        return mesh

    def _free_name(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if not self._driver.is_taken(name))

    def _stop_workers(self, workers: Sequence[int]) -> None:
        self._driver.stop(workers)
        for worker in workers:
            if port := self._ports.pop(worker, None):
                port.close()


def _checked_name(name: object) -> str | None:
    if name is None:
        return None
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ValueError(f"a name is a string of printable characters, not {name!r}")
    return _plain(name)


def _plain(text: str) -> str:
    """Without its class, if it is an enum's member."""
    return str.__str__(text)


def _checked_variables(env: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise TypeError(f"env maps variables to their values; it cannot be a {type(env).__name__}")
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env holds strings, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r}: {value!r} cannot be an environment variable")
    return dict(env)
