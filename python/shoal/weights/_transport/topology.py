"""The ways that an external transport's messages take. Every end works out the same.

Ends are numbered with the senders first, and then the receivers.
"""

from collections.abc import Mapping, Sequence

from .._plan.description import Description, Side


class Topology:
    """A lane goes from its source along a chain of the receivers that have its layout.

    NCCL refuses two ranks on one GPU. So where senders and receivers share hosts, each host's senders have a
    group of their own, with the receivers elsewhere.
    """

    def __init__(
        self, senders: Side, receivers: Side, layouts: Sequence[int], hosts: Mapping[int, int], is_all: bool
    ) -> None:
        """`hosts` has each end's. Without `is_all`, only the pairs on two hosts are meant."""
        self.senders = len(senders)
        self.ends = {
            number: end for number, end in enumerate([*senders, *receivers]) if end and _takes_part(end)
        }
        givers = [number for number in self.ends if number < self.senders]
        # By host, so that a chain enters each host once.
        takers = sorted((number for number in self.ends if number >= self.senders), key=hosts.__getitem__)
        is_split = not is_all and not {hosts[end] for end in givers}.isdisjoint(map(hosts.get, takers))
        by_host: dict[int | None, list[int]] = {}
        for giver in givers:
            by_host.setdefault(hosts[giver] if is_split else None, []).append(giver)

        self.groups: list[list[int]] = []
        self.group_of: dict[int, int] = {}  # by source
        self._chains: list[dict[int, list[int]]] = []  # by group and layout
        for host, some in by_host.items():
            if elsewhere := [taker for taker in takers if hosts[taker] != host]:
                self.group_of |= dict.fromkeys(some, len(self.groups))
                self.groups.append(some + elsewhere)
                self._chains.append({})
                for taker in elsewhere:
                    self._chains[-1].setdefault(layouts[taker - self.senders], []).append(taker)
        self.ends = {number: self.ends[number] for number in sorted(set().union(*self.groups))}
        self.has_forwarders = any(len(chain) > 1 for chains in self._chains for chain in chains.values())

    def chain(self, source: int, layout: int) -> list[int]:
        """The source comes first."""
        return [source, *self._chains[self.group_of[source]].get(layout, ())]

    def why_not_nccl(self) -> str:
        """Empty if NCCL can serve them."""
        holders = {end.abilities.nccl_version: end.label for end in self.ends.values()}
        if len(holders) > 1:  # it refuses even another patch release
            return " and ".join(f"{label} has NCCL {version}" for version, label in holders.items())
        for group in self.groups:
            if pair := self._two_with_one({end: self.ends[end].abilities.gpu_id for end in group}):
                return f"{pair} share a GPU"
        # One's wait for the device would include the other's message, whose reader may be waiting likewise.
        if pair := self._two_with_one({at: (end.site.host, end.address[0]) for at, end in self.ends.items()}):
            return f"{pair} share a process"
        for end in self.ends.values():  # and so might its actor's collectives
            if end.abilities.is_in_background:
                return f"{end.label} pushes a snapshot while it goes on using its GPU"
        return ""

    def _two_with_one(self, keys: Mapping[int, object]) -> str:
        firsts: dict[object, int] = {}
        for end, key in keys.items():
            if (first := firsts.setdefault(key, end)) != end:
                return f"{self.ends[first].label} and {self.ends[end].label}"
        return ""


def _takes_part(end: Description) -> bool:
    """One that holds nothing need not have torch, or a GPU."""
    return end.group_rank is not None or end.inventory is None or bool(end.inventory.kinds)
