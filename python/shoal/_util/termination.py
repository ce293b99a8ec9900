"""SIGTERM in the driver: a notice, and then a grace period in which workers still take calls."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from shoal import _core
from shoal._errors import Terminated

from . import signals

_graces: list[float] = []  # of the clusters that are running
_blocks: list[bool] = []  # uninterrupted ones that the main thread is in, and whether SIGTERM came meanwhile


def watch(grace: float) -> None:
    """Leaves alone a handler of the program's own."""
    _graces.append(grace)
    if not on_main_thread():
        return
    if _handler() == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _give_notice)
    if _handler() is _give_notice:
        _core.bound_sigterm(round(max(_graces) * 1e9))


def unwatch(grace: float) -> None:
    _graces.remove(grace)
    restore_if_unused()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """`Terminated` is raised at the end of this block, not inside it. The grace period runs meanwhile."""
    if not on_main_thread():
        yield
        return
    _blocks.append(False)
    try:
        yield
    finally:
        if _blocks.pop():
            raise Terminated(128 + signal.SIGTERM)


def _handler() -> object:
    """Even while signals are held."""
    handler = signal.getsignal(signal.SIGTERM)
    return handler.handlers[signal.SIGTERM] if isinstance(handler, signals._Hold) else handler


def restore_if_unused() -> None:
    if not _graces and on_main_thread() and signal.getsignal(signal.SIGTERM) is _give_notice:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _give_notice(number: int, frame: FrameType | None) -> None:
    if _graces:
        _core.report(f"got SIGTERM. This run has {max(_graces):g} s to end.")
    if not _blocks:
        raise Terminated(128 + signal.SIGTERM)
    _blocks[0] = True


def _forget_in_fork() -> None:
    _graces.clear()
    restore_if_unused()


os.register_at_fork(after_in_child=_forget_in_fork)
