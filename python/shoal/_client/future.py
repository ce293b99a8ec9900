"""Results that are on their way."""

from __future__ import annotations

import functools
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from typing import Any, Generic, NoReturn, TypeVar

from shoal import _core
from shoal._client.wait_timeouts import timeout_of
from shoal._errors import Error, WaitTimeout

R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)

_PENDING: Any = object()


class Future(Generic[T_co]):
    """The result of a call: block on `result()`, or await it. Dropping it does not cancel the call."""

    __module__ = "shoal"
    __slots__ = ("__weakref__", "_call", "_combine", "_value")

    def __init__(self, call: _core.Call, combine: Callable[[list[Any]], T_co]) -> None:
        self._call = call
        self._combine = combine  # makes the result from each group's value, here or in a worker
        self._value: T_co = _PENDING

    def result(self, timeout: float | None = None) -> T_co:
        """Raises what the method raised, `WorkerDied`, or a `WaitTimeout` that says who is missing."""
        if self._value is _PENDING:
            values = self._call.values(timeout)
            if values is None:
                if (error := _error_of(self._call, timeout)) is None:
                    return self.result()  # it has just finished
                try:
                    raise error
                except Exception:
                    # A bare raise adds no frame, so the traceback ends in the user's code.
                    error.with_traceback(None)
                    raise
                finally:
                    del error
            self._value = values if self._combine is list else self._combine(values)  # type: ignore[assignment]
        return self._value

    def done(self) -> bool:
        return self._call.wait(0)

    def cancel(self, *, running: bool = False) -> bool:
        """Cancels the call on all its ranks, if none has started it. Returns whether it is now cancelled.

        Either way, a stop will not wait for it, and its error will not fail the program.

        Args:
            running: Also end an async method that has started, and the calls that it made and awaits, but
                never a push. In a pool this ends a plain method too, by replacing its member.
        """
        return self._call.cancel(running)

    def __await__(self) -> Generator[Any, None, T_co]:
        if not self.done():
            yield from _awaiting().ready(self._call).__await__()
        if elsewhere := self._call.results_elsewhere():
            yield from _awaiting().fetched(elsewhere).__await__()
        return self.result()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Future cannot be sent. Pass shoal.after(future) or shoal.rows(future), or take its result()"
        )


class Stream(Generic[T_co]):
    """A generator's items, as they are made. Iterate it with `for` or `async for`; dropping it closes it."""

    __module__ = "shoal"

    def __init__(self, call: _core.Call) -> None:
        self._call = call
        self._closed = False

    def __iter__(self) -> Iterator[T_co]:
        while True:
            self._call.wait_for_item(block=True)
            item, ended = self._take()
            if ended:
                return
            if item is not None:
                yield item.load(sole_reader=True)

    async def __aiter__(self) -> AsyncIterator[T_co]:
        from shoal._client.awaiting import fetched, ready

        while True:
            item, ended = self._take()
            if ended:
                return
            if item is not None:
                if not item.is_here:
                    await fetched([item])
                yield item.load(sole_reader=True)
            elif not self._call.wait_for_item(block=False):
                await ready(self._call)

    def close(self) -> None:
        """Drops the unread items and closes the generator."""
        self._closed = True
        self._call.close_stream()

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be sent. Pass the mesh, and let the worker open the stream")

    def _take(self) -> tuple[_core.Blob | None, bool]:
        """The next item, unless another reader took it first, and whether the stream has ended."""
        item = self._call.take_item()
        if item is not None or self._closed or not self._call.wait(0):
            return item, item is None and self._closed
        item = self._call.take_item()  # it may have come with the end
        if item is None and (error := _error_of(self._call)) is not None:
            raise error
        return item, item is None


def as_completed(futures: Iterable[Future[R]], timeout: float | None = None) -> Iterator[Future[R]]:
    """Yields each future once it is done. `timeout` is for all of them, counted from this call."""
    waiting = dict(enumerate(dict.fromkeys(futures)))
    total = len(waiting)
    watcher = _core.Watcher()
    for token, future in waiting.items():
        if not isinstance(future, Future):
            raise TypeError(f"as_completed() takes shoal.Futures, not a {type(future).__name__}")
        future._call.refuse_waiting_on_self()
        watcher.watch(future._call, token)
    deadline = None if timeout is None else time.monotonic() + timeout

    def completed() -> Iterator[Future[R]]:
        while waiting:
            first = next(iter(waiting.values()))._call
            tokens = watcher.take_ready(None if deadline is None else deadline - time.monotonic(), first)
            if not tokens and (explanation := first.explain()):
                for future in waiting.values():
                    future._call.abandon()
                missing = f"{len(waiting)} of {total} futures"
                raise timeout_of(first, f"{missing} not done after {timeout:g} s. The first: {explanation}")
            for token in tokens:
                yield waiting.pop(token)

    return completed()


@functools.cache
def _awaiting() -> Any:
    """Late, since asyncio is slow to import, and once, since even a repeated import slows a call."""
    from shoal._client import awaiting

    return awaiting


def _error_of(call: _core.Call, timeout: float | None = None) -> Exception | None:
    if (failure := call.failure()) is not None:
        from shoal._serde.failures import exception_for

        if isinstance(error := exception_for(failure), Error):
            error.started = call.started
        return error
    if timeout is not None and (explanation := call.explain()):
        call.abandon()
        return timeout_of(call, f"no result after {timeout:g} s: {explanation}")
    if timeout and call.results_elsewhere():
        return WaitTimeout(f"no result after {timeout:g} s: it is still on its way from another host")
    return None
