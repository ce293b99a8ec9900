"""A worker's main thread: takes work in order, and runs the actor's methods."""

from __future__ import annotations

import gc
import importlib
import io
import os
import pickle
import signal
import sys
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import TYPE_CHECKING, Any

from shoal import _core
from shoal._errors import Error
from shoal._runtime import Runtime

from . import stacks, state
from .request import Request

if TYPE_CHECKING:
    from .event_loop import EventLoop
    from .streams import OpenStream

# The compiler's CO_COROUTINE and CO_ASYNC_GENERATOR, without importing `inspect`.
_ASYNC_FLAGS = 0x80 | 0x200
_CONSTRUCTORS = (_core.CallKind.constructor, _core.CallKind.guest_constructor)


def serve(worker_id: int, origin: int, label: str, setup: dict[str, Any], fds: list[int]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # or a killed worker's last lines would be lost
    state.own.place = setup["place"]
    state.hosted_actors |= {guest: state.HostedActor(guest) for guest in setup.get("guests", ()) if guest}
    for channel, guest in setup.get("channels", ()):
        state.hosted_actors[guest].unusable_weights[state.Restarted(channel)] = state.NOT_CAUGHT_UP
    worker = _core.Worker(worker_id, origin, setup["memory_limit"], fds)
    worker.defer_sigterm()
    stacks.serve_in_worker(worker.stack_file())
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
        self._loop: EventLoop | None = None  # made when first needed
        self._streams: dict[int, OpenStream] = {}
        self._has_hook = False
        self._stopping = False
        state.run_to_end = self._run_to_end

    def run(self) -> None:
        while not self._stopping:
            try:
                self._take_work()
            except BaseException as error:
                # Between calls, this comes from a signal handler, a background task or a fork.
                if isinstance(error, SystemExit) or not self._runtime.joined:
                    raise
                if not isinstance(error, state.Interrupted):
                    state.print_error(error)
        if self._has_hook:
            signal.signal(_core.INTERRUPT_SIGNAL, signal.SIG_IGN)
            self._worker.enter(_core.Phase.shutting_down)
        for on_stopping in list(state.on_stopping.values()):
            on_stopping()
        for stream in list(self._streams.values()):
            stream.request.cut_short = True
            stream.close()
        if self._loop:
            self._loop.finish()
        for hosted in reversed(state.hosted_actors.values()):
            self._run_hook(hosted)
        if self._loop:
            self._loop.close()

    def _run_hook(self, hosted: state.HostedActor) -> None:
        if not hosted.run(hosted.run_hook):
            self._worker.note_failed_hook()

    def _interrupt(self, *signal_and_frame: object) -> None:
        self._stopping = True
        self._worker.enter(_core.Phase.shutting_down)
        raise state.Interrupted

    def _run_to_end(self, hook: Coroutine[Any, Any, object]) -> object:
        """Tasks that are in flight go on meanwhile, and no new call starts."""
        self._runtime.actor_loop = None
        return self._event_loop().loop.run_until_complete(hook)

    def _take_work(self) -> None:
        outcome = None
        if self._loop:
            self._runtime.actor_loop = self._loop.loop
            work = self._loop.run_until_work()
            self._runtime.actor_loop = None
        elif state.own.is_built and not state.own.unusable_weights:
            work, outcome = self._worker.serve_simple_calls(state.own.actor)
        else:
            work = self._worker.wait_for_work()

        if outcome or work.kind is _core.WorkKind.start:
            self._start(Request(self._runtime, work), outcome)
        elif work.kind is _core.WorkKind.stop:
            self._stopping = True
        elif stream := self._streams.get(work.call):
            if work.kind is _core.WorkKind.resume:
                stream.request.hosted.run(stream.resume, work.items)
            else:
                stream.request.hosted.run(stream.close)
        elif self._loop and work.kind is _core.WorkKind.close:
            self._loop.cancel(work.call)

    def _start(self, request: Request, outcome: tuple[Any, BaseException | None] | None) -> None:
        if outcome and outcome[1] is not None:
            request.fail(outcome[1])
            return
        guest, kind = request.work.guest, request.work.call_kind
        try:
            if kind in _CONSTRUCTORS:
                request.hosted = state.hosted_actors.setdefault(guest, state.HostedActor(guest))
            elif kind is not _core.CallKind.push and request.work.method != state.STOP_GUEST:
                request.hosted = state.hosted_actor(guest)
            if not (kind is _core.CallKind.constructor or state.own.is_built):
                state.own.early_requests.append(request)  # the driver fails it with the constructor's error
            elif not (kind in _CONSTRUCTORS or request.hosted.is_built):
                request.hosted.early_requests.append(request)  # another caller's, in the middle of a restart
            else:
                request.hosted.run(self._run, request, outcome)
        except BaseException as error:
            if kind is _core.CallKind.guest_constructor:
                request.hosted.failure = error
            request.fail(error)
        finally:
            state.padding = 0
        while kind is _core.CallKind.guest_constructor and request.hosted.early_requests:
            self._start(request.hosted.early_requests.pop(0), None)

    def _run(self, request: Request, outcome: tuple[Any, BaseException | None] | None) -> None:
        value = outcome[0] if outcome else self._call(request)
        if request.work.call_kind is _core.CallKind.stream:
            self._open_stream(request, value)
        elif isinstance(value, Coroutine):
            self._event_loop().start(request, value)
        else:
            request.succeed(value)

    def _call(self, request: Request) -> object:
        kind = request.work.call_kind
        if kind in _CONSTRUCTORS:
            self._construct(request)
            return None
        args, kwargs = request.take_arguments()
        state.padding = request.padding
        if kind is _core.CallKind.push:
            state.work = request.work
            try:
                return (_load(args[0]) if isinstance(args[0], str) else args[0])(*args[1:])
            finally:
                state.work = None
        if request.work.method == state.STOP_GUEST:
            self._stop_guest(request.work.guest)
            return None
        request.refuse_if_torn()
        return getattr(request.hosted.actor, request.work.method)(*args, **kwargs)

    def _stop_guest(self, guest: int) -> None:
        if (hosted := state.hosted_actors.pop(guest, None)) is None:
            return
        for on_stop in list(hosted.on_stop.values()):
            hosted.run(on_stop)
        if self._loop:
            self._loop.cancel_guest(hosted)
        self._run_hook(hosted)
        if self._loop and hosted.has_hook:
            self._loop.cancel_guest(hosted)  # what the hook has started
        hosted.actor = None
        gc.collect()  # its GPU memory is what a stop is for

    def _construct(self, request: Request) -> None:
        # Loading the arguments and the class may import much, and collections would add a fifth to that time.
        args, kwargs = _core.without_collecting(request.take_arguments)
        state.padding = request.padding
        hosted = request.hosted
        spec: state.ActorSpec = kwargs.pop(state.ACTOR_SPEC)
        if hosted.place is None:
            from shoal._util.shapes import coordinates

            assert state.own.place
            coords = coordinates(spec.shape)[state.own.place["rank"]]
            hosted.place = state.own.place | {"mesh": spec.mesh, "shape": spec.shape, "coords": coords}
        actor_class = _core.without_collecting(lambda: _load(spec.source))
        if _has_async_methods(actor_class):
            self._event_loop()  # so that the constructor's asyncio.get_event_loop() is the one that runs
        self._worker.enter(_core.Phase.constructing)
        hosted.actor = actor_class(*args, **kwargs)
        hosted.is_built = True
        if hosted.has_hook:
            self._has_hook = True
            signal.signal(_core.INTERRUPT_SIGNAL, self._interrupt)
            self._worker.note_shutdown_hook()

    def _open_stream(self, request: Request, items: object) -> None:
        call = request.work.call

        def on_end() -> None:
            del self._streams[call], request.hosted.on_stop[call]

        def cut_off() -> None:
            request.cut_off()
            stream.close()

        stream: OpenStream
        if isinstance(items, AsyncIterator):
            stream = self._event_loop().stream(request, items, on_end)
        elif isinstance(items, Iterable):
            from .streams import PlainStream

            stream = PlainStream(request, iter(items), on_end)
        else:
            if isinstance(items, Coroutine):
                items.close()
            raise TypeError(
                f"stream() needs a generator, but {request.work.method}() returned a {type(items).__name__}"
            )
        self._streams[call], request.hosted.on_stop[call] = stream, cut_off
        stream.resume(request.work.items)

    def _event_loop(self) -> EventLoop:
        if self._loop is None:
            from .event_loop import EventLoop

            self._loop = EventLoop(self._worker)
        return self._loop


def _load(source: str | bytes) -> Any:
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
    attributes = (
        attribute for base in getattr(actor_class, "__mro__", ()) for attribute in vars(base).values()
    )
    return any(
        type(attribute) is type(serve) and attribute.__code__.co_flags & _ASYNC_FLAGS
        for attribute in attributes
    )
