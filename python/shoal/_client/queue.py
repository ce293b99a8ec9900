"""A handle on a queue, and the futures of its puts and takes."""

from __future__ import annotations

import pickle
import time
from collections.abc import Generator
from typing import Any, Generic, TypeVar

from shoal import _core
from shoal._client.future import Future
from shoal._errors import Cancelled, HostLost
from shoal._runtime import Runtime, runtime_of
from shoal._util.checks import checked_count

T = TypeVar("T")


class Queue(Generic[T]):
    """First in, first out, between any processes of a run. Get it from `cluster.queue()`.

    Items stay on their producer's host until they are read. Each is taken once, and outlives its producer.
    """

    __module__ = "shoal"

    def __init__(self, runtime: Runtime, name: str, number: int, items: int, size: int) -> None:
        self.name = name
        self._runtime, self._number, self._items, self._bytes = runtime, number, items, size
        self._put = runtime.node.queue_route(number, _core.CallKind.put)
        self._take = runtime.node.queue_route(number, _core.CallKind.take)

    def put(self, item: T) -> Future[None]:
        """Copies the item now, and is done when there was room for it. Raises `QueueClosed` after `close`."""
        began = time.monotonic_ns()
        if (blob := _core.dump_plain(self._runtime.node, item)) is None:
            blob = self._pack(item)
        if len(blob) > self._bytes:
            raise ValueError(
                f"an item of {len(blob):,} bytes can never fit in queue '{self.name}', which holds "
                f"{self._bytes:,}. Put smaller items, or raise its bytes=."
            )
        return _AtQueue(self._put.put(blob, time.monotonic_ns() - began), _nothing)

    def take(self, count: int) -> Future[list[T]]:
        """The oldest items, once there are that many. It can feed `rows`, `map` and `after` unread.

        They leave the queue for good only when the future is read, or a call that it feeds starts. If it is
        cancelled or dropped before that, or this process dies, they keep their place.
        """
        if type(count) is not int or count < 1:
            count = checked_count("take()'s count", count)
        if count > self._items:
            raise ValueError(
                f"take({count}) can never be served: queue '{self.name}' holds {self._items} items"
            )
        return _Take(self._take.take(count), list)

    def close(self) -> None:
        """Puts that were already made are let in. Takers get what is left, and then an empty list."""
        self._runtime.node.close_queue(self._number)

    @property
    def lost(self) -> int:
        """How many items were lost with their hosts. Such a loss fails the program, unless this is read."""
        return self._runtime.node.count(_core.Counted.lost_items, self._number)

    def __len__(self) -> int:
        return self._runtime.node.count(_core.Counted.items, self._number)

    def __repr__(self) -> str:
        return f"<shoal.Queue '{self.name}'>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, (self._runtime.run, self.name, self._number, self._items, self._bytes)

    def _pack(self, item: T) -> _core.Blob:
        from shoal._serde.pickling import Pickler  # slow to import, and many workers never need it

        try:
            return Pickler(self._runtime).pack(item)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise TypeError(f"this item cannot be put in queue '{self.name}': {error}") from error


class _AtQueue(Future[T]):
    """As with asyncio's own queues, cancelling the task that awaits it cancels it."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        try:
            return (yield from super().__await__())
        except (asyncio.CancelledError, HostLost):
            self._call.begin_cancel()
            raise


class _Take(_AtQueue[list[T]]):
    __slots__ = ()

    def result(self, timeout: float | None = None) -> list[T]:
        try:
            items = super().result(timeout)
        except HostLost:
            self._call.begin_cancel()  # those from other hosts can be taken again
            raise
        except (TimeoutError, KeyboardInterrupt) as error:
            # A traceback that held the take would keep it from being dropped, and so ahead of the next one.
            del self
            error.with_traceback(None)
            raise
        except Exception:
            if self.done():
                self._call.keep_items()  # or one that cannot be unpickled would fail every taker in turn
            raise
        if not self._call.keep_items():
            cancelled = Cancelled("the take was cancelled, and its items are still in their queue")
            cancelled.started = False
            raise cancelled
        return items

    def __del__(self) -> None:
        self._call.let_go()


def _nothing(_: list[Any]) -> None:
    return None


def _rejoin(run: str, *fields: Any) -> Queue[Any]:
    return Queue(runtime_of(run), *fields)
