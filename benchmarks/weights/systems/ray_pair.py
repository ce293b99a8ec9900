"""A source and a target as Ray actors, for both of Ray's transports."""

from typing import Any

import ray

from benchmarks.systems import ray_actors
from benchmarks.weights.stores import Store, flat_like
from benchmarks.weights.systems import Variants
from benchmarks.weights.workloads import Setup

BUCKETS = 8


class RayStore(Store):
    def __init__(self, setup: Setup, is_source: bool) -> None:
        super().__init__(setup, is_source)
        self.flat = flat_like(self.tensors)
        self._list = list(self.tensors.values())

    def bucket(self, index: int, buckets: int) -> list[Any]:
        return self._list[len(self._list) * index // buckets : len(self._list) * (index + 1) // buckets]


class RayPair:
    """Its actors have `give` and `take` for a bucket, and `give_packed` and `take_packed`."""

    def __init__(self, setup: Setup, actor: type[RayStore]) -> None:
        ray_actors.start(2)
        remote: Any = ray.remote(actor).options(num_cpus=1, enable_task_events=False)
        self._source, self._target = remote.remote(setup, True), remote.remote(setup, False)

    def variants(self) -> Variants:
        return {
            "per tensor, one call": lambda: self._push(1),
            # The target then copies one bucket while the source sends the next.
            f"per tensor, {BUCKETS} calls": lambda: self._push(BUCKETS),
            "one buffer": lambda: ray.get(self._target.take_packed.remote(self._source.give_packed.remote())),
        }

    def change(self, step: int) -> None:
        ray.get([actor.change.remote(step) for actor in (self._source, self._target)])

    def check(self) -> None:
        ray.get(self._target.check.remote())

    def close(self) -> None:
        ray.shutdown()

    def _push(self, buckets: int) -> None:
        give, take = self._source.give.remote, self._target.take.remote
        ray.get([take(give(index, buckets), index, buckets) for index in range(buckets)])
