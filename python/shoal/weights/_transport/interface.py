"""What an end asks of a transport, which carries out a plan and knows no tensor's name."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, SupportsBytes

from shoal._serde import arrays

from .._plan.description import Side
from .connections import PeerConnections
from .round import Round


@dataclass(frozen=True)
class Tensors:
    """An end's arrays for one push, by the plan's numbers."""

    shards_of: Callable[[int], list[Any]]
    is_lazy: bool  # each may then be asked for only once, in order
    is_on_gpu: bool = False
    samples: SupportsBytes = (
        b""  # a sender's, of its replicas. If it is lazy, they are whole only at the end.
    )


class Transport(Protocol):
    def find_peers(self, senders: Side, receivers: Side, connections: PeerConnections | None) -> None:
        """Finds the other ends."""

    def begin(self, push: Round) -> None: ...
    def give_up(self, reason: str) -> None: ...
    def bytes_moved(self) -> int: ...


class SendingTransport(Transport, Protocol):
    def start(self, tensors: Tensors, version: int) -> int:
        """Returns when every end is ready, with the latest version that any has."""

    def send(self, tensors: Tensors) -> None: ...
    def finish(self, tensors: Tensors) -> None: ...


class ReceivingTransport(Transport, Protocol):
    def start(self, tensors: Tensors, version: int, is_untouched: bool) -> int:
        """As a sender's. Nothing has been written yet."""

    def receive(self, tensors: Tensors) -> Iterator[tuple[int, list[Any]]]:
        """If they are lazy, yields each when it is whole."""

    def finish(self) -> None: ...


def box_of(array: Any, offset: Sequence[int], extent: Sequence[int]) -> Any:
    """A view of it, as a torch tensor."""
    tensor = sys.modules["torch"].from_numpy(array) if arrays.is_ndarray(array) else array
    start = sum(index * stride for index, stride in zip(offset, tensor.stride(), strict=True))
    return tensor.as_strided(extent, tensor.stride(), tensor.storage_offset() + start)
