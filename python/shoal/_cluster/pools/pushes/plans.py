"""What the ends of a channel have said of themselves, and the plans that follow for its transfers."""

from __future__ import annotations

import dataclasses
import functools
import math
import pickle
from collections.abc import Iterable
from typing import NamedTuple

from shoal.weights._endpoint.ends import ChannelRanks, EndAddress
from shoal.weights._endpoint.pool.protocol import SOURCE, TARGET
from shoal.weights._plan.description import Abilities, Address, Description, Site, read_table, share_tables

from .target import Target

_PLANS_KEPT = 4
_COPY_RATE = 4e9  # bytes a second, into a snapshot


class _End(NamedTuple):
    located: Description
    unplaced: Description  # which is the same for an end and its replacement
    shape: int  # a hash of that
    place: int  # and of where it is


class Plans:
    """A plan has every member that there has been, so it changes only when the pool grows.

    Those that sit a transfer out are left out of its meeting.
    """

    def __init__(self, senders: list[Description]) -> None:
        self.copy_seconds = max(map(_bytes_of, senders)) / _COPY_RATE
        self._ends: dict[tuple[int, str], _End] = {}  # by worker and role
        self._receivers: dict[tuple[int, int], _End] = {}  # by member and rank
        self._indices: dict[int, int] = {}  # among those, by worker
        self._shape = 0  # a hash of the receivers'
        self._plans: dict[int, tuple[bytes, list[int]]] = {}  # the descriptions, and the senders' workers

    def introduce(self, worker: int, role: str, pickled: bytes) -> None:
        located = pickle.loads(pickled)
        unplaced = dataclasses.replace(located, address=(0, 0, 0), site=Site(""), nonce=0)
        self._ends[worker, role] = _End(located, unplaced, hash(unplaced), hash(pickled))

    def join(self, target: Target) -> bool:
        """False unless all its ranks have introduced themselves."""
        if not all((worker, TARGET) in self._ends for worker in target.workers):
            return False
        for rank, worker in enumerate(target.workers):
            self._receivers[target.index, rank] = self._ends[worker, TARGET]
        slots = list(self._receivers)
        self._indices |= {
            worker: slots.index((target.index, rank)) for rank, worker in enumerate(target.workers)
        }
        self._shape = hash(tuple(end.shape for end in self._receivers.values()))
        return True

    def has_weights(self, target: Target) -> bool:
        inventories = (self._ends[worker, TARGET].located.inventory for worker in target.workers)
        return any(inventory and inventory.kinds for inventory in inventories)

    def forget(self, workers: Iterable[int]) -> None:
        gone = set(workers)
        self._indices = {worker: index for worker, index in self._indices.items() if worker not in gone}
        self._ends = {key: end for key, end in self._ends.items() if key[0] not in gone}

    def plan_from(self, workers: list[int], role: str) -> int:
        """Returns its key."""
        senders = [self._ends[worker, role] for worker in workers]
        key = hash((role, self._shape, *workers, *(end.shape for end in senders)))
        if (plan := self._plans.pop(key, None)) is None:
            sides = [[end.unplaced for end in side] for side in (senders, self._receivers.values())]
            if role != SOURCE:
                sides = [list(map(_without_groups, side)) for side in sides]
            plan = pickle.dumps(list(map(share_tables, sides))), workers
        self._plans = dict(list(self._plans.items())[1 - _PLANS_KEPT :]) | {key: plan}
        return key

    def part_of(self, key: int, worker: int, is_sender: bool) -> tuple[int, bytes] | None:
        """The worker's index on its side, and all descriptions. None for an end that slept through it."""
        if key not in self._plans or not (is_sender or worker in self._indices):
            return None
        descriptions, senders = self._plans[key]
        return senders.index(worker) if is_sender else self._indices[worker], descriptions

    def meeting_of(self, senders: list[int], role: str, receivers: list[int]) -> Meeting:
        return Meeting(
            [self._ends[worker, role] for worker in senders],
            {self._indices[worker]: self._ends[worker, TARGET] for worker in receivers},
        )


class Meeting:
    """Where the ends of one transfer are."""

    def __init__(self, senders: list[_End], receivers: dict[int, _End]) -> None:
        self.key = hash((*(end.place for end in senders), *sorted(end.place for end in receivers.values())))
        self._senders, self._receivers = senders, receivers

    @functools.cached_property
    def addresses(self) -> bytes:
        def place(end: _End) -> tuple[Address, Site]:
            return end.located.address, end.located.site

        return pickle.dumps(
            [EndAddress(ChannelRanks(rank, None), place(end), None) for rank, end in enumerate(self._senders)]
            + [
                EndAddress(ChannelRanks(None, index), None, place(end))
                for index, end in self._receivers.items()
            ]
        )


def _without_groups(end: Description) -> Description:
    """A copy for those that lag is not worth forming one."""
    return dataclasses.replace(
        end, transport="tcp" if end.transport == "tcp" else None, abilities=Abilities()
    )


def _bytes_of(end: Description) -> int:
    assert end.inventory
    sizes = [size * sum(math.prod(shape) for _, shape in boxes) for _, size, _, boxes in end.inventory.kinds]
    return sum(sizes[kind] for kind in read_table(end.inventory.table)[1])
