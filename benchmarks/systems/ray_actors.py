"""Ray's ordinary actor calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray

from benchmarks.actor import Probe

if TYPE_CHECKING:
    from benchmarks.actor import Rows
    from benchmarks.systems import Relay


def start(actors: int) -> None:
    # Ray starts one worker per CPU ahead of time: exactly those that the actors will use.
    ray.init(
        address="local",
        num_cpus=actors,
        num_gpus=0,
        include_dashboard=False,
        log_to_driver=False,
        _system_config={"enable_metrics_collection": False, "task_events_report_interval_ms": 0},
    )


class Group:
    def __init__(self, size: int) -> None:
        start(size)
        self._class: Any = ray.remote(Probe).options(num_cpus=1, enable_task_events=False)
        self._actors = [self._class.remote() for _ in range(size)]

    def pids(self) -> list[int]:
        return ray.get([actor.pid.remote() for actor in self._actors])

    def call_one(self) -> Callable[[], object]:
        empty = self._actors[0].empty.remote
        return lambda: ray.get(empty())

    def call_all(self) -> Callable[[], object]:
        empties = [actor.empty.remote for actor in self._actors]
        return lambda: ray.get([empty() for empty in empties])

    def pipeline(self, calls: int) -> Callable[[], object]:
        empty = self._actors[0].empty.remote
        return lambda: ray.get([empty() for _ in range(calls)])

    def scatter(self, like: Rows) -> Callable[[Rows], list[int]]:
        totals = [actor.total_of_part.remote for actor in self._actors]

        def run(batch: Rows) -> list[int]:
            # One put, read in place by every rank, is faster than a put for each slice.
            shared = ray.put(batch)
            return ray.get([total(shared, rank, len(totals)) for rank, total in enumerate(totals)])

        return run

    def send(self, method: str) -> Callable[[object], object]:
        call = getattr(self._actors[0], method).remote
        return lambda value: ray.get(call(value))

    def compute_all(self, seconds: float) -> Callable[[], object]:
        computes = [actor.compute.remote for actor in self._actors]
        return lambda: ray.get([compute(seconds) for compute in computes])

    def relay(self, shape: tuple[int, int]) -> Relay:
        half = len(self._actors) // 2
        sources, targets = self._actors[:half], self._actors[half:]
        pairs = [
            (source.give.remote, target.total.remote) for source, target in zip(sources, targets, strict=True)
        ]
        return (
            lambda: ray.get([source.refill.remote(shape) for source in sources]),
            lambda: ray.get([total(give()) for give, total in pairs]),
        )

    def kill_one(self) -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(self._actors[0].die.remote())

    def restart(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._actors = [self._class.remote() for _ in self._actors]

    def stop(self) -> None:
        ray.shutdown()
