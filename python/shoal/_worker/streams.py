"""Generators that run a few items at a time, as their reader allows."""

from collections.abc import Callable, Iterator
from typing import Protocol

from . import state
from .request import Job

_END = object()


class OpenStream(Protocol):
    job: Job

    def resume(self, items: int) -> None: ...
    def close(self) -> None: ...


class PlainStream:
    def __init__(self, job: Job, items: Iterator[object], on_end: Callable[[], object]) -> None:
        self.job = job
        self._items = items
        self._on_end = on_end
        self._span = 0

    def resume(self, items: int) -> None:
        # A span that is open at a yield must not enclose the calls that run until it resumes.
        outside = state.enclosing_span.set(self._span)
        try:
            self._make(items)
        finally:
            self._span = state.enclosing_span.get()
            state.enclosing_span.reset(outside)

    def _make(self, items: int) -> None:
        try:
            for _ in range(items):
                if self.job.work.may_stop_early or (item := next(self._items, _END)) is _END:
                    break
                self.job.send_item(item)
            else:
                return
        except BaseException as error:
            self._on_end()
            self.job.fail(error)
        else:
            self.close()

    def close(self) -> None:
        self._on_end()
        try:
            if close := getattr(self._items, "close", None):
                close()
            self.job.succeed(None)
        except BaseException as error:
            self.job.fail(error)
