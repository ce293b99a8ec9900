"""The ways that an external transport's messages take. Every end works out the same.

Ends are numbered with the senders first, and then the receivers.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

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
        self._layouts, self._hosts = layouts, hosts
        givers = [number for number in self.ends if number < self.senders]
        # By host, so that a chain enters each host once.
        takers = sorted((number for number in self.ends if number >= self.senders), key=hosts.__getitem__)
        of_takers = {hosts[taker] for taker in takers}
        is_split = not is_all and not of_takers.isdisjoint(hosts[giver] for giver in givers)
        by_host: dict[int | None, list[int]] = {}
        for giver in givers:
            by_host.setdefault(hosts[giver] if is_split else None, []).append(giver)

        # A group is known by the host whose receivers it lacks. Together they can be as large as hosts times
        # receivers, so they are listed only for an end that uses them.
        self._givers = {host: some for host, some in by_host.items() if not of_takers <= {host}}
        self._lacked = list(self._givers)
        self._takers = [taker for taker in takers if self._has_group_without(hosts[taker])]
        self._chains: dict[int, dict[int, list[int]]] = {}  # by group and layout
        self.group_of = {giver: group for group, some in enumerate(self._givers.values()) for giver in some}
        self.ends = {number: self.ends[number] for number in sorted([*self.group_of, *self._takers])}

    def groups_of(self, end: int) -> dict[int, list[int]]:
        """The ends of each group that this one is in, by its number."""
        if end < self.senders:
            groups = [self.group_of[end]]
        else:
            groups = [group for group, host in enumerate(self._lacked) if host != self._hosts[end]]
        return {group: self._givers[self._lacked[group]] + self._takers_in(group) for group in groups}

    def chain(self, source: int, layout: int) -> list[int]:
        """The source comes first."""
        if (group := self.group_of[source]) not in self._chains:
            chains = self._chains[group] = {}
            for taker in self._takers_in(group):
                chains.setdefault(self._layouts[taker - self.senders], []).append(taker)
        return [source, *self._chains[group].get(layout, ())]

    @functools.cached_property
    def has_forwarders(self) -> bool:
        return bool(self._two_in_a_group({end: self._layouts[end - self.senders] for end in self._takers}))

    def why_not_nccl(self) -> str:
        """Empty if NCCL can serve them."""
        holders = {end.abilities.nccl_version: end.label for end in self.ends.values()}
        if len(holders) > 1:  # it refuses even another patch release
            return " and ".join(f"{label} has NCCL {version}" for version, label in holders.items())
        if pair := self._two_in_a_group({at: end.abilities.gpu_id for at, end in self.ends.items()}):
            return f"{pair} share a GPU"
        # One's wait for the device would include the other's message, whose reader may be waiting likewise.
        processes = {at: (end.site.host, end.address[0]) for at, end in self.ends.items()}
        if two := next(_pairs_with_one(processes), None):
            return f"{self._names_of(*two)} share a process"
        for end in self.ends.values():  # and so might its actor's collectives
            if end.abilities.is_in_background:
                return f"{end.label} pushes a snapshot while it goes on using its GPU"
        return ""

    def _takers_in(self, group: int) -> list[int]:
        return [taker for taker in self._takers if self._hosts[taker] != self._lacked[group]]

    def _has_group_without(self, *hosts: int) -> bool:
        """Whether the senders of some group are on none of these."""
        return any(host not in hosts for host in self._lacked)

    def _two_in_a_group(self, keys: Mapping[int, object]) -> str:
        for first, second in _pairs_with_one(keys):
            if second < self.senders:
                share_one = self.group_of[first] == self.group_of[second]
            elif first < self.senders:
                share_one = self._lacked[self.group_of[first]] != self._hosts[second]
            else:
                share_one = self._has_group_without(self._hosts[first], self._hosts[second])
            if share_one:
                return self._names_of(first, second)
        return ""

    def _names_of(self, first: int, second: int) -> str:
        return f"{self.ends[first].label} and {self.ends[second].label}"


def _pairs_with_one(keys: Mapping[int, object]) -> Iterator[tuple[int, int]]:
    """The ends that have the same key, with a sender before a receiver."""
    alike: dict[object, list[int]] = {}
    for end in sorted(keys):
        alike.setdefault(keys[end], []).append(end)
    for ends in alike.values():
        yield from itertools.combinations(ends, 2)


def _takes_part(end: Description) -> bool:
    """One that holds nothing need not have torch, or a GPU."""
    return end.group_rank is not None or end.inventory is None or bool(end.inventory.kinds)
