"""A copy of the same tensors from device to device, within one process."""

from collections.abc import Callable

import torch

from benchmarks.weights.stores import copy_all
from benchmarks.weights.systems import Variants
from benchmarks.weights.systems.one_process import OneProcess


class Link(OneProcess):
    def variants(self) -> Variants:
        targets, sources = list(self._target.tensors.values()), list(self._source.tensors.values())

        def run(copy: Callable[..., object]) -> None:
            copy(targets, sources)
            self._target.synchronize()

        return {"per tensor": lambda: run(copy_all), "foreach": lambda: run(torch._foreach_copy_)}
