"""torch.distributed on gloo. Shoal only starts the ranks and calls them, which costs gloo microseconds."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import shoal
from benchmarks.weights.models import ITEM_SIZE, box_of
from benchmarks.weights.stores import Flat, Store, copy_all
from benchmarks.weights.systems import Variants
from benchmarks.weights.workloads import Setup


class Rank(Store):
    """The sources come first in the process group."""

    def __init__(self, setup: Setup) -> None:
        rank = shoal.context().rank
        is_source = rank < setup.sources
        super().__init__(setup, is_source, rank if is_source else rank - setup.sources)
        dist.init_process_group("gloo")
        self._listeners = dist.new_group([0, *range(setup.sources, setup.sources + setup.targets)])
        self._dtensors = self.dtensors() if setup.sources > 1 else {}
        self._is_root = rank == 0
        if self._is_root or not is_source:
            self._whole = Flat(spec.shape for spec in self.specs.values())

    def each(self) -> None:
        for tensor in self.tensors.values():
            self._broadcast(tensor).wait()

    def each_async(self) -> None:
        _wait([self._broadcast(tensor) for tensor in self.tensors.values()])

    def in_buckets(self, nbytes: int) -> None:
        buffer = self._whole.pack(self.tensors) if self.is_source else self._whole.buffer
        _wait([self._broadcast(bucket) for bucket in buffer.split(nbytes // ITEM_SIZE)])
        if not self.is_source:
            self._whole.unpack(buffer, self.tensors)

    def full_tensor(self) -> None:
        if not self.is_source:
            return self._receive_each()
        wholes = (dtensor.full_tensor() for dtensor in self._dtensors.values())
        return _wait([self._broadcast(whole) for whole in wholes if self._is_root])

    def gather_each(self) -> None:
        if not self.is_source:
            return self._receive_each()
        return _wait([self._broadcast(whole) for whole in self._gather()])

    def gather_packed(self) -> None:
        if self.is_source:
            list(self._gather())
        if self._is_root or not self.is_source:
            self._broadcast(self._whole.buffer).wait()
        if not self.is_source:
            parts = (
                whole[box.slices] for whole, box in zip(self._whole.views, self.boxes.values(), strict=True)
            )
            copy_all(self.tensors.values(), parts)

    def _gather(self) -> Iterator[torch.Tensor]:
        """Yields whole tensors on rank 0 alone. Unlike dist.gather, sends need no padding and no staging."""
        if not self._is_root:
            _wait([dist.isend(tensor, 0) for tensor in self.tensors.values()])
            return
        ranks = self.setup.sources
        for whole, own in zip(self._whole.views, self.tensors.values(), strict=True):
            parts = [whole[box_of(whole.shape, 0, rank, ranks).slices] for rank in range(ranks)]
            arrivals = [dist.irecv(parts[rank], rank) for rank in range(1, ranks)]
            parts[0].copy_(own)
            _wait(arrivals)
            yield whole

    def _receive_each(self) -> None:
        arrivals = [self._broadcast(whole) for whole in self._whole.views]
        for name, whole, arrival in zip(self.tensors, self._whole.views, arrivals, strict=True):
            arrival.wait()
            self.tensors[name].copy_(whole[self.boxes[name].slices])

    def _broadcast(self, tensor: torch.Tensor) -> Any:
        return dist.broadcast(tensor, 0, self._listeners, async_op=True)


class Link:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._cluster = shoal.start()
        self._mesh = self._cluster.spawn(Rank, setup.sources + setup.targets)(setup)

    def variants(self) -> Variants:
        if self._setup.sources == 1:
            return {
                "per tensor": self._caller(Rank.each),
                "per tensor, async": self._caller(Rank.each_async),
                "one buffer": self._caller(Rank.in_buckets, self._setup.model.nbytes),
            }
        return {
            "full_tensor": self._caller(Rank.full_tensor),
            "gather to one, per tensor": self._caller(Rank.gather_each),
            "gather to one, one buffer": self._caller(Rank.gather_packed),
        }

    def change(self, step: int) -> None:
        self._mesh.all(Rank.change)(step).result()

    def check(self) -> None:
        self._mesh[self._setup.sources :].all(Rank.check)().result()

    def close(self) -> None:
        self._cluster.stop()

    def _caller(self, method: Callable[..., None], *args: object) -> Callable[[], object]:
        call = self._mesh.all(method)
        return lambda: call(*args).result()


def _wait(works: list[Any]) -> None:
    for work in works:
        work.wait()
