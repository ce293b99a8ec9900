"""Shoal's pools and queues."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import shoal
from benchmarks.serving import pools, queues
from benchmarks.serving.queues import GROUP, Load


class End:
    def __init__(self, queue: shoal.Queue[queues.Item]) -> None:
        self._queue = queue

    def put(self, load: Load) -> None:
        for put in [self._queue.put(item) for item in load.items()]:
            put.result()

    def take(self, load: Load) -> int:
        return sum(queues.checksum(self._queue.take(GROUP).result()) for _ in range(load.count // GROUP))


class Running:
    def __init__(self, cluster: shoal.Cluster, is_on_hosts: bool) -> None:
        self.cluster, self._hosts = cluster, 2 if is_on_hosts else 1

    def pool(self, member: type, size: int) -> pools.Ways:
        pool = self.cluster.spawn(member, size)().ready().pool()

        def call_each(method: str, values: Sequence[Any]) -> list[Any]:
            call = pool.call(method)
            return [future.result() for future in [call(value) for value in values]]

        return {"call": call_each}

    def queue(self) -> queues.Ways:
        ends = self.cluster.spawn(End, 2, hosts=self._hosts)(self.cluster.queue("items"))
        put, take = ends[0].one(End.put), ends[1].one(End.take)

        def run(load: Load) -> int:
            taken = take(load)
            put(load).result()
            return taken.result()

        return {"put": run}


@contextlib.contextmanager
def started(is_on_hosts: bool) -> Iterator[Running]:
    start = shoal.start
    if is_on_hosts:
        from benchmarks.hosts.calls import plain_engine

        start = plain_engine.start
    with start() as cluster:
        yield Running(cluster, is_on_hosts)
