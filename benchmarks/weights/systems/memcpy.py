"""The C library's copy, on one thread. Each side's tensors lie in one block, so nothing needs packing."""

import ctypes

import torch

from benchmarks.weights.stores import Store, flat_like
from benchmarks.weights.systems import Variants
from benchmarks.weights.systems.one_process import OneProcess


class Link(OneProcess):
    def variants(self) -> Variants:
        source, target = _flatten(self._source), _flatten(self._target)
        pairs = list(zip(self._target.tensors.values(), self._source.tensors.values(), strict=True))
        return {
            "per tensor": lambda: [_copy(*pair) for pair in pairs],
            "one buffer": lambda: _copy(target, source),
        }


def _flatten(store: Store) -> torch.Tensor:
    flat = flat_like(store.tensors)
    flat.pack(store.tensors)
    store.tensors.update(zip(list(store.tensors), flat.views, strict=True))
    return flat.buffer


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
