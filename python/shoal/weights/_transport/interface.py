"""What an end gives its transports, which carry out a plan and know no tensor's name."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, SupportsBytes

from shoal._errors import Error
from shoal._serde import arrays

from .round import Round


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


Wait = Callable[[Callable[[float], bool]], None]
"""Calls a function with seconds to spend until that returns True. It raises if the push fails meanwhile."""


class External(Protocol):
    """A transport other than the core's, between one end and some of its peers.

    The core still settles readiness, the version and whether deltas will do, and checks what arrived.
    """

    bytes_moved: int

    def join(self, push: Round) -> None:
        """A receiver's, once its senders are ready and before it is."""

    def begin(self, push: Round, wait: Wait, allows_delta: bool) -> None:
        """Once all are ready. Only a sender knows `allows_delta`."""

    def move(self, shards: dict[int, list[Any]]) -> None:
        """Gives or gets all of the end's tensors, or one at a time if any end of the channel is lazy."""

    def finish(self) -> None: ...

    def end(self, has_failed: bool) -> None:
        """After every `join` or `begin`, and after the other ends have been told of a failure."""


class Message(NamedTuple):
    peer: int  # these two are numbered as in topology.py
    group: int
    data: Any  # a tensor, within the staging memory


class Carrier(Protocol):
    """All that differs between external transports."""

    def begin(self, push: Round, wait: Wait, staging_bytes: int) -> Any:
        """Returns the staging memory, as a tensor."""

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """All at once. Between two ends, they pair up in order."""

    def finish(self) -> None: ...

    def end(self, has_failed: bool) -> None: ...


class CarrierFailed(Error):
    """Often only because an end has."""


def left_the_push(label: str) -> CarrierFailed:
    return CarrierFailed(f"{label} left the push. Look for its error.")


def box_of(array: Any, offset: Sequence[int], extent: Sequence[int]) -> Any:
    """A view of it, as a torch tensor."""
    tensor = sys.modules["torch"].from_numpy(array) if arrays.is_ndarray(array) else array
    start = sum(index * stride for index, stride in zip(offset, tensor.stride(), strict=True))
    return tensor.as_strided(extent, tensor.stride(), tensor.storage_offset() + start)
