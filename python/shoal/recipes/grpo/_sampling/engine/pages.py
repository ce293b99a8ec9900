"""The attention cache, in pages that sequences can share."""

from typing import NamedTuple

import torch
from torch import Tensor

PAGE = 64  # tokens
BLANK = 0  # the page that pads tables, and that padding rows write to


class Layer(NamedTuple):
    """Each is [head, page, slot, channel]."""

    keys: Tensor
    values: Tensor

    @classmethod
    def like(cls, keys: Tensor, values: Tensor, pages: int) -> "Layer":
        """Of zeros, for keys and values that have their heads first and their channels last."""
        heads, channels = len(keys), keys.shape[-1]
        if keys.is_cpu:  # as `InPlaceDecode` reads them, whose scores have the keys' precision
            keys = torch.zeros(heads, pages, channels, PAGE, dtype=torch.float32).mT
        else:
            keys = values.new_zeros(heads, pages, PAGE, channels)
        return cls(keys, values.new_zeros(heads, pages, PAGE, values.shape[-1]))


class Pages:
    """Grows to what is asked of it, by doubling up to `most` pages."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.layers: list[Layer] = []  # made by the first pass, in the order of its attention calls
        self.size = 1  # with the blank one
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return self.size - 1 - len(self._free)

    def make_room(self, count: int) -> bool:
        """Whether the tensors had to move."""
        if count <= len(self._free):
            return False
        old = self.size
        self.size = 1 + max(self.used + count, min(2 * (old - 1), self.most))
        self._free[:0] = reversed(range(old, self.size))
        for index, layer in enumerate(self.layers):
            self.layers[index] = Layer.like(*layer, self.size)
            for grown, held in zip(self.layers[index], layer, strict=True):
                grown[:, :old] = held
        return True

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free += pages

    def wipe(self, pages: Tensor) -> None:
        """A mask hides what a page held before, but not a NaN."""
        for layer in self.layers:
            for held in layer:
                held.index_fill_(1, pages, 0)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for layer in self.layers:
            for held in layer:
                held[:, targets] = held[:, sources]

    def write(self, index: int, pages: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Layer:
        """Stores [head, token, channel] keys and values."""
        if index == len(self.layers):
            self.layers.append(Layer.like(keys, values, self.size))
        layer = self.layers[index]
        layer.keys[:, pages, slots] = keys.to(layer.keys.dtype)
        layer.values[:, pages, slots] = values
        return layer
