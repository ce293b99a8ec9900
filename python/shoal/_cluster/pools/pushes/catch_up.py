"""Finds a feeder for members that lag, between pushes."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from shoal import _core
from shoal._util import timeouts
from shoal.weights._endpoint.pool.protocol import PEER

from .feeder import Feeder
from .roster import Roster
from .target import Reply, Stage, Target
from .transfer import Transfer


class CatchUp:
    """It tries the snapshot, then peers, then has the source push its present weights as a new version."""

    def __init__(self, roster: Roster) -> None:
        self.snapshot: Feeder | None = None
        self.may_ask_source = False  # it has pushed since it started, and its last push succeeded
        self.unfed: set[Target] = set()  # that no giver can help
        self.starved: set[Target] = set()  # those of them that wait for the user's next push
        self._roster = roster
        self._numbers = itertools.count(1)
        self._givers: dict[int, Feeder] = {}  # by number
        self._asked: dict[Target, Feeder] = {}  # peers, even those that turned out unable
        self._sources_push: _core.Call | None = None

    def advance(self, now: float) -> Transfer | None:
        roster = self._roster
        ready = [target for target in roster.behind(roster.version) if target.stage is Stage.READY]
        starved, self.starved, self.unfed = self.starved, set(), set()
        if not ready:
            self.dismiss_peers()
            return None
        givers = [giver for giver in self._givers.values() if giver.version == roster.version]
        if giver := next((giver for giver in givers if giver.is_waiting()), None):
            due = [target for target in ready if now >= target.retry_at()]
            # One that has failed goes alone, so that it cannot fail the others.
            takers = [target for target in due if not target.failures] or due[:1]
            return Transfer(giver, takers, roster.plans, now) if takers else None
        waited = min((now - giver.since for giver in givers), default=float("inf"))
        if waited < timeouts.PROMPT_MEMBER or self._ask_a_peer(now) or waited < timeouts.SLOW_MEMBERS:
            return None
        for target in ready:
            target.stop_waiting()
        self.unfed = set(ready)
        if not (self._ask_source() or givers or self._fall_back()):
            self.starved = set(ready)
            for target in self.starved - starved:
                _core.report(
                    f"member {target.index} of pool '{roster.pool.name}' serves nothing until the next push: "
                    "no peer can give it the newest weights, and their source has ended, restarted or failed"
                )
        return None

    def conclude(self, transfer: Transfer) -> None:
        giver = transfer.feeder
        if transfer.feeders_error or (giver.role == PEER and not giver.is_waiting()):
            self.dismiss(giver)
        else:
            self.dismiss_peers()

    def snapshot_for(self, role: str, source: Feeder) -> Feeder:
        """Its givers, and its memory, last from push to push. It has no version until it is taken."""
        if self.snapshot and self.snapshot.workers != source.workers:
            self.dismiss(self.snapshot)
        self.snapshot = self.snapshot or self._add_giver(role, source.workers, -1, source.since)
        self.snapshot.version = -1
        return self.snapshot

    def note_waiting(self, worker: int, reply: Reply, number: int) -> None:
        if giver := self._givers.get(number):
            giver.waiting[worker] = reply
        else:
            reply(None)

    def on_cannot_give(self, worker: int, number: int) -> None:
        self.dismiss(self._givers.get(number))

    def note_gone(self, workers: Collection[int]) -> None:
        for giver in list(self._givers.values()):
            if not set(giver.workers).isdisjoint(workers):
                self.dismiss(giver)

    def dismiss(self, giver: Feeder | None) -> None:
        if giver:
            self._givers.pop(giver.number, None)
            giver.tell(None)
        if giver is self.snapshot:
            self.snapshot = None

    def dismiss_peers(self) -> None:
        """They are asked anew each time, since a peer's calls may change its weights."""
        while self._asked:
            self.dismiss(self._asked.popitem()[1])

    def _ask_a_peer(self, now: float) -> bool:
        version = self._roster.version
        for peer in self._roster.targets.values() if version else ():
            if peer.stage is Stage.SERVING and peer.version == version and peer not in self._asked:
                self._asked[peer] = self._add_giver(PEER, peer.workers, version, now)
                peer.run("offer_copy", self._asked[peer].number, version)
                return True
        return False

    def _ask_source(self) -> bool:
        """Returns whether its push is on the way."""
        if self.may_ask_source:
            self.may_ask_source, self._sources_push = False, self._roster.channel._push_if_needed()
        return bool(self._sources_push and not self._sources_push.wait(0))

    def _fall_back(self) -> bool:
        """If the newest version is lost, the one before it must serve: a restarted trainer needs samples."""
        roster = self._roster
        highest = max(target.version for target in roster.targets.values())
        if not 0 < highest < roster.version:
            return False
        _core.report(
            f"pool '{roster.pool.name}' goes on with version {highest}: no member got {roster.version}"
        )
        roster.version = highest
        return True

    def _add_giver(self, role: str, workers: list[int], version: int, now: float) -> Feeder:
        giver = Feeder(role, workers, version, now, next(self._numbers))
        self._givers[giver.number] = giver
        return giver
