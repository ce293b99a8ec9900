"""An episode's time limit, whose clock stands while it waits for something that others keep busy."""

import asyncio
import contextlib
from collections.abc import Iterator


class TimeLimit:
    def __init__(self) -> None:
        self._timeout = asyncio.timeout(None)
        self._seconds: float | None = None
        self._left = 0.0  # while it is paused
        self._pauses = 0

    def start(self, seconds: float | None) -> asyncio.Timeout:
        self._timeout, self._seconds = asyncio.timeout(seconds), seconds
        return self._timeout

    def restart(self) -> None:
        self._left = self._seconds or 0.0
        self._go_on()

    def end(self) -> None:
        self._seconds = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def pause(self) -> None:
        if self._is_running and (when := self._timeout.when()) is not None:
            self._left = when - asyncio.get_running_loop().time()
            self._timeout.reschedule(None)
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self._go_on()

    @property
    def _is_running(self) -> bool:
        return self._seconds is not None and not self._pauses and not self._timeout.expired()

    def _go_on(self) -> None:
        if self._is_running:
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._left)
