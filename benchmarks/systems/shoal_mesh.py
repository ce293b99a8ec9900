"""Shoal, through its public API."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import shoal
from benchmarks.actor import Probe

if TYPE_CHECKING:
    from benchmarks.actor import Rows
    from benchmarks.systems import Relay


class Group:
    def __init__(self, size: int) -> None:
        self._cluster = shoal.start()
        self._mesh = self._cluster.spawn(Probe, size)()

    def pids(self) -> list[int]:
        return self._mesh.all(Probe.pid)().result()

    def call_one(self) -> Callable[[], object]:
        empty = self._mesh.one(Probe.empty)
        return lambda: empty().result()

    def call_all(self) -> Callable[[], object]:
        empty = self._mesh.all(Probe.empty)
        return lambda: empty().result()

    def pipeline(self, calls: int) -> Callable[[], object]:
        empty = self._mesh.one(Probe.empty)
        return lambda: [future.result() for future in [empty() for _ in range(calls)]]

    def scatter(self, like: Rows) -> Callable[[Rows], list[int]]:
        total = self._mesh.all(Probe.total)
        return lambda batch: total(shoal.rows(batch)).result()

    def send(self, method: str) -> Callable[[object], object]:
        call = self._mesh.one(getattr(Probe, method))
        return lambda value: call(value).result()

    def compute_all(self, seconds: float) -> Callable[[], object]:
        compute = self._mesh.all(Probe.compute)
        return lambda: compute(seconds).result()

    def relay(self, shape: tuple[int, int]) -> Relay:
        half = len(self._mesh) // 2
        sources, targets = self._mesh[:half], self._mesh[half:]
        refill, give, total = sources.all(Probe.refill), sources.map(Probe.give), targets.all(Probe.total)
        ranks = list(range(half))
        return lambda: refill(shape).result(), lambda: total(shoal.rows(give(ranks))).result()

    def kill_one(self) -> None:
        with contextlib.suppress(shoal.WorkerDied):
            self._mesh[0].one(Probe.die)().result()

    def restart(self) -> None:
        self._mesh.restart()

    def hang(self) -> list[str]:
        self._mesh.all(Probe.hang)(shoal.each([rank == 0 for rank in range(len(self._mesh))]))
        return [sys.executable, "-m", "shoal", "doctor", self._cluster.name]

    def stop(self) -> None:
        self._cluster.stop()
