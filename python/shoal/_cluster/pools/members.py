"""One pool's members, through their deaths and its resizes. Its changes run under the controller's lock."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from shoal import _core
from shoal._engines.placement.role import Role
from shoal._errors import Error, HostLost, PlacementError
from shoal._util.shapes import MOST_RANKS

from ..launcher import Position
from ..worker_group import ActorGroup, WorkerGroup
from .channels import PoolChannels
from .template import Template

_STARTS = 3  # that may fail in a row

Reply = Callable[[Exception | None], None]


class Controller(Protocol):
    closed: bool

    def changing(self) -> threading.RLock: ...
    def restart_ranks(self, group: WorkerGroup, ranks: list[int]) -> None: ...
    def extend(
        self, first: WorkerGroup, role: Role, actors: ActorGroup, positions: list[Position]
    ) -> WorkerGroup: ...
    def vacate(self, group: WorkerGroup, ranks: Collection[int]) -> None: ...
    def end(self, *groups: WorkerGroup) -> None: ...


@dataclass(eq=False)
class Member:
    index: int
    group: WorkerGroup  # the mesh's, or one of its own
    ranks: list[int]  # in that
    workers: list[int]
    is_ready: bool = False  # it was built, and has had its weights
    is_on_trial: bool = False  # it was added, and has never been ready
    is_leaving: bool = False
    failed_starts: int = 0


class _Resize(NamedTuple):
    added: list[Member]
    caller: int  # a worker
    reply: Reply


class Members:
    def __init__(
        self,
        controller: Controller,
        driver: _core.Driver,
        template: Template,
        limit: int,
        channels: PoolChannels,
    ) -> None:
        self.template, self.limit, self.channels, self.number = template, limit, channels, channels.pool
        self.is_closed = False
        self.replaced = 0
        self._controller, self._driver = controller, driver
        self._members: dict[int, Member] = {}
        self._leavers = 0
        self._leaving: set[int] = set()  # their workers
        self._resizes: list[_Resize] = []
        for index, ranks in enumerate(template.members):
            self._enlist(Member(index, template.group, ranks, []))
        self._settle()

    def resize(self, size: int, caller: int, reply: Reply) -> None:
        if size * len(self.template.members[-1]) > MOST_RANKS:
            raise ValueError(f"a pool has at most {MOST_RANKS:,} workers, so it cannot have {size:,} members")
        staying, added = self._staying(), list[Member]()
        free = (index for index in itertools.count() if index not in self._members)
        try:
            for index in itertools.islice(free, max(0, size - len(staying))):
                following = size - len(staying) - len(added) - 1
                added.append(member := Member(index, *self._start(index, following), [], is_on_trial=True))
                self._enlist(member)
        except Exception:
            for member in added:
                self._remove(member)
            raise
        for member in sorted(staying, key=lambda member: (not member.is_ready, member.index))[size:]:
            self._remove(member)
        on_trial = [member for member in self._staying() if member.is_on_trial]
        self._resizes.append(_Resize(on_trial, caller, reply))
        self._settle()

    def on_ready(self, index: int) -> None:
        member = self._members[index]
        member.is_ready, member.is_on_trial, member.failed_starts = True, False, 0
        self._settle()

    def count_gone(self, index: int) -> None:
        """At once, and so without the lock."""
        member = self._members.get(index)
        self.replaced += not (member and member.is_leaving)

    def on_gone(self, index: int, cause: str) -> None:
        member = self._members[index]
        self._read_constructors(member)
        was_restarted = self._latest_of(member) != member.workers  # by the user
        member.failed_starts += not (member.is_ready or was_restarted)
        if member.is_leaving:
            self._drop(member)
        elif member.failed_starts < _STARTS:
            self._replace(member, cause)
        else:
            self._give_up(member, cause)
        self._settle()

    def close(self, text: str, *, has_failed: bool) -> None:
        self.is_closed = True
        self._driver.close_pool(self.number, text, has_failed)
        self.channels.close()
        if has_failed:
            _core.report(text)

    def added_groups(self) -> list[WorkerGroup]:
        return [member.group for member in self._members.values() if member.group is not self.template.group]

    def _staying(self) -> list[Member]:
        return [member for member in self._members.values() if not member.is_leaving]

    def _enlist(self, member: Member) -> None:
        member.workers, member.is_ready = self._latest_of(member), False
        self._members[member.index] = member
        self.channels.add_member(member.index, member.workers, self.template.answering(member.index))

    def _remove(self, member: Member) -> None:
        member.is_leaving = True
        self._leavers += 1
        self._leaving.update(member.workers)
        self._driver.remove_member(self.number, member.index)

    def _start(self, index: int, following: int = 0) -> tuple[WorkerGroup, list[int]]:
        """In its place in the mesh, if it has one that is still to be had."""
        template = self.template
        if index < len(template.members) and self._restart(template.group, template.members[index]):
            return template.group, template.members[index]
        others = (one.group.launcher.slots[rank] for one in self._members.values() for rank in one.ranks)
        role = template.role_for(index, others)._replace(following=following)
        positions = template.positions_for(index)
        while True:
            with contextlib.suppress(HostLost):  # just after it was chosen, and it will not be again
                group = self._controller.extend(template.group, role, template.actors_for(index), positions)
                return group, list(range(role.size))

    def _restart(self, group: WorkerGroup, ranks: list[int]) -> bool:
        if any(group.launcher.slots[rank].host.loss for rank in ranks):
            return False
        with contextlib.suppress(PlacementError, HostLost):
            if len(ranks) > 1:
                group.launcher.set_apart(ranks)
            self._controller.restart_ranks(group, ranks)
            return True
        return False

    def _replace(self, member: Member, cause: str) -> None:
        try:
            is_replaced = set(self._latest_of(member)).isdisjoint(member.workers)
            if not (is_replaced or self._restart(member.group, member.ranks)):
                self._drop(member)
                member.group, member.ranks = self._start(member.index)
        except Error as error:
            self._go_on_without(member, f"{cause}\nIt cannot be replaced: {error}")
        else:
            self._enlist(member)

    def _give_up(self, member: Member, cause: str) -> None:
        text = f"member {member.index} ended before it was ready, {_STARTS} times in a row. The last: {cause}"
        if member.is_on_trial:
            self._go_on_without(member, text)
        else:
            self.close(f"pool '{self.template.name}' has failed: {text}", has_failed=True)

    def _go_on_without(self, member: Member, why: str) -> None:
        self._drop(member)
        name, left = self.template.name, len(self._members) - self._leavers
        waiting = [resize for resize in self._resizes if member in resize.added]
        if not left:
            self.close(f"pool '{name}' has lost its last member: {why}", has_failed=True)
        elif not waiting:
            _core.report(f"pool '{name}' goes on with {left} member{'s' * (left != 1)}: {why}")
        for resize in waiting:
            self._resizes.remove(resize)
            resize.reply(Error(f"pool '{name}' cannot grow: {why}"))

    def _drop(self, member: Member) -> None:
        if self._members.pop(member.index, None) is None:
            return
        self._leavers -= member.is_leaving
        self._leaving.difference_update(member.workers)
        self.channels.drop_member(member.index)
        if member.group is self.template.group:
            self._controller.vacate(member.group, member.ranks)
        else:
            self._controller.end(member.group)

    def _settle(self) -> None:
        if self.is_closed:
            return
        self._driver.set_pool_size(self.number, len(self._members) - self._leavers)
        leaving = self._leaving
        for resize in list(self._resizes):
            if leaving and resize.caller not in leaving:  # a leaver that waited could never finish its call
                continue
            if not any(member.is_on_trial and not member.is_leaving for member in resize.added):
                self._resizes.remove(resize)
                resize.reply(None)

    def _read_constructors(self, member: Member) -> None:
        """Their errors are the pool's to report, if they keep coming."""
        if actors := member.group.actor_groups.get(0):
            for rank in member.ranks:
                actors.constructions[rank]._call.abandon(forgive=True)
                if failure := actors.constructions[rank]._call.failure():
                    _ = failure.text

    @staticmethod
    def _latest_of(member: Member) -> list[int]:
        return [member.group.workers[rank] for rank in member.ranks]
