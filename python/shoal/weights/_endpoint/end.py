"""What a Sender and a Receiver have in common."""

import contextlib
import hashlib
import os
import socket
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from shoal import _core
from shoal._errors import Error
from shoal._net.run_network import RunNetwork

from .._plan.description import Address, Description, Inventory, Part, Side, Site, check_format, refuse
from .._transport.abilities import abilities_of
from .._transport.choice import OVER_A_NETWORK, checked_name
from .._transport.connections import PeerConnections, checked_encrypt
from .._transport.native import Receiving, Sending
from .._transport.round import Round


@dataclass(frozen=True)
class Report:
    __module__ = "shoal.weights"

    version: int
    """1 after the first push, unless it was given another."""
    bytes_moved: int
    """Into all target ranks together; or for a Sender or Receiver, by that end."""
    seconds: float
    """From when every rank had reached the push until the last target rank had it."""
    transports: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Each that any pair of ends used, with the reason."""
    lagging: tuple[int, ...] = ()
    """In a pool, the members that were not waited for, by their indices. Each catches up before it serves."""


class End:
    _is_sender: bool

    def __init__(
        self, weights: Any, delta: bool, group: Any, transport: str | None, encrypt: bool | None
    ) -> None:
        if isinstance(weights, Iterator):
            raise TypeError("weights are read at every push: give a function that makes this iterator")
        if not (weights is None or callable(weights) or isinstance(weights, Mapping)):
            raise TypeError(
                f"weights are a mapping, or a function that gives one; not a {type(weights).__name__}"
            )
        if group is not None and transport is not None:
            raise ValueError("an end takes a group or a transport, not both")
        self._weights, self._delta, self._group = weights, delta, group
        self._forced, self._encrypt = checked_name(transport), checked_encrypt(encrypt)
        self._open()
        self._closed = threading.Event()  # for a Round, which must not keep its end alive
        self._part: Part | None = None
        self._mover: Sending | Receiving | None = None
        self._series = self._number = 0
        self._version = 0

    @property
    def version(self) -> int:
        """Of the last push that this end completed; 0 before the first."""
        return self._version

    def describe(self) -> Description:
        """Reads the weights' names and layouts. Give the result to every end's `connect`."""
        role = "sender" if self._is_sender else "receiver"
        label = f"the {role} on {socket.gethostname()} (pid {os.getpid()})"
        self._open_memory()
        return self._describe(label, self._connections.site_outside_a_run())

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
        if len(askers := {end.encrypt is not False: end.label for end in ends}) > 1:
            raise ValueError(
                f"{askers[False]} has encrypt=False, and {askers[True]} has not. "
                "Weights go in the clear only if every end says so."
            )
        series = int.from_bytes(hashlib.sha256(repr([end.nonce for end in ends]).encode()).digest()[:8])
        if series == self._series:
            return
        index = addresses.index(address)
        part = Part(senders, receivers, is_sender=self._is_sender, index=index, source_name="any sender")
        if part.faults:
            refuse(part.faults, "senders", "receivers")
        self._follow(part)
        self._series = 0
        self._meet(senders, receivers)
        self._series, self._number = series, 0

    def close(self) -> None:
        """Frees its memory and connections. Ends that wait for this one fail, and so does its own wait."""
        self._closed.set()
        self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self) -> None:
        self._connections = PeerConnections(encrypt=self._encrypt)
        self._close_connections = weakref.finalize(self, self._connections.close)
        self._memory: _core.EndMemory | None = _core.EndMemory()

    def _free(self) -> None:
        if self._memory:
            self._memory.close()
        self._close_connections()
        self._memory = self._part = self._mover = None

    def _renew(self) -> None:
        """It gets another address, and no plan."""
        self._free()
        self._open()

    def _describe(self, label: str, site: Site) -> Description:
        inventory, is_lazy = self._inventory()
        group_rank, transport = None, self._forced
        if self._group is not None:
            from .._transport.group_backend import backend_of

            group_rank, transport = self._group.rank(), backend_of(self._group)[0]
        address, nonce = self._open_memory().address(), int.from_bytes(os.urandom(8))
        return Description(
            label,
            self._is_sender,
            inventory,
            is_lazy,
            self._delta,
            address,
            group_rank,
            nonce,
            site=site,
            transport=transport,
            abilities=abilities_of(inventory.gpu if inventory else self._gpu_of_new_tensors(), self._forced),
            encrypt=self._encrypt,
        )

    def _gpu_of_new_tensors(self) -> int | None:
        return None

    def _place_in_a_run(self, network: RunNetwork | None) -> tuple[Address, Site]:
        site = self._connections.site_in_a_run(network, needs_tcp=self._forced in OVER_A_NETWORK)
        return self._open_memory().address(), site

    def _refuse(self, push: Round, reason: str) -> None:
        assert self._mover
        with contextlib.suppress(Error):
            self._mover.begin(push)
        self._mover.give_up(reason)

    def _open_memory(self) -> _core.EndMemory:
        if self._memory is None:
            raise Error("this end of the channel is closed")
        return self._memory

    def _next_round(self, timeout: float | None, **options: Any) -> Round:
        self._open_memory()
        if not self._series:
            raise Error("this end is not connected; call connect() first")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}")
        self._number += 1
        return Round(self._series, self._number, timeout, is_closed=self._closed.is_set, **options)

    def _inventory(self) -> tuple[Inventory | None, bool]:
        """What it holds, and whether that comes one tensor at a time."""
        raise NotImplementedError

    def _follow(self, part: Part) -> None:
        raise NotImplementedError

    def _meet(self, senders: Side, receivers: Side) -> None:
        assert self._mover
        self._mover.meet(senders, receivers)


def _checked(descriptions: Iterable[Description]) -> list[Description]:
    """In an order that is the same for every end."""
    ends: dict[object, Description] = {}
    for end in descriptions:
        if not isinstance(end, Description):
            raise TypeError(
                f"connect() takes a flat list of what describe() gave, not a {type(end).__name__}"
            )
        check_format(end.label, end.format)
        if ends.setdefault(end.address, end) != end:
            raise ValueError(f"connect() was given two descriptions of {end.label}")
    return sorted(ends.values(), key=lambda end: (end.site.host, end.address))
