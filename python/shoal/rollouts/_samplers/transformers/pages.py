"""The attention cache, in pages that sequences can share."""

from collections import Counter, OrderedDict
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
    """Grows to what is asked of it, by doubling up to `most` pages.

    A page that has a name is kept when nobody reads it, until its room is needed.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self.layers: list[Layer] = []  # made by the first pass, in the order of its attention calls
        self.size = 1  # with the blank one
        self._free: list[int] = []
        self._readers: Counter[int] = Counter()
        self._named: dict[bytes, int] = {}
        self._names: dict[int, list[bytes]] = {}
        self._kept: dict[str | None, OrderedDict[int, None]] = {}  # by cohort; both in the order of last use

    @property
    def used(self) -> int:
        return len(self._readers)

    def is_used(self, page: int) -> bool:
        return page in self._readers

    def find(self, name: bytes) -> int | None:
        return self._named.get(name)

    def name(self, page: int, name: bytes) -> None:
        if name not in self._named:
            self._named[name] = page
            self._names.setdefault(page, []).append(name)

    def forget_names(self) -> None:
        self._free += [page for pages in self._kept.values() for page in pages]
        for held in self._kept, self._named, self._names:
            held.clear()

    def take(self, count: int, cohort: str | None) -> list[int]:
        """Pages with one reader each. Call `allocate` before they are written."""
        while len(self._free) < count:
            if self.size > self.most and self._kept:
                self._evict(cohort)
            else:
                old = self.size
                self.size = max(old + count - len(self._free), 1 + min(2 * (old - 1), self.most))
                if self._kept:
                    self.size = min(self.size, 1 + self.most)
                self._free[:0] = reversed(range(old, self.size))
        pages = [self._free.pop() for _ in range(count)]
        self._readers.update(pages)
        return pages

    def share(self, pages: list[int], cohort: str | None) -> None:
        for page in pages:
            if not self.is_used(page):
                self._stop_keeping(page, cohort)
        self._readers.update(pages)

    def give_back(self, pages: list[int], cohort: str | None) -> None:
        for page in reversed(pages):  # so that a prefix outlasts what follows it
            self._readers[page] -= 1
            if self._readers[page]:
                continue
            del self._readers[page]
            if page in self._names:
                self._kept[cohort] = self._kept.pop(cohort, OrderedDict())
                self._kept[cohort][page] = None
            else:
                self._free.append(page)

    def allocate(self) -> bool:
        """Whether the tensors had to move."""
        small = [index for index, layer in enumerate(self.layers) if layer.keys.shape[1] < self.size]
        for index in small:
            layer = self.layers[index]
            self.layers[index] = Layer.like(*layer, self.size)
            for grown, held in zip(self.layers[index], layer, strict=True):
                grown[:, : held.shape[1]] = held
        return bool(small)

    def wipe(self, pages: Tensor) -> None:
        """A mask hides what a page held before, but not a NaN."""
        for layer in self.layers:
            for held in layer:
                held.index_fill_(1, pages, 0)

    def copy(self, sources: Tensor, targets: Tensor, slots: Tensor) -> None:
        """The first `slots` of each. The rest are wiped."""
        later = (torch.arange(PAGE, device=slots.device) >= slots[:, None])[..., None]
        for layer in self.layers:
            for held in layer:
                held[:, targets] = held[:, sources].masked_fill_(later, 0)

    def write(self, index: int, pages: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Layer:
        """Stores [head, token, channel] keys and values."""
        if index == len(self.layers):
            self.layers.append(Layer.like(keys, values, self.size))
        layer = self.layers[index]
        layer.keys[:, pages, slots] = keys.to(layer.keys.dtype)
        layer.values[:, pages, slots] = values
        return layer

    def _evict(self, taker: str | None) -> None:
        """A cohort's rounding depends on what it finds here. So the pages of no cohort go first, and a
        cohort's own go last, when nothing but its own calls has filled the cache."""
        cohort = None if None in self._kept else next((one for one in self._kept if one != taker), taker)
        self._stop_keeping(page := next(iter(self._kept[cohort])), cohort)
        for name in self._names.pop(page):
            del self._named[name]
        self._free.append(page)

    def _stop_keeping(self, page: int, cohort: str | None) -> None:
        del self._kept[cohort][page]
        if not self._kept[cohort]:
            del self._kept[cohort]
