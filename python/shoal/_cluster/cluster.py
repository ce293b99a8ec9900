"""Starting a run, and spawning meshes in it."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, ParamSpec, Self, TypeVar, Unpack, overload

from shoal import _core
from shoal._client import calls, wait_timeouts
from shoal._client.actor_class import ActorClass
from shoal._client.mesh import Mesh
from shoal._client.queue import Queue
from shoal._engines import choice
from shoal._engines.hosts.agent import OwnAgent
from shoal._engines.hosts.registry import HostRegistry
from shoal._engines.placement.role import Options, checked_name, role_of
from shoal._errors import Error, Terminated
from shoal._observe.records.driver_log import DriverLog
from shoal._observe.records.run_folder import RunFolder
from shoal._serde.failures import summary_of
from shoal._util import signals, termination
from shoal._util.checks import checked_count, checked_seconds
from shoal._util.shapes import Shape

from . import ending
from .controller import MeshController

if TYPE_CHECKING:
    from shoal._observe.monitor.bottleneck import Bottleneck

T = TypeVar("T")
P = ParamSpec("P")

# The kernel probes an idle connection once a second at most, so this is the time for two tries.
_SHORTEST_SILENCE = 3


def start(
    engine: Literal["auto", "local", "kubernetes", "ray", "slurm"] = "auto",
    *,
    name: str | None = None,
    stall_after: float | None = 300.0,
    grace: float = 30.0,
    summary: bool = False,
    keep_output: bool = False,
    srun: Sequence[str] = (),
    join_timeout: float = 120.0,
    lost_after: float = 20.0,
) -> Cluster:
    """Starts a run. It ends with `stop()`, a `with` block, or this process.

    Args:
        engine: Whose machines to use. By default Ray's, a Kubernetes job's or SLURM's, or else this one.
        name: For `shoal ps`, `shoal doctor` and the rest. By default the run's id.
        stall_after: Seconds without progress before the doctor's report is printed, and before a stop gives
            up waiting for calls.
        grace: Seconds that the run has to end after SIGTERM, and that an actor's `__shoal_shutdown__` has.
        summary: Print where the time went, by role and method, when the run ends.
        keep_output: Copy what this process prints to the run's folder, for the dashboard.
        srun: More options for SLURM's `srun`, such as a container's.
        join_timeout: Seconds that a host has to join, and that Ray has to find room for a mesh.
        lost_after: Seconds that a host's kernel may be silent before it counts as lost. At least 3.
    """
    if engine not in choice.NAMES:
        raise ValueError(f"engine is one of {', '.join(map(repr, choice.NAMES))}, not {engine!r}")
    if isinstance(srun, str) or not all(isinstance(word, str) and "\0" not in word for word in srun):
        raise TypeError(f"srun is a list of options, such as ['--container-image=a.sqsh'], not {srun!r}")
    if stall_after is not None:
        stall_after = checked_seconds("stall_after", stall_after)
    limits = _checked_silence(lost_after), checked_seconds("join_timeout", join_timeout)
    grace, host = checked_seconds("grace", grace), socket.gethostname()

    with contextlib.ExitStack() as undo:
        with signals.held():
            folder = RunFolder(checked_name(name), host, stall_after)
            agent = OwnAgent(folder, host, stall_after, grace)
            registry = HostRegistry(folder, host, agent, *limits)
            undo.callback(registry.close)
            undo.callback(agent.close)
        controller = MeshController(
            folder, agent, choice.start_engine(engine, registry, list(srun)), stall_after
        )
        with signals.held():
            undo.pop_all()
            cluster = Cluster(folder, controller, grace, summary, keep_output)
            undo.callback(cluster.stop, wait=False)  # nobody would have a handle on it
        undo.pop_all()
    return cluster


def _checked_silence(lost_after: float) -> float:
    if (seconds := checked_seconds("lost_after", lost_after)) < _SHORTEST_SILENCE:
        raise ValueError(
            f"lost_after is at least {_SHORTEST_SILENCE} seconds, not {lost_after!r}: "
            "with less, one lost packet would end a host"
        )
    return seconds


class Cluster:
    """The workers of one run. Get it from `start()`."""

    __module__ = "shoal"

    def __init__(
        self, folder: RunFolder, controller: MeshController, grace: float, summary: bool, keep_output: bool
    ) -> None:
        self.name: str = folder.name
        self._folder, self._controller = folder, controller
        self._grace, self._prints_summary = grace, summary
        self._output = DriverLog(folder.path) if keep_output else None
        self._owner = os.getpid()
        self._earlier_error = getattr(sys, "last_value", None)
        atexit.register(self._stop_at_exit)
        termination.watch(grace)

    @overload
    def spawn(
        self, actor: Callable[P, T], shape: Shape = 1, **options: Unpack[Options]
    ) -> Callable[P, Mesh[T]]: ...
    @overload
    def spawn(self, actor: str, shape: Shape = 1, **options: Unpack[Options]) -> Callable[..., Mesh[Any]]: ...
    def spawn(self, actor: Any, shape: Shape = 1, **options: Unpack[Options]) -> Callable[..., Mesh[Any]]:
        """Returns a function that takes the constructor's arguments, starts the workers and returns at once.

        `gpus`, `env` and `wrapper` also take `shoal.each([...])`, with a value for each rank.

        Args:
            actor: A plain class, or "package.module:Class", which only the workers import.
            shape: How many workers, or named axes such as {"dp": 2, "tp": 2}.
            name: For `find` and for messages. By default the class's name in lower case.
            hosts: On how many, or "all" to spread it evenly. By default as few as fit.
            ray: What to ask of Ray: "resources", "labels", a "placement_group" or "bundles". Other
                engines ignore it.
            gpus: How many each worker gets, or a list of GPUs to deal out. By default those of `beside`,
                or none, and the mask is then left alone.
            visible_gpus: Whether a worker sees its "own" GPUs, the default, or "all" of its host's.
            threads: For each worker's thread pools. By default its share of the host's usable CPUs.
            env: Variables to add to the driver's before each worker's interpreter starts. None unsets one.
            wrapper: A command, such as a profiler, that each worker's own is appended to.
            python: An interpreter, a virtual environment's folder, or an `Environment`.
            preload: Modules to import once on each host, in a process that the workers are forked from.
            beside: A mesh whose hosts and GPUs this one shares, in processes of its own.
            inside: A mesh of the same size, whose processes this one shares.
        """
        role = role_of(shape, options)
        known = ActorClass.of(actor)

        def launch(*args: Any, **kwargs: Any) -> Mesh[Any]:
            return self._controller.spawn(known, role, (args, kwargs))

        mistakes = ("all", "one", "map", "stream", "slice", "ready", "pool")
        return calls.awaiting_arguments(launch, mistakes, f"cluster.spawn({known.name})(...)")

    def queue(self, name: str, *, items: int | None = None, bytes: int = 4 << 30) -> Queue[Any]:
        """A new queue, which can be passed to any worker. A put waits while it is full.

        Args:
            name: For messages, the doctor and the dashboard.
            items: The most that it holds. By default about a million.
            bytes: The most that its items take together, on all hosts.
        """
        if name is None:
            raise ValueError("a queue needs a name")
        name = checked_name(name) or ""
        limits = (
            _core.QUEUE_ITEMS if items is None else checked_count("items", items),
            checked_count("bytes", bytes),
        )
        return Queue(self._controller.runtime, name, self._controller.open_queue(name, *limits), *limits)

    def bottleneck(self) -> Bottleneck | None:
        """Which role holds the latest steps up, and what to resize, as the dashboard says it.

        None until `shoal.log` has had "seconds/train", and a wait such as "seconds/sample".
        """
        from shoal._observe.monitor.bottleneck import bottleneck_of
        from shoal._observe.records.figures import FollowedCurves
        from shoal._observe.records.runs import Run

        folder = self._folder.path
        return bottleneck_of(FollowedCurves(folder).update(), Run.at(folder).status())

    def stop(self, *, wait: bool | None = None) -> None:
        """Waits for the calls already made to meshes, runs shutdown hooks, and ends every process of the run.

        Queues are closed first, and pools' calls are cancelled after that wait.

        Raises `shoal.Error` if those calls stall, or if a call has failed and nobody can read its error.

        Args:
            wait: By default it waits unless an exception is being handled. Otherwise calls get three seconds.
        """
        self._stop(self._controller.present_failure(), wait=self._controller.should_wait(wait))

    async def stop_async(self, *, wait: bool | None = None) -> None:
        """As `stop`, without blocking the event loop."""
        from shoal._client.awaiting import in_a_thread

        error, should_wait = self._controller.present_failure(), self._controller.should_wait(wait)
        try:
            await in_a_thread(lambda: self._stop(error, wait=should_wait))
        finally:
            termination.restore_if_unused()  # which only the main thread can

    def _stop_at_exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        error = None if uncaught is self._earlier_error else uncaught
        try:
            self._stop(error, wait=error is None and not _core.got_sigterm(), is_exiting=True)
        except (Error, KeyboardInterrupt, SystemExit) as failure:
            ending.fail_at_exit(failure)

    def _stop(self, error: BaseException | None, *, wait: bool, is_exiting: bool = False) -> None:
        if os.getpid() != self._owner:  # a fork's exit is not the run's end
            return
        try:
            if wait:
                self._controller.wait_for_calls()
        except BaseException as cause:
            error = cause
            raise
        finally:
            is_first = not self._controller.closed
            with contextlib.suppress(*[Terminated] * is_exiting):  # the exit is under way
                self._close(error)
        if is_first and error is None:
            try:
                ending.refuse_unread(self._controller.unread_errors(), is_exiting=is_exiting)
            except Error as unread:
                self._folder.note_error(summary_of(unread))
                raise

    def _close(self, error: BaseException | None) -> None:
        try:
            if not self._controller.closed:
                wait_timeouts.elaborate_all()
                if error is not None:
                    self._folder.note_error(summary_of(error))
        finally:
            # A stop is already what SIGTERM asks for, and its hooks must have their time.
            with termination.uninterrupted():
                self._controller.close(self._leave)

    def _leave(self) -> None:
        atexit.unregister(self._stop_at_exit)
        termination.unwatch(self._grace)
        if self._output:
            self._output.close()
        if self._prints_summary:
            from shoal._observe.monitor import summary

            summary.print_at_end(self._folder.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.stop_async()

    def __repr__(self) -> str:
        return f"<shoal.Cluster '{self.name}'{', stopped' if self._controller.closed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cluster stays in the driver. Workers can be given a mesh, or use shoal.find()")
