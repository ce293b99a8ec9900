"""Keeps a push from writing while any thread or task of this worker reads the weights."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from shoal._errors import Incomplete

from . import state

T = TypeVar("T")


class Block:
    """A stretch of work that reads. It stands in the way of pushes into its `actor`, or with none, of all."""

    def __init__(self, name: str, actor: state.HostedActor | None = None) -> None:
        self.name, self.actor = name, actor
        self.is_nested = False

    @property
    def is_counted(self) -> bool:
        return self.actor is None and not self.is_nested


class Readers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: set[Block] = set()
        self._held_back: dict[Block, Callable[[], object]] = {}
        self._written: state.HostedActor | None = None  # by the push that waits or runs
        self.opened = 0  # outermost reading() blocks, since the last push
        self._most = 0  # of those that are let in while a push waits
        self._wake_push: Callable[[], object] = bool
        self.on_push: set[Callable[[], object]] = set()  # called on the main thread, as one begins to wait

    def open(self, block: Block, then: Callable[[], object], *, may_wait: bool = True) -> None:
        """Calls `then` once it is open, on any thread. One inside another never waits."""
        outer = {state.enclosing_block.get(), getattr(_job, "block", None)}
        with self._lock:
            block.is_nested = not self._open.isdisjoint(outer)
            if (
                may_wait
                and self._is_in_the_way(block)
                and not (block.is_nested or self._may_be_needed(block) or self._is_let_in(block))
            ):
                self._held_back[block] = then
                return
            self._admit(block)
        then()

    def close(self, block: Block) -> None:
        """Also one that was never opened."""
        with self._lock:
            self._open.discard(block)
            self._held_back.pop(block, None)
            self._wake_push()

    def hold_back(self, actor: state.HostedActor, most: int = 0) -> None:
        """Another rank may be in a block that needs this one. So with `most`, blocks are let in until that
        many have been opened, and so are the jobs that wait."""
        let_in = []
        with self._lock:
            self._written, self._most = actor, most
            for block in list(self._held_back) if most else ():
                if not block.is_counted or self._is_let_in(block):
                    self._admit(block)
                    let_in.append(self._held_back.pop(block))
            self._wake_push()
        for then in let_in:
            then()
        for nudge in list(self.on_push):
            nudge()

    def awaits_this_task(self) -> bool:
        """Whether a push waits for the block that the caller is in."""
        return self._written is not None and state.enclosing_block.get() in self._open

    def let_through(self) -> None:
        with self._lock:
            held, self._held_back, self._written = self._held_back, {}, None
            self.opened = self._most = 0
            for block in held:
                self._admit(block)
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

    def _admit(self, block: Block) -> None:
        self._open.add(block)
        self.opened += block.is_counted

    def _is_let_in(self, block: Block) -> bool:
        return block.is_counted and self.opened < self._most

    def _may_be_needed(self, block: Block) -> bool:
        """A request that holds a block may be waiting for an engine's task, and so for that one's jobs."""
        return block.actor is not None and any(one.is_counted for one in self._open)

    def _is_in_the_way(self, block: Block) -> bool:
        return self._written is not None and block.actor in (None, self._written)


class ReadingExecutor(ThreadPoolExecutor):
    """The loop's default, which `asyncio.to_thread` uses. Each job is a block, and so sees one version."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        actor, may_mend = state.acting(), state.in_push.get()
        block, outcome = Block(f"{_name_of(function)}() in asyncio.to_thread", actor), Future[T]()

        def run() -> None:
            _job.block = block
            try:
                if not outcome.set_running_or_notify_cancel():
                    return
                if not may_mend and state.HALF_WRITTEN in list(actor.unusable_weights.values()):
                    raise Incomplete(state.HALF_WRITTEN)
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
_job = threading.local()
