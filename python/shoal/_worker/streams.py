"""Generators that run a few items at a time, as their reader allows."""

from collections.abc import Callable, Iterator
from typing import Protocol

from shoal._errors import Error

from . import state
from .request import Request

_END = object()


class OpenStream(Protocol):
    request: Request

    def resume(self, items: int) -> None: ...
    def close(self) -> None: ...


class PlainStream:
    def __init__(self, request: Request, items: Iterator[object], on_end: Callable[[], object]) -> None:
        self.request = request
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
                if self.request.work.may_stop_early or (item := next(self._items, _END)) is _END:
                    break
                if state.enclosing_block.get():
                    self._refuse_open_block()
                self.request.send_item(item)
            else:
                return
        except BaseException as error:
            self._on_end()
            self.request.fail(error)
        else:
            self.close()

    def _refuse_open_block(self) -> None:
        getattr(self._items, "close", bool)()
        raise Error(
            "a plain generator cannot yield inside weights.reading(): a push would wait for it for ever. "
            "No push lands between two of its yields; to hold one version across them, make it async."
        )

    def close(self) -> None:
        self._on_end()
        try:
            if close := getattr(self._items, "close", None):
                close()
            self.request.succeed(None)
        except BaseException as error:
            self.request.fail(error)
