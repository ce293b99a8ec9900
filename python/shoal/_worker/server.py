"""A worker's main thread: takes turns in order, and runs the actor's methods."""

from __future__ import annotations

import importlib
import io
import os
import pickle
import signal
import sys
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import TYPE_CHECKING, Any

from .. import _core, _stacks
from .._errors import Error
from .._runtime import Runtime
from . import state
from .job import Job, refuse_if_torn
from .streams import OpenStream, PlainStream

if TYPE_CHECKING:
    from .event_loop import EventLoop

# The compiler's CO_COROUTINE and CO_ASYNC_GENERATOR, without importing `inspect`.
_ASYNC_FLAGS = 0x80 | 0x200
_SHUTDOWN_HOOK = "__shoal_shutdown__"


def serve(worker_id: int, origin: int, label: str, setup: dict[str, Any]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # or a killed worker's last lines would be lost
    state.place = setup["place"]
    for channel in setup["channels"]:
        reason = "this worker was restarted, and no push has brought its weights up to date yet"
        state.unusable_weights[state.Restarted(channel)] = reason
    worker = _core.Worker(worker_id, origin, setup["memory_limit"])
    worker.defer_sigterm()
    _stacks.serve_in_worker(worker.stack_file())
    runtime = Runtime(os.environ["SHOAL_RUN"], setup["folder"], worker)

    def pause(*args: Any, **kwargs: Any) -> None:
        from . import debugger

        if runtime.joined:  # a fork has no place in the run
            debugger.pause(worker, worker_id, label, runtime.folder, sys._getframe(1))

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = pause
    Server(runtime, worker).run()
    worker.enter(_core.Phase.exiting)
    worker.close()


class Server:
    def __init__(self, runtime: Runtime, worker: _core.Worker) -> None:
        self._runtime = runtime
        self._worker = worker
        self._actor: object = None
        self._constructed = False
        self._unserved: list[Job] = []
        self._loop: EventLoop | None = None  # made when first needed
        self._streams: dict[int, OpenStream] = {}
        self._has_hook = False
        self._stopping = False
        state.run_to_end = self._run_to_end

    def run(self) -> None:
        while not self._stopping:
            try:
                self._take_turn()
            except BaseException as error:
                # Between calls, this comes from a signal handler, a background task or a fork.
                if isinstance(error, SystemExit) or not self._runtime.joined:
                    raise
                if not isinstance(error, state.Interrupted):
                    _print_error(error)
        if self._has_hook:
            signal.signal(_core.INTERRUPT_SIGNAL, signal.SIG_IGN)
            self._worker.enter(_core.Phase.shutting_down)
        for stream in list(self._streams.values()):
            stream.job.cut_short = True
            stream.close()
        if self._loop:
            self._loop.finish()
        if self._has_hook:
            self._run_hook()
        if self._loop:
            self._loop.close()

    def _interrupt(self, *signal_and_frame: object) -> None:
        self._stopping = True
        self._worker.enter(_core.Phase.shutting_down)
        raise state.Interrupted

    def _run_hook(self) -> None:
        try:
            outcome = getattr(self._actor, _SHUTDOWN_HOOK)()
            if isinstance(outcome, Coroutine):
                self._run_to_end(outcome)
        except Exception as error:
            _print_error(error)

    def _run_to_end(self, hook: Coroutine[Any, Any, object]) -> object:
        """Tasks that are in flight go on meanwhile, and no new call starts."""
        self._runtime.actor_loop = None
        return self._event_loop().loop.run_until_complete(hook)

    def _take_turn(self) -> None:
        outcome = None
        if self._loop:
            self._runtime.actor_loop = self._loop.loop
            turn = self._loop.run_until_turn()
            self._runtime.actor_loop = None
        elif self._constructed and not state.unusable_weights:
            turn, outcome = self._worker.serve_simple_calls(self._actor)
        else:
            turn = self._worker.wait_for_turn()

        if outcome or turn.kind is _core.TurnKind.start:
            self._start(Job(self._runtime, turn), outcome)
        elif turn.kind is _core.TurnKind.stop:
            self._stopping = True
        elif stream := self._streams.get(turn.call):
            if turn.kind is _core.TurnKind.resume:
                stream.resume(turn.items)
            else:
                stream.close()

    def _start(self, job: Job, outcome: tuple[Any, BaseException | None] | None) -> None:
        if not self._constructed and job.turn.call_kind is not _core.CallKind.constructor:
            self._unserved.append(job)  # the driver fails it with the constructor's error, and stops the mesh
            return
        try:
            value, error = outcome or (self._call(job), None)
            if error is not None:
                job.fail(error)
            elif job.turn.call_kind is _core.CallKind.stream:
                self._open_stream(job, value)
            elif isinstance(value, Coroutine):
                self._event_loop().start(job, value)
            else:
                job.succeed(value)
        except BaseException as error:
            job.fail(error)
        finally:
            state.padding = 0

    def _call(self, job: Job) -> object:
        args, kwargs = job.take_arguments()
        state.padding = job.padding
        kind = job.turn.call_kind
        if kind is _core.CallKind.constructor:
            actor_class = _load_class(kwargs.pop(state.CLASS_ARGUMENT))
            if _has_async_methods(actor_class):
                self._event_loop()  # so that the constructor's asyncio.get_event_loop() is the one that runs
            self._worker.enter(_core.Phase.constructing)
            self._actor = actor_class(*args, **kwargs)
            self._constructed = True
            self._has_hook = hasattr(type(self._actor), _SHUTDOWN_HOOK)
            if self._has_hook:
                signal.signal(_core.INTERRUPT_SIGNAL, self._interrupt)
                self._worker.note_shutdown_hook()
            return None
        if kind is _core.CallKind.push:
            state.turn = job.turn
            try:
                return args[0](self._actor, *args[1:])
            finally:
                state.turn = None
        refuse_if_torn()
        return getattr(self._actor, job.turn.method)(*args, **kwargs)

    def _open_stream(self, job: Job, items: object) -> None:
        call = job.turn.call
        stream: OpenStream
        if isinstance(items, AsyncIterator):
            stream = self._event_loop().stream(job, items, lambda: self._streams.pop(call))
        elif isinstance(items, Iterable):
            stream = PlainStream(job, iter(items), lambda: self._streams.pop(call))
        else:
            if isinstance(items, Coroutine):
                items.close()
            raise TypeError(
                f"stream() needs a generator, but {job.turn.method}() returned a {type(items).__name__}"
            )
        self._streams[call] = stream
        stream.resume(job.turn.items)

    def _event_loop(self) -> EventLoop:
        if self._loop is None:
            from .event_loop import EventLoop

            self._loop = EventLoop(self._worker)
        return self._loop


def _print_error(error: BaseException) -> None:
    from .._failures import traceback_of

    print(traceback_of(error), file=sys.stderr)


def _load_class(source: str | bytes) -> Any:
    if isinstance(source, bytes):
        return pickle.loads(source)
    module, _, name = source.partition(":")
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    if not callable(found):
        raise Error(f"{source} is not a class")
    return found


def _has_async_methods(actor_class: Any) -> bool:
    members = (member for base in getattr(actor_class, "__mro__", ()) for member in vars(base).values())
    return any(type(member) is type(serve) and member.__code__.co_flags & _ASYNC_FLAGS for member in members)
