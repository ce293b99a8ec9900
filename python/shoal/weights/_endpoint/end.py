"""What a Sender and a Receiver have in common."""

import hashlib
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from shoal import _core
from shoal._errors import Error

from .._plan.description import FORMAT, Address, Description, Inventory, Part, refuse
from .._transport.interface import Transport
from .._transport.round import Round


@dataclass(frozen=True)
class Report:
    __module__ = "shoal.weights"

    version: int
    """1 after the first push."""
    bytes_moved: int
    """Into all target ranks together; or for a Sender or Receiver, by that end."""
    seconds: float
    """From when every rank had reached the push until the last target rank had it."""


class End:
    _is_sender: bool

    def __init__(self, weights: Any, delta: bool, group: Any) -> None:
        if isinstance(weights, Iterator):
            raise TypeError("weights are read at every push: give a function that makes this iterator")
        if not (weights is None or callable(weights) or isinstance(weights, Mapping)):
            raise TypeError(
                f"weights are a mapping, or a function that gives one; not a {type(weights).__name__}"
            )
        self._weights, self._delta, self._group = weights, delta, group
        self._memory: _core.EndMemory | None = _core.EndMemory()
        self._closed = threading.Event()  # for a Round, which must not keep its end alive
        self._part: Part | None = None
        self._transport: Transport | None = None
        self._series = self._number = 0
        self._version = 0

    @property
    def version(self) -> int:
        """Of the last push that this end completed; 0 before the first."""
        return self._version

    def describe(self) -> Description:
        """Reads the weights' names and layouts. Give the result to every end's `connect`."""
        role = "sender" if self._is_sender else "receiver"
        return self._describe(f"the {role} on {socket.gethostname()} (pid {os.getpid()})")

    def connect(self, descriptions: Iterable[Description]) -> None:
        """Plans this end's part, given the descriptions of all senders and receivers, its own included.

        It waits for nobody. After an end is replaced, every end connects again. Raises `shoal.Error`,
        naming the tensors, unless every target element has exactly one source.
        """
        ends = _checked(descriptions)
        senders, receivers = ([end for end in ends if end.is_sender == side] for side in (True, False))
        if not senders or not receivers:
            raise ValueError(
                "connect() needs the descriptions of all ends: at least one sender and one receiver"
            )
        addresses = [end.address for end in (senders if self._is_sender else receivers)]
        if (address := self._open_memory().address()) not in addresses:
            raise ValueError(
                "connect() needs the descriptions of all ends, and this end's own is not among them"
            )
        if len({end.group_rank is None for end in ends}) > 1:
            raise ValueError("either every end has a process group, or none has")
        series = int.from_bytes(hashlib.sha256(repr([end.nonce for end in ends]).encode()).digest()[:8])
        if series == self._series:
            return
        index = addresses.index(address)
        part = Part(senders, receivers, is_sender=self._is_sender, index=index, source_name="any sender")
        if part.faults:
            refuse(part.faults, "senders", "receivers")
        self._follow(part)
        self._series = 0
        assert self._transport
        self._transport.find_peers(senders, receivers, None)
        self._series, self._number = series, 0

    def close(self) -> None:
        """Frees its memory. Ends that wait for this one fail. Without a group, so does its own wait."""
        self._closed.set()
        if self._memory:
            self._memory.close()
        self._memory = self._part = self._transport = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _describe(self, label: str) -> Description:
        inventory, is_lazy = self._inventory()
        group_rank = None if self._group is None else self._group.rank()
        address, nonce = self._open_memory().address(), int.from_bytes(os.urandom(8))
        return Description(
            label, self._is_sender, inventory, is_lazy, self._delta, address, group_rank, nonce
        )

    def _open_memory(self) -> _core.EndMemory:
        if self._memory is None:
            raise Error("this end of the channel is closed")
        return self._memory

    def _next_round(self, timeout: float | None) -> Round:
        self._open_memory()
        if not self._series:
            raise Error("this end is not connected; call connect() first")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}")
        self._number += 1
        return Round(self._series, self._number, timeout, is_closed=self._closed.is_set)

    def _inventory(self) -> tuple[Inventory | None, bool]:
        """What it holds, and whether that comes one tensor at a time."""
        raise NotImplementedError

    def _follow(self, part: Part) -> None:
        raise NotImplementedError


def _checked(descriptions: Iterable[Description]) -> list[Description]:
    """In an order that is the same for every end."""
    ends: dict[Address, Description] = {}
    for end in descriptions:
        if not isinstance(end, Description):
            raise TypeError(
                f"connect() takes a flat list of what describe() gave, not a {type(end).__name__}"
            )
        if end.format != FORMAT:
            raise Error(
                f"{end.label} has another version of Shoal, with format {end.format} and not {FORMAT}"
            )
        if ends.setdefault(end.address, end) != end:
            raise ValueError(f"connect() was given two descriptions of {end.label}")
    return [ends[address] for address in sorted(ends)]
