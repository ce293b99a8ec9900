"""Ray's `ActorPool` and `ray.util.queue`."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import ray
from ray.util import ActorPool
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from benchmarks.serving import pools, queues
from benchmarks.serving.queues import GROUP, Load
from benchmarks.systems import ray_actors

POLL_SECONDS = 0.002


class End:
    """`Queue.put` waits for each answer, and only `get` waits for items. Its actor can do better."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def put(self, load: Load, way: str) -> None:
        groups = load.groups()
        if way == "references":  # so that the bytes do not pass through the queue's actor
            groups = ([ray.put(group)] for group in groups)
        ray.get([self._queue.actor.put_nowait_batch.remote(group) for group in groups])

    def take(self, load: Load, way: str) -> int:
        count = 1 if way == "references" and load.is_grouped else GROUP
        total = 0
        for _ in range(load.count // GROUP):
            taken = self._get(count)
            if way == "references":
                taken = [item for group in ray.get(taken) for item in group]
            total += queues.checksum(taken)
        return total

    def _get(self, count: int) -> list[Any]:
        first = self._queue.get()
        while count > 1:
            with contextlib.suppress(Empty):
                return [first, *self._queue.get_nowait_batch(count - 1)]
            time.sleep(POLL_SECONDS)
        return [first]


class Running:
    def __init__(self) -> None:
        nodes = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
        self._putters, self._takers = (
            {"scheduling_strategy": node, "num_cpus": 1, "enable_task_events": False}
            for node in (nodes[0], nodes[-1])
        )

    def pool(self, member: type, size: int) -> pools.Ways:
        pool = ActorPool([ray.remote(member).options(**self._putters).remote() for _ in range(size)])

        def call_each(way: str, method: str, values: Sequence[Any]) -> list[Any]:
            return list(getattr(pool, way)(lambda actor, value: getattr(actor, method).remote(value), values))

        return {way: partial(call_each, way) for way in ("map", "map_unordered")}

    def queue(self) -> queues.Ways:
        return self.ways_between(End, ("values", "references"), Queue(actor_options=self._takers))

    def ways_between(self, end: type, ways: Sequence[str], *arguments: Any) -> queues.Ways:
        putter, taker = (
            ray.remote(end).options(**options).remote(*arguments) for options in (self._putters, self._takers)
        )

        def run(way: str, load: Load) -> int:
            return ray.get([taker.take.remote(load, way), putter.put.remote(load, way)])[0]

        return {way: partial(run, way) for way in ways}


@contextlib.contextmanager
def started(is_on_hosts: bool, running: type[Running] = Running) -> Iterator[Running]:
    if is_on_hosts:
        ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False)
    else:
        ray_actors.start(5)
    try:
        yield running()
    finally:
        ray.shutdown()
