"""Requests that are answered when the members have come far enough."""

from __future__ import annotations

import time
from collections.abc import Callable

from shoal._errors import Error
from shoal._util import timeouts
from shoal.weights._endpoint.pool.protocol import SOURCE

from ..shared_answer import SharedAnswer
from .catch_up import CatchUp
from .roster import Roster
from .target import Reply, Stage

# Gives the answer, or None while there is none.
Condition = Callable[[float], object]


class Waits:
    def __init__(self, roster: Roster, catch_up: CatchUp) -> None:
        # A source's ranks share a condition, so that it is looked at once for all of them.
        self.pending: dict[Condition, list[Reply]] = {}
        self._roster, self._catch_up = roster, catch_up
        self._drains_until = 0.0
        self._verifying: tuple[int, dict[int, int]] = 0, {}  # a series, and its workers so far, by rank

    def advance(self, now: float) -> None:
        for condition in list(self.pending):
            if (answer := condition(now)) is not None:
                self._answer(condition, answer)

    def close(self) -> None:
        for condition in list(self.pending):
            self._answer(condition, Error("the channel is closed"))

    def on_connect(self, worker: int, reply: Reply) -> None:
        """One member shows that the weights fit. The others get a little longer, and may also join later."""
        roster, until = self._roster, float("inf")

        def outcome(now: float) -> object:
            nonlocal until
            if roster.misfit:
                return Error(roster.misfit)
            if any(joined := [target.has_joined for target in roster.targets.values()]):
                until = min(until, now if all(joined) else now + timeouts.SLOW_MEMBERS)
            roster.is_connecting = now < until
            return None if roster.is_connecting else True

        self.pending[outcome] = [reply]

    def on_drain(self, worker: int, reply: Reply) -> None:
        """Of a source that is to stop, whose snapshot may be the only copy."""
        self._drains_until = time.monotonic() + timeouts.SLOW_MEMBERS
        self.pending.setdefault(self._drained, []).append(reply)

    def on_settle(self, worker: int, reply: Reply, series: int, rank: int) -> None:
        """Of a source that is to verify, and so cannot push. It gets a plan, and the members' workers."""
        if series != self._verifying[0]:
            self._answer(self._settled, Error("a rank of its source has ended"))
            self._verifying = series, {}
        self._verifying[1][rank] = worker
        self.pending.setdefault(self._settled, []).append(reply)

    def _drained(self, now: float) -> object:
        needy = [one for one in self._roster.held() if now < self._drains_until or one.is_due_a_transfer()]
        return None if self._catch_up.snapshot and needy else True

    def _settled(self, now: float) -> object:
        roster, ranks = self._roster, self._verifying[1]
        if unfed := self._catch_up.unfed:
            index = min(target.index for target in unfed)
            return Error(f"member {index} lacks version {roster.version}, and no peer can give it that")
        targets = roster.targets.values()
        is_settled = targets and all(one.has_joined and one.stage is Stage.SERVING for one in targets)
        if not is_settled or len(ranks) < len(roster.channel._source):
            return None
        plan = roster.plans.plan_from([ranks[rank] for rank in sorted(ranks)], SOURCE)
        return SharedAnswer((plan, list(roster.by_worker)))

    def _answer(self, condition: Condition, answer: object) -> None:
        for reply in self.pending.pop(condition, ()):
            reply(answer)
