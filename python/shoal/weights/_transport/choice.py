"""Which transport each pair of ends uses, and which hosts forward to which. Every end works out the same."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shoal._errors import Error

from .._plan.description import Description, Side

NAMES = ("shared_memory", "cuda_ipc", "tcp")
_WITHIN_A_HOST = ("shared_memory", "cuda_ipc")


class Choice(NamedTuple):
    name: str
    why: str

    @property
    def is_external(self) -> bool:
        return self.name not in NAMES


class Hop(NamedTuple):
    """A host's part in the way of one source's lane."""

    is_forwarded: bool = False  # it gets the lane from the host upstream
    is_passed_on: bool = False


def checked_name(transport: str | None) -> str | None:
    if transport is not None and transport not in NAMES:
        raise ValueError(f"transport is one of {', '.join(map(repr, NAMES))}, or None; not {transport!r}")
    return transport


class Choices:
    """Hosts whose receivers have the same layout form a chain, so that a source sends each byte once."""

    def __init__(self, senders: Side, receivers: Side, layouts: Sequence[int]) -> None:
        """`layouts` has each receiver's."""
        ends = [*filter(None, senders), *filter(None, receivers)]
        self.forced = _forced_by(ends)
        self._senders, self._receivers, self._layouts = senders, receivers, layouts
        self._hosts: dict[object, int] = {}
        for end in ends:
            self._hosts.setdefault(self._place_of(end), len(self._hosts))
        self.spans_hosts = len(self._hosts) > 1
        if self.spans_hosts and self.forced in _WITHIN_A_HOST:
            other = next(end for end in ends if self.host_of(end) != 0)
            raise Error(
                f"transport={self.forced!r} cannot join {ends[0].label} and {other.label} on two hosts"
            )

        firsts: dict[int, dict[int, int]] = {}  # by layout and host, the first receiver
        for rank, receiver in enumerate(receivers):
            if receiver and not self.between(ends[0], receiver).is_external:
                firsts.setdefault(layouts[rank], {}).setdefault(self.host_of(receiver), rank)
        self._chains = {layout: list(by_host.values()) for layout, by_host in firsts.items()}
        self._places = {layout: {host: at for at, host in enumerate(some)} for layout, some in firsts.items()}
        self.longest_chain = max(map(len, self._chains.values()), default=1)

    def host_of(self, end: Description) -> int:
        return self._hosts[self._place_of(end)]

    def between(self, sender: Description, receiver: Description) -> Choice:
        """CUDA IPC is settled at each push, so it counts as shared memory here."""
        if sender.group_rank is not None:
            return Choice("process_group", "the ends were given one")
        if self.forced:
            return Choice(self.forced, "it was asked for")
        if self.host_of(sender) == self.host_of(receiver):
            return Choice("shared_memory", "the ends are on one host")
        return Choice("tcp", "the ends are on different hosts")

    def hop(self, source: int, target: int) -> Hop:
        """A lane enters its chain after its source's own host, or else where it spreads the work."""
        sender, receiver = self._senders[source], self._receivers[target]
        assert sender
        assert receiver
        places = self._places.get(self._layouts[target], {})
        own, of_source = places.get(self.host_of(receiver)), places.get(self.host_of(sender))
        if own is None or own == of_source:
            return Hop()
        first = source if of_source is None else of_source + 1
        step, steps = (own - first) % len(places), len(places) - (of_source is not None)
        return Hop(step > 0, step < steps - 1)

    def neighbours(self, target: int) -> tuple[int | None, int | None]:
        """The receivers that forward to this one, and that it forwards to."""
        chain = self._chains.get(self._layouts[target], [])
        if target not in chain:
            return None, None
        hops = [self.hop(source, target) for source, sender in enumerate(self._senders) if sender]
        at = chain.index(target)
        return (
            chain[at - 1] if any(hop.is_forwarded for hop in hops) else None,
            chain[(at + 1) % len(chain)] if any(hop.is_passed_on for hop in hops) else None,
        )

    def _place_of(self, end: Description) -> object:
        return (end.site.host, end.address) if self.forced == "tcp" else end.site.host


def _forced_by(ends: Iterable[Description]) -> str | None:
    askers = {end.transport: end.label for end in ends if end.transport}
    if len(askers) > 1:
        raise ValueError(
            " and ".join(f"{label} asks for transport={name!r}" for name, label in askers.items())
        )
    return next(iter(askers), None)
