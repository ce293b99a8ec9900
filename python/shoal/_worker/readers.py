"""Keeps a push from writing while any thread or task of this worker reads the weights."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from . import state

T = TypeVar("T")


class Block:
    """A stretch of work that reads. It stands in the way of pushes into its `actor`, or with none, of all."""

    def __init__(self, name: str, actor: state.HostedActor | None = None) -> None:
        self.name, self.actor = name, actor


class Readers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: set[Block] = set()
        self._held_back: dict[Block, Callable[[], object]] = {}
        self._written: state.HostedActor | None = None  # by the push that waits or runs
        self._wake_push: Callable[[], object] = bool

    def open(self, block: Block, then: Callable[[], object], *, may_wait: bool = True) -> None:
        """Calls `then` once it is open, on any thread. One inside another never waits."""
        outer = {enclosing.get(), getattr(_job, "block", None)}
        with self._lock:
            if may_wait and self._is_in_the_way(block) and self._open.isdisjoint(outer):
                self._held_back[block] = then
                return
            self._open.add(block)
        then()

    def close(self, block: Block) -> None:
        """Also one that was never opened."""
        with self._lock:
            self._open.discard(block)
            self._held_back.pop(block, None)
            self._wake_push()

    def hold_back(self, actor: state.HostedActor) -> None:
        with self._lock:
            self._written = actor

    def let_through(self) -> None:
        with self._lock:
            held, self._held_back, self._written = self._held_back, {}, None
            self._open.update(held)
        for then in held.values():
            then()

    def in_the_way(self) -> list[str]:
        with self._lock:
            return [block.name for block in self._open if self._is_in_the_way(block)]

    async def wait_for_one(self, seconds: float) -> None:
        """Until a block closes."""
        import asyncio  # slow, and a worker with no async method may never come here

        loop, closed = asyncio.get_running_loop(), asyncio.Event()
        with self._lock:
            self._wake_push = lambda: loop.call_soon_threadsafe(closed.set)
        try:
            if self.in_the_way():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(closed.wait(), seconds)
        finally:
            with self._lock:
                self._wake_push = bool

    def _is_in_the_way(self, block: Block) -> bool:
        return self._written is not None and block.actor in (None, self._written)


class ReadingExecutor(ThreadPoolExecutor):
    """The loop's default, which `asyncio.to_thread` uses. Each job is a block, and so sees one version."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        block, outcome = Block(f"{_name_of(function)}() in asyncio.to_thread", state.acting()), Future[T]()

        def run() -> None:
            _job.block = block
            try:
                if outcome.set_running_or_notify_cancel():
                    outcome.set_result(function(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                readers.close(block)

        def start() -> None:
            try:
                ThreadPoolExecutor.submit(self, run)
            except RuntimeError as error:  # it was shut down, or no thread could be had
                readers.close(block)
                outcome.set_exception(error)

        # A job that is held back must not take a thread, which an open block may need.
        readers.open(block, start)
        return outcome


def _name_of(job: Any) -> str:
    function = next(iter(getattr(job, "args", ())), job)  # `to_thread` gives partial(context.run, function)
    return str(getattr(function, "__qualname__", type(function).__name__))


readers = Readers()
enclosing: ContextVar[Block | None] = ContextVar("reading", default=None)
_job = threading.local()
