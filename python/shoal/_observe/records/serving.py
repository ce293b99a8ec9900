"""A run's pools and queues at one moment."""

import functools
from dataclasses import dataclass
from typing import Literal, TypeAlias

MemberPhase: TypeAlias = Literal["starting", "awaiting-weights", "serving", "leaving", "ended"]


@dataclass(eq=False)
class Member:
    phase: MemberPhase
    workers: list[int]
    running: int
    waiting: int  # for it alone, because of their keys
    is_blocked: bool  # one of its workers can start no call


@dataclass(eq=False)
class Pool:
    name: str
    size: int
    limit: int  # zero for none
    waiting: int
    keys: int
    finished: int
    replaced: int
    closed: bool
    failure: str
    members: list[Member]  # of a closed pool, its last
    origins: list[int]  # of its workers, past and present

    def members_in(self, phase: MemberPhase) -> list[Member]:
        return self._by_phase.get(phase, [])

    @functools.cached_property
    def _by_phase(self) -> dict[MemberPhase, list[Member]]:
        found: dict[MemberPhase, list[Member]] = {}
        for member in self.members:
            found.setdefault(member.phase, []).append(member)
        return found

    @property
    def starting(self) -> int:
        """With those that await weights, and those whose replacement has yet to begin."""
        return 0 if self.closed else max(0, self.size - len(self.members_in("serving")))

    def has_room_in(self, member: Member) -> bool:
        return member.phase == "serving" and not member.is_blocked and not 0 < self.limit <= member.running


@dataclass(eq=False)
class QueueEnd:
    """Its puts, or its takes."""

    items: int  # so far
    waiting: int
    origins: list[int]  # of the processes that have used it
    since_last: float
    longest_pause: float


@dataclass(eq=False)
class Queue:
    name: str
    items: int
    most_items: int
    bytes: int
    most_bytes: int
    lost: int
    closed: bool
    puts: QueueEnd
    takes: QueueEnd
