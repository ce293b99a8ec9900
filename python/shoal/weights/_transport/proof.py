"""Shows that targets hold what their sources hold: a few elements at every push, and all on request."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._serde import arrays

from .._plan.description import Part
from .._plan.shards import is_plain_memory

Sums = list[list[tuple[int, int]]]  # by lane: each tensor, with its checksum

# Each spot on a GPU costs some Python, so only one in this many is read there.
_SPOTS_APART_ON_GPU = 4


class SpotCheck:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._check = _core.SpotCheck(part.plan, part.is_sender)
        self.begin, self.digests = self._check.begin, self._check.digests
        self.bytes_of_a_source = self._check.bytes_of_a_source()

    def read(self, tensors: Mapping[int, list[Any]]) -> None:
        """Of tensors that the core does not hold for the whole push."""
        alike: dict[object, dict[int, Any]] = {}
        for tensor, shards in tensors.items():
            if all(map(is_plain_memory, shards)):
                self._check.read(tensor, list(map(arrays.locate, shards)))
                continue
            for spot, shard, index in self._sparse_spots.get(tensor, ()):
                if arrays.is_tensor(array := shards[shard]):
                    alike.setdefault((array.device, array.dtype), {})[spot] = array[index]
        for elements in alike.values():  # one wait for the device, not one for each tensor
            arrays.synchronize(elements.values())
            fetched = arrays.in_host_memory(sys.modules["torch"].stack(list(elements.values())))
            self._check.put(list(elements), arrays.locate(fetched))

    def worth_reading(self, tensors: Iterable[int]) -> list[int]:
        """Among those that are not in plain memory."""
        return [tensor for tensor in tensors if tensor in self._sparse_spots]

    def compare(self, by_source: list[bytes], transports: Callable[[], Iterable[str]]) -> None:
        if mismatch := self._check.compare(by_source):
            tensor, source = mismatch
            name, sender = self._part.own[tensor][0], self._part.senders[source].label
            raise Error(
                f"weight '{name}' is not what {sender} sent by {' and '.join(transports())}. "
                "Look for a thread or a stream that writes either copy during pushes."
            )

    @functools.cached_property
    def _sparse_spots(self) -> dict[int, list[tuple[int, int, tuple[int, ...]]]]:
        by_tensor: dict[int, list[tuple[int, int, tuple[int, ...]]]] = {}
        for spot, (tensor, shard, index, slot) in enumerate(self._check.spots()):
            if slot % _SPOTS_APART_ON_GPU == 0:
                by_tensor.setdefault(tensor, []).append((spot, shard, tuple(index)))
        return by_tensor


def checksums_of(part: Part, shards_of: Callable[[int], list[Any]]) -> Sums:
    """Tensors on a GPU pass through host memory, one at a time."""
    checksums = _core.Checksums(part.plan, part.is_sender)
    for tensor in part.own:
        arrays.synchronize(shards := shards_of(tensor))
        staged = list(map(arrays.in_host_memory, shards))
        checksums.add(tensor, list(map(arrays.locate, staged)))
    return checksums.sums()


def unequal_tensors(of_target: Sums, by_source: Sequence[Sums], layout: int) -> set[int]:
    pairs = zip(of_target, by_source, strict=True)
    return {tensor for got, given in pairs for tensor, _ in {*got} ^ {*given[layout]}}
