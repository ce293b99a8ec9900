"""Shoal's channel, through its public API."""

from typing import Any

import torch.distributed as dist

import shoal
from benchmarks.weights import peak_memory
from benchmarks.weights.stores import Store
from benchmarks.weights.systems import Variants
from benchmarks.weights.systems.meshes import TwoMeshes
from benchmarks.weights.workloads import Setup
from shoal import weights


class Rank(Store):
    def __init__(self, setup: Setup, is_source: bool) -> None:
        super().__init__(setup, is_source, shoal.context().rank)
        self._weights: dict[str, Any] = self.tensors
        if is_source and setup.is_shared:
            weights.share(self.tensors)
        if is_source and setup.sources > 1:
            dist.init_process_group("gloo")
            self._weights = self.dtensors()
        if not is_source and setup.targets > 1:
            self._weights = {
                name: weights.Shard(tensor, self.specs[name].shape, self.boxes[name].offset)
                for name, tensor in self.tensors.items()
            }

    def state_dict(self) -> dict[str, Any]:
        return self._weights

    def reset_peak(self) -> None:
        self._resident = peak_memory.reset_peak()

    def peak_growth(self) -> int:
        return peak_memory.peak() - self._resident


class Link(TwoMeshes):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, Rank)
        self.bytes_moved: list[int] = []

    def variants(self) -> Variants:
        delta = self.setup.changed is not None
        channel = weights.connect(self._source, Rank.state_dict, self._target, Rank.state_dict, delta=delta)
        return {"": lambda: self.bytes_moved.append(channel.push().result().bytes_moved)}

    def reset_peaks(self) -> None:
        self._on_both("reset_peak")

    def peak_growths(self) -> list[int]:
        """In bytes: the largest among the sources, then among the targets."""
        return [max(side) for side in self._on_both("peak_growth")]
