"""Async methods, which run concurrently on the main thread.

The loop runs only between work items. So a plain method finds no loop running, and may use asyncio.run().
"""

import asyncio
import os
import threading
import time
import types
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from typing import Any

from shoal import _core
from shoal._errors import DeadlineExceeded
from shoal._runtime import serving

from . import state
from .readers import ReadingExecutor, readers
from .request import Request

# At a stop: how long unfinished methods get, and then how long they get to handle being cancelled.
# Together they stay under the three seconds after which the worker is killed.
_SECONDS_TO_FINISH = 2.0
_SECONDS_TO_CANCEL = 0.5
_NO_CHILD_WATCHER = asyncio.AbstractEventLoopPolicy.get_child_watcher


class EventLoop:
    def __init__(self, worker: _core.Worker) -> None:
        self.loop = asyncio.new_event_loop()
        self._standard_policy = asyncio.DefaultEventLoopPolicy()
        self._become_current()
        self._follow_policies()
        # Code written for a script closes the current loop when it is done, which would strand every call.
        self._close_loop = self.loop.close
        self.loop.close = lambda: None  # type: ignore[method-assign]
        self._worker = worker
        self._work_fd = worker.work_fd()
        self._requests: dict[int, tuple[asyncio.Task[None], Request]] = {}  # by call
        self._guests_tasks: weakref.WeakKeyDictionary[asyncio.Task[Any], state.HostedActor]
        self._guests_tasks = weakref.WeakKeyDictionary()
        self.loop.set_task_factory(self._make_task)
        self.loop.set_default_executor(ReadingExecutor(thread_name_prefix="asyncio"))
        self._finishing = self._awaits_work = self._is_watching = False

    def run_until_work(self) -> _core.WorkItem:
        self._become_current()  # asyncio.run() in a plain method unsets it
        self._awaits_work = True
        try:
            # One round in any case, so that the last method has started before the next one does.
            self.loop.stop()
            self.loop.run_forever()
            while (work := self._worker.take_work()) is None:
                if not self._is_watching:
                    self.loop.add_reader(self._work_fd, self._on_work)
                    self._is_watching = True
                self.loop.run_forever()
        finally:
            self._awaits_work = False
        return work

    def _on_work(self) -> None:
        """Adding the reader for each call would cost more than the call, so it stays while it can."""
        if self._awaits_work:
            self.loop.stop()
        else:  # a hook or a plain method is running the loop
            self._is_watching = False
            self.loop.remove_reader(self._work_fd)

    def start(self, request: Request, method: Coroutine[Any, Any, object]) -> None:
        seconds = request.work.note_async()
        self._requests[request.work.call] = (
            self.loop.create_task(self._run(request, method, seconds)),
            request,
        )

    def cancel(self, call: int) -> None:
        if open_call := self._requests.get(call):
            task, request = open_call
            request.work.give_up()
            task.cancel()

    def stream(
        self, request: Request, items: AsyncIterator[object], on_end: Callable[[], object]
    ) -> "_AsyncStream":
        stream = _AsyncStream(request, items, on_end)
        self.start(request, stream.run())
        return stream

    def cancel_guest(self, guest: state.HostedActor) -> None:
        """Fails its open calls and cancels its tasks. Other actors' tasks go on meanwhile."""
        for task, request in self._requests.values():
            if request.hosted is guest and not task.done():
                request.cut_off()
        deadline = time.monotonic() + _SECONDS_TO_CANCEL
        # Again and again, since a task may start another as it unwinds.
        while left := [task for task, its in self._guests_tasks.items() if its is guest and not task.done()]:
            for task in left:
                task.cancel()
            if (seconds := deadline - time.monotonic()) <= 0:
                break
            self.loop.run_until_complete(asyncio.wait(left, timeout=seconds))

    def finish(self) -> None:
        if calls := [task for task, _ in self._requests.values()]:
            self.loop.run_until_complete(asyncio.wait(calls, timeout=_SECONDS_TO_FINISH))
        self._finishing = True
        if left := asyncio.all_tasks(self.loop):
            for task in left:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(left, timeout=_SECONDS_TO_CANCEL))

    def close(self) -> None:
        self._close_loop()

    def _become_current(self) -> None:
        policy = asyncio.get_event_loop_policy()
        policy.set_event_loop(self.loop)
        # The standard loop asks the policy for this to start a subprocess, and uvloop's has none.
        if getattr(policy.get_child_watcher, "__func__", None) is _NO_CHILD_WATCHER:
            policy.get_child_watcher = self._standard_policy.get_child_watcher  # type: ignore[method-assign]

    def _follow_policies(self) -> None:
        """Inference engines install their own at import, which may be in the middle of a method."""
        install = asyncio.set_event_loop_policy

        def set_event_loop_policy(policy: asyncio.AbstractEventLoopPolicy | None) -> None:
            install(policy)
            if threading.current_thread() is threading.main_thread() and os.getpid() == worker:
                self._become_current()

        worker = os.getpid()
        asyncio.set_event_loop_policy = set_event_loop_policy

    def _make_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if (hosted := state.acting_in_task.get(state.own)) is not state.own:
            self._guests_tasks[task] = hosted
        return task

    async def _run(self, request: Request, method: Awaitable[object], seconds: float | None) -> None:
        state.padding_of_task.set(request.padding)
        serving.set(request.work)
        call = request.work.call
        timer = None if seconds is None else self.loop.call_later(seconds, self.cancel, call)
        try:
            value = await _in_steps(request.work, method)
            request.refuse_if_torn()  # a push may have failed while it was waiting
            request.succeed(value)
        except asyncio.CancelledError as error:
            if timer and request.work.is_given_up:
                text = f"{request.work.method}() was cancelled at its deadline"
                request.fail(DeadlineExceeded(text).with_traceback(error.__traceback__))
            elif not self._finishing:  # the driver reports a call that the stop cancelled
                request.fail(error)
        except BaseException as error:
            request.fail(error)
        finally:
            del self._requests[call]
            if timer:
                timer.cancel()


@types.coroutine
def _in_steps(work: _core.WorkItem, method: Awaitable[object]) -> Generator[Any, Any, object]:
    """Awaits the method, and tells the core whenever it has the loop to itself."""
    steps = method.__await__()
    resume: Callable[[Any], Any] = steps.send
    sent, has_waited = None, False
    while True:
        work.begin_step()
        try:
            awaited = resume(sent)
        except StopIteration as end:
            return end.value
        finally:
            work.end_step()
            sent = None  # an error's traceback has this frame, and the cycle would keep the method's locals
        if not has_waited:
            work.note_suspended()
            has_waited = True
        try:
            resume, sent = steps.send, (yield awaited)
        except BaseException as error:
            resume, sent = steps.throw, error


class _AsyncStream:
    def __init__(self, request: Request, items: AsyncIterator[object], on_end: Callable[[], object]) -> None:
        self.request = request
        self._items = items
        self._on_end = on_end
        self._credit = 0
        self._may_go_on = asyncio.Event()
        self._task: asyncio.Task[Any] | None = None
        self._closed = False

    def resume(self, items: int) -> None:
        self._credit += items
        self._may_go_on.set()

    def close(self) -> None:
        if self._task and not self._closed:
            self._task.cancel()
        self._closed = True

    async def run(self) -> None:
        self._task = asyncio.current_task()
        readers.on_push.add(self._may_go_on.set)
        try:
            while not self._closed:
                # No credit comes during a push, so one that a push waits for runs ahead of its reader.
                if self._credit > 0 or readers.awaits_this_task():
                    self._credit -= 1
                    self.request.send_item(await anext(self._items))
                else:
                    self._may_go_on.clear()
                    await self._may_go_on.wait()
        except StopAsyncIteration:
            pass
        except asyncio.CancelledError:
            if not self._closed:
                raise
        finally:
            readers.on_push.discard(self._may_go_on.set)
            self._on_end()
            if close := getattr(self._items, "aclose", None):
                await close()
