"""Tells the core who an end's peers are, and how it reaches each."""

from __future__ import annotations

import hashlib

from shoal import _core
from shoal._errors import Error

from .._plan.description import Address, Description, Part, Side
from .choice import WITHIN_A_HOST, Choice, Choices, Hop
from .connections import PeerConnections


class Peers:
    def __init__(
        self, part: Part, copier: _core.CopyEngine, memory: _core.EndMemory, connections: PeerConnections
    ) -> None:
        self.connections = connections
        self.choices: Choices
        self.chosen: dict[int, Choice] = {}  # by rank of the other side
        self.near: set[int] = set()  # those of them that share memory with this end
        self.memories: dict[Address, _core.EndMemory] = {}  # of the ends on this host
        self.name = ""  # of these very ends
        self.receivers_here = 0
        self.has_upstream = False
        self._part, self._copier, self._memory = part, copier, memory

    def meet(self, senders: Side, receivers: Side) -> None:
        part = self._part
        own_side, others = (senders, receivers) if part.is_sender else (receivers, senders)
        own = own_side[part.index]
        assert own
        self.choices = choices = Choices(senders, receivers, part.targets)
        self._open_memories(own, [*filter(None, senders), *filter(None, receivers)])
        self.receivers_here = sum(end.address in self.memories for end in receivers if end)
        addresses = [end and end.address for end in (*senders, *receivers)]
        self.name = hashlib.sha256(repr(addresses).encode()).hexdigest()[:24]

        def purpose(caller: int, called: str) -> str:
            return f"weights {self.name} {caller} to {called}"

        near = [
            self._peer(end, rank, False, Hop(), True)
            for rank, end in enumerate(own_side)
            if end and self._is_near(end, own)
        ]
        far: list[_core.Peer] = []
        remote: dict[int, tuple[Description, str]] = {}
        self.chosen = {}
        for rank, end in enumerate(others):
            if end:
                source, target = (part.index, rank) if part.is_sender else (rank, part.index)
                self.chosen[rank] = choice = choices.between(*((own, end) if part.is_sender else (end, own)))
                is_near = self._is_near(end, own)
                if not is_near:
                    remote[len(far)] = end, purpose(target, "sender")
                hop = Hop() if choice.is_external else choices.hop(source, target)
                far.append(self._peer(end, rank, choice.is_external, hop, is_near))
        self.near = {rank for rank, choice in self.chosen.items() if choice.name in WITHIN_A_HOST}

        # Receivers begin at different senders, since a listener takes only so many callers at once.
        in_turn = sorted(remote, key=lambda peer: (peer - part.index) % len(far))
        to_dial, to_admit = ({}, remote) if part.is_sender else ({peer: remote[peer] for peer in in_turn}, {})
        before, after = (None, None) if part.is_sender else choices.neighbours(part.index)
        upstream, downstream = (None if rank is None else receivers[rank] for rank in (before, after))
        if upstream:
            to_dial[len(far)] = upstream, purpose(part.index, "receiver")
        if downstream and after is not None:
            to_admit[len(far) + 1] = downstream, purpose(after, "receiver")
        self.has_upstream = upstream is not None

        def make_connections() -> _core.CopyEngine:
            sides = (near, far) if part.is_sender else (far, near)
            up, down = (self._connection_to(end) if end else None for end in (upstream, downstream))
            self._copier.meet(self._memory, *sides, up, down, choices.spans_hosts, choices.longest_chain)
            return self._copier

        self.connections.meet(own.label, make_connections, to_dial, to_admit)

    def _is_near(self, end: Description, own: Description) -> bool:
        return self.choices.host_of(end) == self.choices.host_of(own)

    def _open_memories(self, own: Description, ends: list[Description]) -> None:
        known, self.memories = self.memories | {self._memory.address(): self._memory}, {}
        for end in ends:
            try:
                if self._is_near(end, own):
                    self.memories[end.address] = known.get(end.address) or _core.EndMemory(*end.address)
            except Error as error:
                raise Error(
                    f"{end.label} cannot be reached through shared memory: {error}. It has ended, or this "
                    'process may not look into it; in that case, ask for transport="tcp".'
                ) from None

    def _peer(self, end: Description, rank: int, is_external: bool, hop: Hop, is_near: bool) -> _core.Peer:
        way = self.memories[end.address] if is_near else self._connection_to(end)
        layout = 0 if end.is_sender else self._part.targets[rank]
        return end.label, way, layout, self.choices.host_of(end), is_external, *hop

    def _connection_to(self, end: Description) -> _core.Connection:
        return end.site.ports[0][0] if end.site.ports else "", self.connections.lost_after
