"""Ray's direct transport, on gloo."""

import ray
import torch
from ray.experimental.collective import create_collective_group

from benchmarks.weights.stores import copy_all
from benchmarks.weights.systems.ray_pair import RayPair, RayStore
from benchmarks.weights.workloads import Setup


class Rank(RayStore):
    @ray.method(tensor_transport="gloo")
    def give(self, index: int, buckets: int) -> list[torch.Tensor]:
        return self.bucket(index, buckets)

    def take(self, tensors: list[torch.Tensor], index: int, buckets: int) -> None:
        copy_all(self.bucket(index, buckets), tensors)

    @ray.method(tensor_transport="gloo")
    def give_packed(self) -> torch.Tensor:
        return self.flat.pack(self.tensors)

    def take_packed(self, buffer: torch.Tensor) -> None:
        self.flat.unpack(buffer, self.tensors)


class Link(RayPair):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, Rank)
        create_collective_group([self._source, self._target], backend="gloo")
