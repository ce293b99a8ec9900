"""Ray's direct transport, on Shoal. The actors and calls are those of ray_direct.py."""

import ray
import torch

from benchmarks.weights.systems import ray_direct
from benchmarks.weights.systems.ray_pair import RayPair
from benchmarks.weights.workloads import Setup
from shoal.integrations import ray_transport

ray_transport.register()


class Rank(ray_direct.Rank):
    @ray.method(tensor_transport="shoal")
    def give(self, index: int, buckets: int) -> list[torch.Tensor]:
        return super().give(index, buckets)

    @ray.method(tensor_transport="shoal")
    def give_packed(self) -> torch.Tensor:
        return super().give_packed()


class Link(RayPair):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, Rank)
