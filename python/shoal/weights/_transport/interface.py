"""What an end gives its transports, which carry out a plan and know no tensor's name."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, SupportsBytes

from shoal._serde import arrays


@dataclass(frozen=True)
class Tensors:
    """An end's arrays for one push, by the plan's numbers."""

    shards_of: Callable[[int], list[Any]]
    is_lazy: bool  # each may then be asked for only once, in order
    is_on_gpu: bool = False
    outline: object = None  # the very same object for as long as the arrays stay where they are
    # A sender's, of its replicas. If it is lazy, they are whole only at the end.
    samples: SupportsBytes = b""
    gpu: int | None = None  # on which a lazy receiver makes them, if it names one


class External(Protocol):
    """A transport other than the core's, between one end and some of its peers.

    The core still settles readiness, the version and whether deltas will do, and checks what arrived.
    """

    bytes_moved: int

    def begin(self, allows_delta: bool, check_peers: Callable[[], None]) -> None:
        """Once all are ready. Only a sender knows `allows_delta`. `check_peers` raises if one has failed."""

    def move(self, shards: dict[int, list[Any]]) -> None:
        """Gives or gets all of the end's tensors, or one at a time if any end of the channel is lazy."""

    def end(self, has_failed: bool) -> None: ...


def box_of(array: Any, offset: Sequence[int], extent: Sequence[int]) -> Any:
    """A view of it, as a torch tensor."""
    tensor = sys.modules["torch"].from_numpy(array) if arrays.is_ndarray(array) else array
    start = sum(index * stride for index, stride in zip(offset, tensor.stride(), strict=True))
    return tensor.as_strided(extent, tensor.stride(), tensor.storage_offset() + start)
