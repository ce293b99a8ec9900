"""Results that verl can take for Ray's.

verl's dispatch functions, futures and managers test for `ray.ObjectRef` and call `ray.get`, on lists that may
mix several groups' results. They have no hook for another kind, so `ray.get` is wrapped.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Generator
from typing import Any

import ray

import shoal

_TURN_SECONDS = 0.005


class Call:
    """In another call's arguments it becomes its results, once, however many Refs share it."""

    __slots__ = ("future",)

    def __init__(self, future: shoal.Future[list[Any]]) -> None:
        self.future = future

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (shoal.after(self.future),)


class Ref:
    """One rank's result. It is ready when every rank's is."""

    __slots__ = ("_call", "_index")

    def __init__(self, call: Call | list[Any], index: int) -> None:
        self._call, self._index = call, index

    # Not a subclass: Ray's native code would take that for one of its own, and wait for it for ever.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return ray.ObjectRef

    def result(self, timeout: float | None = None) -> Any:
        call = self._call
        return (call.future.result(timeout) if isinstance(call, Call) else call)[self._index]

    def __await__(self) -> Generator[Any, None, Any]:
        if isinstance(self._call, Call):
            yield from self._call.future.__await__()
        return self.result()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self._call, self._index)

    def __deepcopy__(self, memo: object) -> Ref:
        return self


@functools.cache
def extend_ray_get() -> None:
    """Calls with no Ref in them pass through untouched, and those with only Refs never start Ray."""
    stock: Any = ray.get

    @functools.wraps(stock)
    def get(object_refs: Any, *, timeout: float | None = None, **options: Any) -> Any:
        if type(object_refs) is Ref:
            return get([object_refs], timeout=timeout)[0]
        if not isinstance(object_refs, list) or Ref not in map(type, object_refs):
            return stock(object_refs, timeout=timeout, **options)
        try:
            theirs = _wait(object_refs, timeout, lambda refs, left: stock(refs, timeout=left, **options))
        except shoal.WaitTimeout as error:
            raise ray.exceptions.GetTimeoutError(str(error)) from None
        return [ref.result() if type(ref) is Ref else theirs[ref] for ref in object_refs]

    ray.get = get


def _wait(refs: list[Any], timeout: float | None, fetch: Callable[[list[Any], Any], Any]) -> dict[Any, Any]:
    """Returns the values of Ray's. Any failure is raised at once: the other calls may be waiting on it."""
    futures = {ref._call.future for ref in refs if type(ref) is Ref and type(ref._call) is Call}
    others = list({ref for ref in refs if type(ref) is not Ref})
    began, values = time.monotonic(), dict[Any, Any]()

    def left() -> float | None:
        return None if timeout is None else max(0.0, began + timeout - time.monotonic())

    while futures and others and left() != 0:
        ready, others = ray.wait(others, timeout=_TURN_SECONDS)
        values.update(zip(ready, fetch(ready, None), strict=True))
        for future in [future for future in futures if future.done()]:
            future.result()
            futures.remove(future)
    for future in shoal.as_completed(futures, left()) if len(futures) > 1 else futures:
        future.result(left())
    return values | dict(zip(others, fetch(others, left()), strict=True)) if others else values
