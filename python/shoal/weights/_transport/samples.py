"""A cheap look at tensors' values, to tell whether two ranks hold the same."""

import array
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._serde.arrays import locate, synchronize

from .._plan.description import Part
from .._plan.shards import as_planned, is_plain_memory, local_tensor


def digests_of(shards: Sequence[Any]) -> list[int]:
    """The same for equal elements, whatever the strides and the device."""
    others = {index: shard for index, shard in enumerate(shards) if not is_plain_memory(shard)}
    synchronize(others.values())  # with whichever streams the user's code uses
    picks = {index: _picked(shard) for index, shard in others.items()}
    alike: dict[object, list[int]] = {}
    for index, picked in picks.items():
        alike.setdefault((picked.device, picked.dtype), []).append(index)
    for indices in alike.values():  # one wait for the device, not one for each tensor
        joined = sys.modules["torch"].cat([picks[index] for index in indices]).cpu()
        picks |= zip(indices, joined.split([len(picks[index]) for index in indices]), strict=True)
    return [_core.sample(locate(picks.get(index, shard))) for index, shard in enumerate(shards)]


class ReplicaSamples:
    """A sender's, of the shards that other senders hold too, for one push."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._words = array.array("Q")
        self._left = dict(part.replicas)

    def take(self, weights: Mapping[str, Any]) -> None:
        keys: list[int] = []
        shards = []
        for name, value in weights.items():
            if replicas := self._left.pop(name, None):
                kind, keys_by_shard = replicas
                arrays = as_planned(name, local_tensor(name, value), kind)
                keys += keys_by_shard.values()
                shards += [arrays[shard] for shard in keys_by_shard]
        for pair in zip(keys, digests_of(shards), strict=True):
            self._words.extend(pair)

    def in_passing(self, pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, value in pairs:
            self.take({name: value})
            yield name, value

    def __bytes__(self) -> bytes:
        return self._words.tobytes()


def refuse_unequal(part: Part, samples_by_source: list[bytes]) -> None:
    if disagreement := part.plan.compare(samples_by_source):
        raise Error(
            f"{disagreement}. If they are different tensors, such as two stages' layers, name them apart. "
            "If one rank's counts, give it on that rank alone, or name that rank in connect(only_from=...)."
        )


def _picked(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    # Not every dtype can be indexed, but every size has an integer.
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size())
    plain = tensor.resolve_conj().resolve_neg()
    return (plain.view(words) if words else plain).take(_places_on(tensor.device, tensor.numel()))


@functools.lru_cache(maxsize=1024)
def _places_on(device: Any, elements: int) -> Any:
    return sys.modules["torch"].tensor(_core.sample_places(elements), device=device)
