"""Keeps Ctrl-C, and whatever else a signal handler may raise, out of a change that must be whole."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from shoal import _core

from . import timeouts

_SIGNALS = sorted(signal.valid_signals() - {_core.STACK_SIGNAL})


class _Hold:
    """Stands in for the handlers. Once it is over it only passes signals on, so it can be left behind."""

    def __init__(self) -> None:
        handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self.handlers: dict[int, Callable[..., Any]] = {n: it for n, it in handlers.items() if callable(it)}
        self.is_on = False
        self._came_at: dict[int, float] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_on:
            waited = time.monotonic() - self._came_at.setdefault(number, time.monotonic())
            if number != signal.SIGINT or waited < timeouts.SECOND_CTRL_C:
                return
            del self._came_at[number]
        self.handlers[number](number, frame)

    def lift(self) -> None:
        self.is_on = False
        with contextlib.ExitStack() as each:
            while self._came_at:
                number, _ = self._came_at.popitem()
                each.callback(self.handlers[number], number, None)


def _present_hold() -> _Hold | None:
    return _hold if _hold and _hold.is_on and threading.current_thread() is threading.main_thread() else None


_hold: _Hold | None = None


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Signal handlers run at the end of this block, not inside it."""
    global _hold
    if _present_hold() or threading.current_thread() is not threading.main_thread():
        yield
        return
    hold, outer = _Hold(), _hold
    try:
        for number in hold.handlers:
            _core.swap_handler(number, hold)
        _hold, hold.is_on = hold, True
        yield
    finally:
        try:
            _hold, hold.is_on = outer, False
            for number, handler in hold.handlers.items():
                if signal.getsignal(number) is hold:
                    _core.swap_handler(number, handler)
        finally:
            hold.lift()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """For a long wait inside `held`. The code around it undoes what has been done."""
    if not (hold := _present_hold()):
        yield
        return
    try:
        hold.lift()
        yield
    finally:
        hold.is_on = True
