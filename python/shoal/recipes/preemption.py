"""Keeps `shoal.Terminated` out of the stretches in which the driver and its workers disagree on the step."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A SIGTERM that comes during the block takes effect at its end."""
    if threading.current_thread() is not threading.main_thread():  # where no handler runs anyway
        yield
        return
    arrived: list[int] = []
    handler = signal.signal(signal.SIGTERM, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
    if arrived:
        signal.raise_signal(signal.SIGTERM)
