"""One version's way from one feeder to the members that are ready, watched for ends that die or freeze."""

from __future__ import annotations

import time
from collections.abc import Collection

from shoal._util import timeouts
from shoal.weights._endpoint.channel import new_series
from shoal.weights._endpoint.pool.protocol import FEEDERS_FAULT, OWN_FAULT, SEND, Order, Outcome

from .feeder import Feeder
from .plans import Plans
from .target import LONGEST_PATIENCE, Stage, Target


class Transfer:
    """Ends share rings and chains, so one that freezes stops all. It is then given up, and made again.

    Each end beats while it waits for the others, and hears in answer whether to go on.
    """

    def __init__(self, feeder: Feeder, takers: list[Target], plans: Plans, now: float) -> None:
        self.feeder, self.takers = feeder, takers
        self._takers = {worker: target for target in takers for worker in target.workers}
        self.meeting = plans.meeting_of(feeder.workers, feeder.role, list(self._takers))
        self.order = Order(
            new_series(), feeder.version, plans.plan_from(feeder.workers, feeder.role), self.meeting.key
        )
        self.outcomes: list[Outcome] = []  # the takers'
        self.feeders_error, self.failed_worker = "", 0
        self.culprits: set[Target] = set()
        self.is_given_up = self._is_explained = False
        self._began = now
        self._silence = (
            timeouts.FROZEN_END + 4 * plans.copy_seconds
        )  # an end may read all its weights at once
        self._heard = dict.fromkeys([*feeder.workers, *self._takers], now)  # of those that are still in it
        for target in takers:
            target.take(self.order)
        feeder.tell(tuple(self.order) if feeder.number else (SEND, *self.order))

    def is_over(self) -> bool:
        return not self._heard

    def give_way(self) -> None:
        """To a push, which its takers are to get instead."""
        self.is_given_up = self._is_explained = True

    def on_beat(self, worker: int, is_joining: bool) -> bool:
        if is_joining and self.culprits:  # the ends may not notice one that has gone before it joined
            self.is_given_up = True
        if worker in self._heard:
            self._heard[worker] = time.monotonic()
        return not self.is_given_up

    def on_outcome(self, worker: int, outcome: Outcome) -> None:
        if outcome.series != self.order.series or self._heard.pop(worker, None) is None:
            return
        self.is_given_up = self.is_given_up or bool(outcome.fault)
        target = self._takers.get(worker)
        if target:
            self.outcomes.append(outcome)
        if target and outcome.fault == OWN_FAULT:
            self.culprits.add(target)
        elif outcome.fault in (OWN_FAULT, FEEDERS_FAULT):
            self.fail_feeder(outcome.error, 0 if target else worker)

    def note_gone(self, workers: Collection[int]) -> None:
        """Once it has started, the other takers do without one that has died."""
        for worker in workers:
            if self._heard.pop(worker, None) is None:
                continue
            if worker in self._takers:
                self.culprits.add(self._takers[worker])
            else:
                self.fail_feeder("its source has ended")

    def fail_feeder(self, error: str, worker: int = 0) -> None:
        self.is_given_up = True
        if not self.feeders_error or (worker and not self.failed_worker):
            self.feeders_error, self.failed_worker = error, worker

    def watch(self, now: float) -> None:
        """A source in its push is never given up: nobody can stand in for it."""
        if now < self._began + self._silence:
            return
        for worker, heard in list(self._heard.items()):
            target = self._takers.get(worker)
            if now < heard + self._silence * (target or self.feeder).patience or not (
                target or self.feeder.number
            ):
                continue
            del self._heard[worker]
            self.give_way()
            if target:
                target.note_frozen()
                self.culprits.add(target)
            else:
                self.feeder.patience = min(2 * self.feeder.patience, LONGEST_PATIENCE)

    def conclude(self, now: float) -> None:
        """If nothing explains a failure, as when a link breaks, those that it hit take the blame."""
        if now < self._began + self._silence:
            for target in self.takers:
                target.patience = max(1, target.patience // 2)
        if not (self.culprits or self.feeders_error or self._is_explained):
            error = max((outcome.error for outcome in self.outcomes), default="")
            for target in self.takers:
                if target.stage is Stage.READY:
                    target.blame(error)
                    self.culprits.add(target)
