"""Decides when work may begin in a tool worker, and ends a worker that cannot go on."""

import asyncio
import contextlib
import faulthandler
import math
import os
import sys
from collections import Counter, deque
from collections.abc import AsyncIterator
from typing import Any

from shoal.recipes._console import warn

_TIME_TO_END = 1.0  # seconds for abandoned work, once nothing else is left
_BEAT = 0.5


class Gate:
    """A thread cannot be killed. So while one is stuck nothing begins, and when all else has ended, the
    process does. The pool then replaces it, and no other episode has lost anything.
    """

    def __init__(self, longest_freeze: float) -> None:
        self._longest_freeze = longest_freeze
        self._inside = Counter[float]()  # by the crowd that each can bear
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._stuck: dict[asyncio.Future[Any], str] = {}
        self._exit: asyncio.TimerHandle | None = None
        self._beat: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def entered(self, crowd: int | None) -> AsyncIterator[None]:
        """In the order of asking, and among at most `crowd`."""
        most, turn = crowd or math.inf, asyncio.get_running_loop().create_future()
        self._waiting.append((most, turn))
        self._update()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._inside -= Counter([most])
            self._update()

    def abandon(self, job: asyncio.Future[Any], name: str) -> None:
        self._stuck[job] = name
        job.add_done_callback(self._forget)
        self._update()

    def _forget(self, job: asyncio.Future[Any]) -> None:
        self._stuck.pop(job, None)
        self._update()

    def _update(self) -> None:
        while self._waiting and not self._stuck:
            most, turn = self._waiting[0]
            if not turn.cancelled():
                if self._inside.total() >= min([most, *self._inside]):
                    break
                self._inside[most] += 1
                turn.set_result(None)
            self._waiting.popleft()
        if self._exit:
            self._exit.cancel()
        if self._stuck and not self._inside:
            self._exit = asyncio.get_running_loop().call_later(_TIME_TO_END, self._end_process)
        if not self._beat:
            self._watch()

    def _watch(self) -> None:
        """Code that keeps the loop or the interpreter's lock can be ended only from a thread of C's."""
        if self._inside or self._stuck:
            faulthandler.dump_traceback_later(self._longest_freeze + _BEAT, exit=True, file=2)
            self._beat = asyncio.get_running_loop().call_later(_BEAT, self._watch)
        else:
            faulthandler.cancel_dump_traceback_later()
            self._beat = None

    def _end_process(self) -> None:
        warn(f"Ending this process, since {', '.join(sorted(set(self._stuck.values())))} will not stop")
        sys.stdout.flush()
        os._exit(1)
