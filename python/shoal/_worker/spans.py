"""Stretches of time that the user names."""

from contextlib import AbstractContextManager

from shoal import _core
from shoal._runtime import Runtime, runtimes

from . import state


def span(name: str) -> AbstractContextManager[None]:
    """Records the time that a `with` block takes, for the dashboard, the trace, the summary and the metrics.

    It works in the driver and in workers, in any thread or task, and does nothing outside a run.
    """
    if not isinstance(name, str):
        raise TypeError(f"a span's name is a string, not {name!r}")
    return _Span(name.encode(errors="backslashreplace"))


class _Span:
    def __init__(self, name: bytes) -> None:
        self._name = name
        self._open: tuple[Runtime, _core.Span, int] | None = None

    def __enter__(self) -> None:
        if self._open:
            raise RuntimeError("this span is open already. Call shoal.span() anew for each `with` block.")
        if joined := runtimes():
            parent = state.enclosing_span.get()
            begun = joined[0].node.begin_span(self._name, state.acting().guest, parent)
            self._open = joined[0], begun, parent
            state.enclosing_span.set(begun.id)

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if self._open:
            (runtime, begun, parent), self._open = self._open, None
            # Not by a token, since a generator's block may end in another context than it began in.
            if state.enclosing_span.get() == begun.id:
                state.enclosing_span.set(parent)
            if runtime.joined:
                runtime.node.end_span(begun, raised not in (None, GeneratorExit))

    def __call__(self, function: object) -> None:
        raise TypeError("shoal.span() is no decorator. Put `with shoal.span(...):` inside the function.")
