"""One channel's pushes into a pool, and the catching up between them. It runs one transfer at a time."""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Any

from shoal._errors import Error
from shoal.weights._endpoint.pool.channel import PoolChannel
from shoal.weights._endpoint.pool.protocol import FAIL, Outcome

from .catch_up import CatchUp
from .push import Push
from .roster import Roster
from .target import FedPool, Reply
from .transfer import Transfer
from .waits import Waits

_TICK = 0.05  # between looks at the clock and for dead sources, while anything is going on


class Coordinator:
    """Messages change its state, and `advance` then does whatever has become possible.

    Each goes to the method `on_<verb>` of this or of one of its parts, with the worker that sent it, and with
    a function for the answer if it wants one.
    """

    def __init__(self, pool: FedPool, channel: PoolChannel) -> None:
        self.roster = Roster(pool, channel)
        self._catch_up = CatchUp(self.roster)
        self._waits = Waits(self.roster, self._catch_up)
        self._push: Push | None = None
        self._transfer: Transfer | None = None
        self._sources: set[int] = set()  # the living workers that have pushed
        self._source_of: dict[int, int] = {}  # the last to push, by rank
        self._is_closing = False
        self._next_tick = 0.0
        self._handlers = {
            name.removeprefix("on_"): getattr(part, name)
            for part in (self.roster, self._catch_up, self._waits, self)
            for name in vars(type(part))
            if name.startswith("on_")
        }

    def handle(self, worker: int, reply: Reply | None, verb: str, *args: Any) -> None:
        self._handlers[verb](worker, *([reply] if reply else []), *args)

    def remove_member(self, index: int) -> None:
        self._note_gone(self.roster.remove(index).workers)

    def close(self) -> None:
        if self._push:
            self._push.abandon("the channel is closed")
        self._catch_up.dismiss_peers()
        self._catch_up.dismiss(self._catch_up.snapshot)
        self._waits.close()
        self.roster.close()
        self.roster.channel._free_ends()

    def advance(self) -> float | None:
        """Returns the seconds after which it is due again, even with no message."""
        now, roster = time.monotonic(), self.roster
        if now >= self._next_tick:
            self._next_tick = now + _TICK
            self._look_for_dead_sources()
        if self._transfer:
            self._watch(self._transfer, now)
        if push := self._push:
            roster.advance(max(roster.version, push.wanted), now)
            self._transfer = self._transfer or push.advance(now)
            self._push = None if push.is_over else push
        if not self._push:
            roster.advance(roster.version, now)
            self._transfer = self._transfer or self._catch_up.advance(now)
        self._waits.advance(now)
        if self._push and self._push.due > now:
            return min(_TICK, self._push.due - now)
        if (
            self._push
            or self._transfer
            or self._waits.pending
            or not self._catch_up.starved >= set(roster.held())
        ):
            return _TICK
        if self._is_closing:
            for target in self._catch_up.starved:
                target.replace("its channel was closed before it had whole weights")
            roster.pool.forget(roster.channel._setup.channel)
        return None

    def on_close(self, worker: int) -> None:
        """Members that lag still catch up."""
        self._is_closing = True

    # In a transfer

    def on_meeting(self, worker: int, reply: Reply, series: int) -> None:
        transfer = self._transfer
        reply(transfer.meeting.addresses if transfer and transfer.order.series == series else None)

    def on_beat(self, worker: int, reply: Reply, series: int, is_joining: bool) -> None:
        transfer = self._transfer
        reply(bool(transfer and transfer.order.series == series and transfer.on_beat(worker, is_joining)))

    def on_give(self, worker: int, reply: Reply, number: int, outcome: tuple[Any, ...] | None) -> None:
        if outcome:
            self._note_outcome(worker, outcome)
        self._catch_up.note_waiting(worker, reply, number)

    def on_taken(self, worker: int, reply: Reply, outcome: tuple[Any, ...]) -> None:
        if target := self.roster.by_worker.get(worker):
            target.on_taken(worker, reply, self._note_outcome(worker, outcome))
            self.roster.version = max(self.roster.version, target.version)
        else:
            reply(None)

    # In a push

    def on_offer(
        self, worker: int, reply: Reply, series: int, rank: int, named: int, only_if_needed: bool
    ) -> None:
        if self._is_closing and not only_if_needed:
            reply(Error("the channel is closed"))
            return
        if (earlier := self._source_of.get(rank)) != worker and earlier in self._sources:
            self._look_for_dead_sources()  # such as the one that it replaces
        self._source_of[rank] = worker
        if self._push and self._push.series != series:
            self._abandon(self._push, "a rank of its source has ended")
        push = self._push or Push(series, self.roster, self._catch_up, time.monotonic())
        self._sources.add(worker)
        push.on_offer(worker, reply, rank, named, only_if_needed)
        self._push = None if push.is_over else push
        if push.wanted and self._transfer:
            self._transfer.give_way()
        if push.source.version:
            self._catch_up.dismiss_peers()

    def on_sent(self, worker: int, reply: Reply, series: int, outcome: tuple[Any, ...]) -> None:
        noted = self._note_outcome(worker, outcome)
        if self._push and self._push.series == series:
            self._push.on_sent(worker, reply, noted)
        else:
            reply((FAIL, "another rank of its source has failed", None))

    def on_withdraw(self, worker: int, series: int, error: str) -> None:
        if self._push and self._push.series == series:
            self._abandon(self._push, error)

    def _note_outcome(self, worker: int, fields: tuple[Any, ...]) -> Outcome:
        outcome = Outcome(*fields)
        if self._transfer:
            self._transfer.on_outcome(worker, outcome)
        return outcome

    def _watch(self, transfer: Transfer, now: float) -> None:
        transfer.watch(now)
        if not transfer.is_over():
            return
        self._transfer = None
        transfer.conclude(now)
        if transfer.feeder.number:
            self._catch_up.conclude(transfer)
        elif self._push and transfer.feeder is self._push.source:
            self._push.conclude(transfer)

    def _abandon(self, push: Push, error: str) -> None:
        if self._transfer and self._transfer.feeder is push.source:
            self._transfer.note_gone(push.source.workers)
        push.abandon(error)
        self._push = None

    def _look_for_dead_sources(self) -> None:
        if dead := self._sources.difference(self.roster.pool.driver.workers()):
            self._sources -= dead
            self._catch_up.may_ask_source = False
            self._note_gone(dead)

    def _note_gone(self, workers: Collection[int]) -> None:
        if self._push and not set(self._push.source.workers).isdisjoint(workers):
            self._abandon(self._push, "a rank of its source has ended")
        if self._transfer:
            self._transfer.note_gone(workers)
        self._catch_up.note_gone(workers)
        self.roster.plans.forget(workers)
