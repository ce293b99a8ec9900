"""Which transport each pair of ends uses, and which hosts forward to which. Every end works out the same."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shoal._errors import Error

from .._plan.description import Description, Side
from .topology import Topology

WITHIN_A_HOST = ("shared_memory", "cuda_ipc")
_OF_THE_CORE = (*WITHIN_A_HOST, "tcp")
_NEEDS = {"nccl": "a GPU, and torch with NCCL", "gloo": "torch", "nixl": "NIXL; install shoal[nixl] there"}

OVER_A_NETWORK = ("tcp", *_NEEDS)
NAMES = (*WITHIN_A_HOST, *OVER_A_NETWORK)


class Choice(NamedTuple):
    name: str
    why: str

    @property
    def is_external(self) -> bool:
        return self.name not in _OF_THE_CORE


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
        if self.spans_hosts and self.forced in WITHIN_A_HOST:
            other = next(end for end in ends if self.host_of(end) != 0)
            raise Error(
                f"transport={self.forced!r} cannot join {ends[0].label} and {other.label} on two hosts"
            )

        self._is_given_a_group = ends[0].group_rank is not None
        self._is_all_alike = self._is_given_a_group or not self.spans_hosts
        hosts = {number: self.host_of(end) for number, end in enumerate([*senders, *receivers]) if end}
        self.topology = Topology(senders, receivers, layouts, hosts, self._is_all_alike)
        self._afar = self._choose_between_hosts()
        self.external = self._afar if self._afar.is_external else None

        firsts: dict[int, dict[int, int]] = {}  # by layout and host, the first receiver
        for rank, receiver in enumerate(receivers):
            if receiver and not self.external:
                firsts.setdefault(layouts[rank], {}).setdefault(self.host_of(receiver), rank)
        self._chains = {layout: list(by_host.values()) for layout, by_host in firsts.items()}
        self._places = {layout: {host: at for at, host in enumerate(some)} for layout, some in firsts.items()}
        self.longest_chain = max(map(len, self._chains.values()), default=1)

    def host_of(self, end: Description) -> int:
        return self._hosts[self._place_of(end)]

    def between(self, sender: Description, receiver: Description) -> Choice:
        """CUDA IPC is settled at each push, so it counts as shared memory here."""
        if self.host_of(sender) != self.host_of(receiver) or (self.forced and self._is_all_alike):
            return self._afar
        return Choice("shared_memory", "the ends are on one host")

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

    def _choose_between_hosts(self) -> Choice:
        """One for all such pairs, since receivers pass on what they get."""
        ends = self.topology.ends.values()
        if self.spans_hosts and (asker := next((end for end in ends if end.encrypt), None)):
            if self.forced not in (None, "tcp"):
                raise Error(f"{asker.label} has encrypt=True, and {self.forced} does not encrypt")
            return Choice("tcp", "encryption was asked for")
        if self.forced and self._is_given_a_group:
            return Choice(self.forced, "the ends were given a process group")
        if self.forced:
            self._refuse_if_impossible(self.forced)
            return Choice(self.forced, "it was asked for")
        why = "the ends are on different hosts"
        if not (self.spans_hosts and ends):
            return Choice("tcp", why)
        shared = set.intersection(*(set(end.abilities.has) for end in ends))
        if "nccl" in shared:
            if not (why_not := self.topology.why_not_nccl()):
                return Choice("nccl", "the tensors are on GPUs of different hosts")
            why += f", and NCCL cannot be used: {why_not}"
        if shared >= {"nixl", "rdma"} and all(end.inventory.is_torch for end in ends if end.inventory):
            return Choice("nixl", "the ends are on different hosts, and have NIXL and RDMA devices")
        return Choice("tcp", why)

    def _refuse_if_impossible(self, name: str) -> None:
        for end in self.topology.ends.values() if name in _NEEDS else ():
            if name not in end.abilities.has:
                raise Error(f"transport={name!r} cannot be used: {end.label} lacks {_NEEDS[name]}")
        if name == "nccl" and (why_not := self.topology.why_not_nccl()):
            raise Error(f"transport='nccl' cannot be used: {why_not}. Leave the choice to Shoal.")

    def _place_of(self, end: Description) -> object:
        return (end.site.host, end.address) if self.forced == "tcp" else end.site.host


def _forced_by(ends: Iterable[Description]) -> str | None:
    askers = {end.transport: end.label for end in ends if end.transport}
    if len(askers) > 1:
        raise ValueError(
            " and ".join(f"{label} asks for transport={name!r}" for name, label in askers.items())
        )
    return next(iter(askers), None)
