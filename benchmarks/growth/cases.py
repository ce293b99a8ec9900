"""Each case makes an operation of a given size. The first size is the usual one."""

from collections.abc import Callable
from typing import Any

import numpy as np

import shoal
from benchmarks.actor import Probe

RANKS = 8

Operation = Callable[[], object]


class Store:
    def __init__(self, tensors: int = 0, elements: int = 0) -> None:
        self._tensors = {f"layer.{index}": np.ones(elements, np.float32) for index in range(tensors)}

    def tensors(self) -> dict[str, Any]:
        return self._tensors

    def lengths(self, texts: list[str]) -> list[int]:
        return list(map(len, texts))


def start(cluster: shoal.Cluster, ranks: int) -> Operation:
    def spawn_and_stop() -> None:
        mesh = cluster.spawn(Probe, ranks)()
        mesh.all(Probe.empty)().result()
        mesh.stop()

    return spawn_and_stop


def fanout(cluster: shoal.Cluster, ranks: int) -> Operation:
    empty = cluster.spawn(Probe, ranks)().all(Probe.empty)
    return lambda: empty().result()


def pipeline(cluster: shoal.Cluster, calls: int) -> Operation:
    empty = cluster.spawn(Probe)().one(Probe.empty)
    return lambda: [future.result() for future in [empty() for _ in range(calls)]]


def texts(cluster: shoal.Cluster, rows: int) -> Operation:
    lengths, batch = cluster.spawn(Store, RANKS)().map(Store.lengths), [f"{row:100}" for row in range(rows)]
    return lambda: lengths(batch).result()


def row_bytes(cluster: shoal.Cluster, mib: int) -> Operation:
    total, batch = cluster.spawn(Probe, RANKS)().all(Probe.total), np.ones((mib * 128, 1024), np.int64)
    return lambda: total(shoal.rows(batch)).result()


def _push(cluster: shoal.Cluster, tensors: int, elements: int) -> Operation:
    source, target = (cluster.spawn(Store)(tensors, elements) for _ in range(2))
    channel = shoal.weights.connect(source, Store.tensors, target, Store.tensors)
    return lambda: channel.push().result()


CASES: dict[str, tuple[str, int, Callable[[shoal.Cluster, int], Operation]]] = {
    "start": ("Workers started and stopped", RANKS, start),
    "fanout": ("Ranks in an empty call", RANKS, fanout),
    "pipeline": ("Pipelined calls", 1000, pipeline),
    "texts": ("Rows of 100 characters, mapped over 8 ranks", 8192, texts),
    "bytes": ("MiB of rows over 8 ranks", 64, row_bytes),
    "push-tensors": ("Tensors of 4 KiB in a push", 150, lambda cluster, count: _push(cluster, count, 1024)),
    "push-bytes": ("MiB in a push of 128 tensors", 256, lambda cluster, mib: _push(cluster, 128, mib * 2048)),
}
