"""Lets an event loop wait for calls: one descriptor for each loop, however many are in flight."""

import asyncio
import itertools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from shoal import _core
from shoal._runtime import is_actors_loop, serving

T = TypeVar("T")


class _LoopWatcher:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = weakref.ref(loop)
        self.watcher = _core.Watcher()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        self.tokens = itertools.count()
        loop.add_reader(self.watcher.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.watcher.take_ready(0):
            if (waiter := self.waiting.get(token)) and not waiter.done():
                waiter.set_result(None)


# Each is kept alive by its loop's reader, so closing the loop frees it.
_watchers: weakref.WeakValueDictionary[int, _LoopWatcher] = weakref.WeakValueDictionary()


async def ready(call: _core.Call) -> None:
    """Returns when the call is done, or its stream has an item.

    Cancelling this leaves the call alone, unless it is part of a method that was itself cancelled.
    """
    loop = asyncio.get_running_loop()
    # While the actor's own loop runs, the worker still takes calls.
    if not is_actors_loop(loop):
        call.refuse_waiting_on_self()
    own = _watchers.get(id(loop))
    if own is None or own.loop() is not loop:
        own = _watchers[id(loop)] = _LoopWatcher(loop)
    token = next(own.tokens)
    own.waiting[token] = loop.create_future()
    try:
        own.watcher.watch(call, token)
        await own.waiting[token]
    except asyncio.CancelledError:  # which is how asyncio times out
        call.abandon()
        if work := serving.get():
            work.pass_on_cancel(call)
        raise
    finally:
        del own.waiting[token]


async def fetched(blobs: list[_core.Blob]) -> None:
    """Returns when they have come from their hosts."""
    await asyncio.to_thread(_core.fetch, [(blob, [(0, len(blob))]) for blob in blobs])


async def in_a_thread(function: Callable[[], T]) -> T:
    """Not the loop's own threads, which a long wait would use up, and which pushes wait for."""
    outcome = Future[T]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="shoal-wait").start()
    return await asyncio.wrap_future(outcome)
