"""Gets a member's rank ready for new weights, without keeping its tasks or its worker's queue waiting."""

from __future__ import annotations

import inspect
import time
from collections.abc import Coroutine
from typing import Any

from shoal import _core
from shoal._serde.failures import traceback_of
from shoal._util import timeouts
from shoal._worker import state
from shoal._worker.readers import readers

from ..._transport.round import SLICE_SECONDS
from ..ends import Ends, own_run
from .protocol import Coordinator

_POLL_SECONDS = 0.005  # while no block is open, and one is due

_allowed: dict[str, list[str]] = {}  # by each channel that defers calls: the methods that may still start


class Hold:
    """It defers new calls, runs the `before` hook, holds back new blocks and waits for the open ones.

    The ranks of a member must stop before the same block. So each counts the blocks since its last push,
    and the coordinator makes attempts, each with the least and the most that a rank is to have opened.
    """

    def __init__(self, ends: Ends, coordinator: Coordinator) -> None:
        self._ends, self._coordinator = ends, coordinator
        self._attempt = self._least = self._most = 0
        self._begun = 0  # the attempt that the readers know of
        self._told: object = None
        self.is_held = self._has_task = self._is_in_hook = False
        self._last_active = 0.0
        self._never_reads = False

    def begin(self, attempt: int, least: int, most: int) -> Coroutine[Any, Any, None] | None:
        """Returns the rest of it, unless the rank is ready at once."""
        if not self.is_held:
            self.is_held = True
            allow_only(self._ends.channel, [])
        self._attempt, self._least, self._most = attempt, least, most
        if self._has_task:
            if not self._is_in_hook:
                self._look()
            return None
        try:
            hook = self._ends.pause()
        except Exception as error:
            self._coordinator.tell("fault", traceback_of(error))
            return None
        if hook is None and self._look():
            return None
        self._has_task, self._is_in_hook = True, hook is not None
        return self._wait(hook)

    def allow_async_calls(self) -> None:
        """One may be what ends an open block. Their own blocks still wait for the push."""
        if self.is_held:
            methods = inspect.getmembers_static(type(self._ends.target.actor), _is_async)
            allow_only(self._ends.channel, [name for name, _ in methods])

    def end(self) -> None:
        self.is_held = False
        allow_only(self._ends.channel, None)

    async def _wait(self, hook: Coroutine[Any, Any, None] | None) -> None:
        import asyncio

        state.in_push.set(True)
        speak_at = time.monotonic() + timeouts.STILL_WAITING
        try:
            if hook:
                await hook
            self._is_in_hook = False
            if not self.is_held:  # it was released meanwhile, and is still owed its `after`
                self._coordinator.tell("holding", 0, None, True)
            while self.is_held and not self._look():
                if not (names := readers.in_the_way()):
                    await asyncio.sleep(_POLL_SECONDS)
                    continue
                if time.monotonic() >= speak_at:
                    speak_at = float("inf")
                    _core.report(f"this member lags, since a push is still waiting for {min(names)}")
                await readers.wait_for_one(SLICE_SECONDS)
        except Exception as error:
            self._coordinator.tell("fault", traceback_of(error))
        finally:
            self._has_task = self._is_in_hook = False

    def _look(self) -> bool:
        """Tells the coordinator what is new, and returns whether the rank is ready."""
        now = time.monotonic()
        if self._begun != self._attempt:
            self._begun, self._last_active = self._attempt, now
            readers.hold_back(self._ends.target, self._most)
        if self._least and now > self._last_active + timeouts.NEXT_BLOCK and not readers.in_the_way():
            self._least, self._never_reads = 0, readers.opened == 0
            readers.hold_back(self._ends.target)
        opened = readers.opened  # first, since a thread may open one meanwhile
        if is_reading := bool(readers.in_the_way()):
            self._last_active = now
        self._never_reads = self._never_reads and opened == 0
        is_ready = not is_reading and (opened >= self._least or self._never_reads)
        if self._told != (self._attempt, is_ready):
            self._told = self._attempt, is_ready
            self._coordinator.tell("holding", self._attempt, None if self._never_reads else opened, is_ready)
        return is_ready


def allow_only(channel: str, methods: list[str] | None) -> None:
    """Calls of the actor's other methods stay in the worker's queue. None stands for all."""
    if methods is None:
        _allowed.pop(channel, None)
    else:
        _allowed[channel] = methods
    worker = own_run().node
    assert isinstance(worker, _core.Worker)
    worker.allow_only(list(set.intersection(*map(set, _allowed.values()))) if _allowed else None)


def _is_async(function: object) -> bool:
    function = inspect.unwrap(function) if inspect.isfunction(function) else function
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
