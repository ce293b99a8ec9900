"""Ray's object store. Tensors go as NumPy views, which Ray neither pickles nor copies out of the store."""

from typing import Any

import torch

from benchmarks.weights.systems.ray_pair import RayPair, RayStore
from benchmarks.weights.workloads import Setup


class Rank(RayStore):
    def give(self, index: int, buckets: int) -> list[Any]:
        return [_array_of(tensor) for tensor in self.bucket(index, buckets)]

    def take(self, arrays: list[Any], index: int, buckets: int) -> None:
        for tensor, array in zip(self.bucket(index, buckets), arrays, strict=True):
            _array_of(tensor)[...] = array

    def give_packed(self) -> Any:
        return _array_of(self.flat.pack(self.tensors))

    def take_packed(self, array: Any) -> None:
        self.flat.unpack(torch.from_numpy(array).view(torch.bfloat16), self.tensors)


class Link(RayPair):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, Rank)


def _array_of(tensor: torch.Tensor) -> Any:
    return tensor.view(torch.int16).numpy()  # NumPy has no bf16
