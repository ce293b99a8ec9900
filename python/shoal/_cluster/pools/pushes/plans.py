"""What the ends of a channel have said of themselves, and the plans that follow for its transfers."""

from __future__ import annotations

import dataclasses
import functools
import math
import pickle
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from shoal.weights._endpoint.ends import ChannelRanks, EndAddress
from shoal.weights._endpoint.pool.protocol import SOURCE, TARGET
from shoal.weights._plan.description import Abilities, Address, Description, Site, read_table, share_tables

from ..shared_answer import SharedAnswer
from .target import Target

_PLANS_KEPT = 4
_COPY_RATE = 4e9  # bytes a second, into a snapshot


class _End(NamedTuple):
    located: Description
    unplaced: Description  # which is the same for an end and its replacement
    shape: int  # a hash of that
    place: int  # and of where it is


class _Plan(NamedTuple):
    descriptions: SharedAnswer
    senders: dict[int, int]  # their indices, by worker


class Plans:
    """A plan has every member that there has been, so it changes only when the pool grows.

    Those that sit a transfer out are left out of its meeting.
    """

    def __init__(self, senders: list[Description]) -> None:
        self.copy_seconds = _most_bytes(senders) / _COPY_RATE
        self._ends: dict[int, dict[str, _End]] = {}  # by worker and role
        self._receivers: list[_End] = []
        self._slots: dict[tuple[int, int], int] = {}  # indices among those, by member and rank
        self._indices: dict[int, int] = {}  # the same, by worker
        self._shape: int | None = None  # a hash of the receivers', once it is needed
        self._plans: dict[int, _Plan] = {}

    def introduce(self, worker: int, role: str, pickled: bytes) -> None:
        located = pickle.loads(pickled)
        unplaced = dataclasses.replace(located, address=(0, 0, 0), site=Site(""), nonce=0)
        self._ends.setdefault(worker, {})[role] = _End(located, unplaced, hash(unplaced), hash(pickled))

    def join(self, target: Target) -> bool:
        """False unless all its ranks have introduced themselves."""
        if not all(TARGET in self._ends.get(worker, ()) for worker in target.workers):
            return False
        for rank, worker in enumerate(target.workers):
            index = self._indices[worker] = self._slots.setdefault((target.index, rank), len(self._slots))
            self._receivers[index : index + 1] = [self._ends[worker][TARGET]]
        self._shape = None
        return True

    def has_weights(self, target: Target) -> bool:
        inventories = (self._ends[worker][TARGET].located.inventory for worker in target.workers)
        return any(inventory and inventory.kinds for inventory in inventories)

    def forget(self, workers: Iterable[int]) -> None:
        for worker in workers:
            self._indices.pop(worker, None)
            self._ends.pop(worker, None)

    def plan_from(self, workers: list[int], role: str) -> int:
        """Returns its key."""
        senders = [self._ends[worker][role] for worker in workers]
        if self._shape is None:
            self._shape = hash(tuple(end.shape for end in self._receivers))
        key = hash((role, self._shape, *workers, *(end.shape for end in senders)))
        if (plan := self._plans.pop(key, None)) is None:
            sides = [[end.unplaced for end in side] for side in (senders, self._receivers)]
            if role != SOURCE:
                sides = [list(map(_without_groups, side)) for side in sides]
            descriptions = SharedAnswer(pickle.dumps(list(map(share_tables, sides))))
            plan = _Plan(descriptions, {worker: index for index, worker in enumerate(workers)})
        self._plans = dict(list(self._plans.items())[1 - _PLANS_KEPT :]) | {key: plan}
        return key

    def descriptions_in(self, key: int) -> SharedAnswer | None:
        """None for an end that slept through it."""
        return self._plans[key].descriptions if key in self._plans else None

    def index_in(self, key: int, worker: int, is_sender: bool) -> int | None:
        """On the worker's side."""
        if key not in self._plans:
            return None
        return (self._plans[key].senders if is_sender else self._indices).get(worker)

    def meeting_of(self, senders: list[int], role: str, receivers: list[int]) -> Meeting:
        return Meeting(
            [self._ends[worker][role] for worker in senders],
            {self._indices[worker]: self._ends[worker][TARGET] for worker in receivers},
        )


class Meeting:
    """Where the ends of one transfer are."""

    def __init__(self, senders: list[_End], receivers: dict[int, _End]) -> None:
        self.key = hash((*(end.place for end in senders), *sorted(end.place for end in receivers.values())))
        self._senders, self._receivers = senders, receivers

    @functools.cached_property
    def addresses(self) -> SharedAnswer:
        def place(end: _End) -> tuple[Address, Site]:
            return end.located.address, end.located.site

        ends = [
            EndAddress(ChannelRanks(rank, None), place(end), None) for rank, end in enumerate(self._senders)
        ]
        ends += [EndAddress(ChannelRanks(None, at), None, place(end)) for at, end in self._receivers.items()]
        return SharedAnswer(pickle.dumps(ends))


def _without_groups(end: Description) -> Description:
    """A copy for those that lag is not worth forming one."""
    return dataclasses.replace(
        end, transport="tcp" if end.transport == "tcp" else None, abilities=Abilities()
    )


def _most_bytes(ends: list[Description]) -> int:
    """That any of them holds."""
    inventories = [end.inventory for end in ends if end.inventory]
    counts = {table: Counter(read_table(table)[1]) for table in {one.table for one in inventories}}
    return max(
        sum(
            counts[one.table][kind] * size * math.prod(shape)
            for kind, (_, size, _, boxes) in enumerate(one.kinds)
            for _, shape in boxes
        )
        for one in inventories
    )
