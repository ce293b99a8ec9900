"""Monarch's actor meshes on this host."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monarch.actor import Actor, endpoint, shutdown_context, this_host  # type: ignore[import-untyped]

from benchmarks.actor import Probe

if TYPE_CHECKING:
    from benchmarks.actor import Rows


class MonarchProbe(Actor):  # type: ignore[misc]
    # Monarch needs its own base class; the methods are the same functions.
    empty = endpoint(Probe.empty)
    compute = endpoint(Probe.compute)
    pid = endpoint(Probe.pid)
    total = endpoint(Probe.total)


class Group:
    def __init__(self, size: int) -> None:
        self._size = size
        self._mesh: Any = this_host().spawn_procs({"rank": size}).spawn("probe", MonarchProbe)

    def pids(self) -> list[int]:
        return list(self._mesh.pid.call().get().values())

    def call_one(self) -> Callable[[], object]:
        empty = self._mesh.slice(rank=0).empty.call_one
        return lambda: empty().get()

    def call_all(self) -> Callable[[], object]:
        empty = self._mesh.empty.call
        return lambda: empty().get()

    def pipeline(self, calls: int) -> Callable[[], object]:
        empty = self._mesh.slice(rank=0).empty.call_one
        return lambda: [future.get() for future in [empty() for _ in range(calls)]]

    def scatter(self, like: Rows) -> Callable[[Rows], list[int]]:
        totals = [self._mesh.slice(rank=rank).total.call_one for rank in range(self._size)]
        step = len(like) // self._size

        def run(batch: Rows) -> list[int]:
            futures = [total(batch[rank * step : (rank + 1) * step]) for rank, total in enumerate(totals)]
            return [future.get() for future in futures]

        return run

    def compute_all(self, seconds: float) -> Callable[[], object]:
        compute = self._mesh.compute.call
        return lambda: compute(seconds).get()

    def stop(self) -> None:
        shutdown_context().get()
