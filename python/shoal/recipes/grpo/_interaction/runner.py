"""Runs the user's functions beside a worker's other work: async ones on its loop, plain ones on a thread."""

import asyncio
import contextlib
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any

from shoal.recipes.grpo._interaction.gate import Gate
from shoal.recipes.grpo._interaction.result import Failure


def is_async(function: Callable[..., Any]) -> bool:
    while hasattr(function, "func"):  # a partial
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def attempt(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except BaseException as error:  # `sys.exit()` too
        return Failure.of(error)


async def attempt_async(function: Callable[[], Any]) -> Any:
    try:
        return await function()
    except BaseException as error:  # which would otherwise end the loop
        return Failure.of(error)


class Runner:
    """It keeps to one thread, as an environment's database connection or browser needs."""

    def __init__(self, gate: Gate) -> None:
        self.is_spoilt = False  # by a call that was cut short
        self._gate, self._name = gate, ""
        self._job: asyncio.Future[Any] | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] | None = None

    async def run(self, name: str, function: Callable[[], Any]) -> Any:
        """Gives its value, or a `Failure`."""
        if not is_async(function):
            value = await self._wait_for(name, self._on_thread(function))
            if not inspect.iscoroutine(value):  # as a decorator's plain wrapper gives
                return value
            function = lambda: value  # noqa: E731
        return await self._wait_for(name, asyncio.create_task(attempt_async(function)))

    def close(self) -> None:
        """A later call gets a new thread."""
        if self._job and not self._job.done():
            self.is_spoilt = True
            if isinstance(self._job, asyncio.Task):
                self._job.cancel()
            self._gate.abandon(self._job, self._name)
        if self._inbox:
            self._inbox.put(None)
        self._job = self._inbox = None

    async def _wait_for(self, name: str, job: asyncio.Future[Any]) -> Any:
        self._name, self._job = name, job
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            if self._job is job:
                self.close()
            raise
        finally:
            if self._job is job:
                self._job = None

    def _on_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        job = loop.create_future()

        def work() -> None:
            value = attempt(function)
            with contextlib.suppress(RuntimeError):  # the worker is stopping
                loop.call_soon_threadsafe(job.set_result, value)

        if not self._inbox:
            self._inbox = queue.SimpleQueue()
            # An executor's threads are waited for at exit, and this one may never end.
            threading.Thread(target=_serve, args=[self._inbox], daemon=True).start()
        self._inbox.put(work)
        return job


def _serve(inbox: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while work := inbox.get():
        work()
