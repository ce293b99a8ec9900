"""Stretches of time that the user names."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from ._runtime import runtimes
from ._worker import state

_enclosing: ContextVar[int] = ContextVar("span", default=0)


def span(name: str) -> contextlib.AbstractContextManager[None]:
    """Records the time that a `with` block takes, for the dashboard, the trace, the summary and the metrics.

    It works in the driver and in workers, in any thread or task, and does nothing outside a run.
    """
    if not isinstance(name, str):
        raise TypeError(f"a span's name is a string, not {name!r}")
    return _span(name)


@contextlib.contextmanager
def _span(name: str) -> Iterator[None]:
    if not (joined := runtimes()):
        yield
        return
    runtime, parent, raised = joined[0], _enclosing.get(), True
    begun = runtime.node.begin_span(name.encode(errors="backslashreplace"), state.acting().guest, parent)
    _enclosing.set(begun.id)
    try:
        yield
        raised = False
    except GeneratorExit:  # a stream that its reader has closed
        raised = False
        raise
    finally:
        # Not by its token, since a generator's block may end in another context than it began in.
        _enclosing.set(parent)
        if runtime.joined:
            runtime.node.end_span(begun, raised)
