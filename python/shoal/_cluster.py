"""Starting a run, and spawning meshes in it."""

from __future__ import annotations

import atexit
import contextlib
import operator
import os
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn, ParamSpec, Self, TypeVar, overload

from . import _calls, _layout, _termination, _timeouts
from ._actor_class import ActorClass
from ._errors import Terminated
from ._keeper import Keeper
from ._layout import Shape
from ._local_engine import LocalEngine
from ._mesh import Mesh, checked_seconds
from ._run_folder import RunFolder

T = TypeVar("T")
P = ParamSpec("P")


def start(
    engine: Literal["auto", "local"] = "auto",
    *,
    name: str | None = None,
    stall_after: float | None = 300.0,
    grace: float = 30.0,
) -> Cluster:
    """Starts a run on this machine. It ends with `stop()`, a `with` block, or this process.

    Args:
        name: For `shoal ps`, `shoal doctor` and the rest. By default the run's id.
        stall_after: Seconds without progress before the doctor's report is printed. Nothing is stopped.
        grace: Seconds that the run has to end after SIGTERM, and that an actor's `__shoal_shutdown__` has.
    """
    if engine not in ("auto", "local"):
        raise ValueError(f"engine is 'auto' or 'local', not {engine!r}")
    if stall_after is not None:
        stall_after = checked_seconds("stall_after", stall_after)
    return Cluster(_checked_name(name), stall_after, checked_seconds("grace", grace))


class Cluster:
    """The workers of one run. Get it from `start()`."""

    __module__ = "shoal"

    def __init__(self, name: str | None, stall_after: float | None, grace: float) -> None:
        host = socket.gethostname()
        self._folder = RunFolder(name, host, stall_after)
        self.name: str = self._folder.name
        self._keeper = Keeper(self._folder, LocalEngine(self._folder, host, stall_after, grace))
        self._grace = grace
        self._owner = os.getpid()
        self._earlier_error = getattr(sys, "last_value", None)
        atexit.register(self._stop_at_exit)
        _termination.watch(grace)

    @overload
    def spawn(
        self,
        actor: Callable[P, T],
        shape: Shape = 1,
        *,
        name: str | None = None,
        gpus: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Callable[P, Mesh[T]]: ...
    @overload
    def spawn(
        self,
        actor: str,
        shape: Shape = 1,
        *,
        name: str | None = None,
        gpus: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Callable[..., Mesh[Any]]: ...
    def spawn(
        self,
        actor: Any,
        shape: Shape = 1,
        *,
        name: str | None = None,
        gpus: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Callable[..., Mesh[Any]]:
        """Returns a function that takes the constructor's arguments, starts the workers and returns at once.

        Args:
            actor: A plain class, or "package.module:Class", which only the workers import.
            shape: How many workers, or named axes such as {"dp": 2, "tp": 2}.
            name: For `find` and for messages. By default the class's name in lower case.
            gpus: For each worker, which then sees only its own. By default the mask is left alone.
            env: Variables to add to the driver's, set before each worker's interpreter starts.
        """
        axes = {_plain(axis): size for axis, size in _layout.axes_of(shape).items()}
        name = _checked_name(name)
        variables = _checked_variables(env or {})
        gpus = _checked_gpus(gpus)
        known = ActorClass.of(actor)

        def launch(*args: Any, **kwargs: Any) -> Mesh[Any]:
            return self._keeper.spawn(known, name, axes, gpus, variables, (args, kwargs))

        mistakes = ("all", "one", "map", "stream", "slice", "ready")
        return _calls.awaiting_arguments(launch, mistakes, f"cluster.spawn({known.name})(...)")

    def stop(self) -> None:
        """Ends every process of the run. Queued calls get three seconds, and then shutdown hooks run."""
        self._stop(sys.exception())

    def _stop_at_exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        with contextlib.suppress(Terminated):  # the exit is under way
            self._stop(None if uncaught is self._earlier_error else uncaught)

    def _stop(self, error: BaseException | None) -> None:
        if os.getpid() != self._owner:  # a fork's exit is not the run's end
            return
        is_first = not self._keeper.closed
        try:
            if is_first:
                _timeouts.elaborate_all()
                if error is not None and (type(error) is not SystemExit or error.code):
                    self._folder.note_error(error)
        finally:
            with _termination.put_off():
                self._keeper.close(self._leave)

    def _leave(self) -> None:
        atexit.unregister(self._stop_at_exit)
        _termination.unwatch(self._grace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<shoal.Cluster '{self.name}'{', stopped' if self._keeper.closed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cluster stays in the driver. Workers can be given a mesh, or use shoal.find()")


def _checked_name(name: object) -> str | None:
    if name is None:
        return None
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ValueError(f"a name is a string of printable characters, not {name!r}")
    return _plain(name)


def _plain(text: str) -> str:
    """Without its class, if it is an enum's member."""
    return str.__str__(text)


def _checked_gpus(gpus: Any) -> int | None:
    if gpus is None:
        return None
    if isinstance(gpus, bool) or not hasattr(gpus, "__index__") or gpus < 0:
        raise ValueError(f"gpus is a whole number for each worker, not {gpus!r}")
    return operator.index(gpus)


def _checked_variables(env: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise TypeError(f"env maps variables to their values; it cannot be a {type(env).__name__}")
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env holds strings, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r}: {value!r} cannot be an environment variable")
    return dict(env)
