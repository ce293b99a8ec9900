"""A cheap look at tensors' values, to tell whether two ranks hold the same."""

import array
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from shoal import _core
from shoal._errors import Error
from shoal._serde import cuda
from shoal._serde.arrays import locate, synchronize

from .._plan.description import Part
from .._plan.shards import as_planned, is_plain_memory, local_tensor

K = TypeVar("K")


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
    return _core.Arrays([locate(picks.get(index, shard)) for index, shard in enumerate(shards)]).samples()


class RepeatedDigests(Generic[K]):
    """Of some of an end's shards, at every push. While they stay in place, they are not looked for again."""

    def __init__(self) -> None:
        self._known: tuple[object, list[K], Callable[[], list[int]]] | None = None

    def take(self, outline: object, find: Callable[[], dict[K, Any]]) -> Iterable[tuple[K, int]]:
        if not (self._known and self._known[0] is outline):
            shards = find()
            if all(map(is_plain_memory, found := list(shards.values()))):
                self._known = outline, list(shards), _core.Arrays(list(map(locate, found))).samples
            elif all(map(cuda.can_be_aliased, found)):
                aliases = list(map(cuda.alias_of, found))
                self._known = outline, list(shards), functools.partial(digests_of, aliases)
            else:
                return zip(shards, digests_of(found), strict=True)
        return zip(self._known[1], self._known[2](), strict=True)


class ReplicaSamples:
    """A sender's, of the shards that other senders hold too."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._digests = RepeatedDigests[int]()
        self._words = array.array("Q")

    def take(self, weights: Mapping[str, Any], outline: object) -> None:
        pairs = self._digests.take(outline, lambda: self._shards_in(weights))
        self._words = array.array("Q", itertools.chain.from_iterable(pairs))

    def in_passing(self, pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        self._words = array.array("Q")
        for name, value in pairs:
            if shards := self._shards_in({name: value}):
                digests = zip(shards, digests_of(list(shards.values())), strict=True)
                self._words.extend(itertools.chain.from_iterable(digests))
            yield name, value

    def __bytes__(self) -> bytes:
        return self._words.tobytes()

    def _shards_in(self, weights: Mapping[str, Any]) -> dict[int, Any]:
        """By key."""
        shards: dict[int, Any] = {}
        for name in filter(self._part.replicas.__contains__, weights):
            kind, keys = self._part.replicas[name]
            arrays = as_planned(name, local_tensor(name, weights[name]), kind)
            shards |= {key: arrays[shard] for shard, key in keys.items()}
        return shards


class ReplicasDiffer(Error):
    """A target finds it, and the source is at fault."""


def refuse_unequal(part: Part, samples_by_source: list[bytes]) -> None:
    if disagreement := part.plan.compare(samples_by_source):
        raise ReplicasDiffer(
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
