"""One push, from when its source's first rank offers it until all are free again."""

from __future__ import annotations

from shoal._util import timeouts
from shoal.weights._endpoint.pool.protocol import FAIL, FINISH, KEEP, SNAPSHOT, SOURCE, Outcome

from .catch_up import CatchUp
from .feeder import Feeder
from .roster import Roster
from .target import Reply, Stage, Target
from .transfer import Transfer

_NOT_YET = 0  # no worker has this number
_SHORTEST_WAIT = 0.001


class Push:
    """It goes straight to the members that are soon ready. For the others, the source takes a snapshot."""

    def __init__(self, series: int, roster: Roster, catch_up: CatchUp, now: float) -> None:
        self.series = series
        self.source = Feeder(SOURCE, [_NOT_YET] * len(roster.channel._source), 0, now)
        self.wanted = 0  # the version to hold members for
        self.due = 0.0  # the end of its wait for them
        self.is_over = False
        self._roster, self._catch_up, self._setup = roster, catch_up, roster.channel._setup
        self._error, self._failed_worker = "", 0
        self._earlier = self._earlier_number = 0  # the newest version, and the last number that was given out
        self._may_send = True
        self._may_have_written = self._is_kept = False
        self._left_out: set[Target] = set()
        self._bytes_moved = 0
        self._transports: set[tuple[str, str]] = set()

    def on_offer(self, worker: int, reply: Reply, rank: int, named: int, only_if_needed: bool) -> None:
        self.source.workers[rank], self.source.waiting[worker] = worker, reply
        if not self.source.is_waiting():
            return
        roster, last = self._roster, self._roster.pool.last_version
        self._earlier, self._earlier_number = roster.version, last
        if only_if_needed and not self._catch_up.unfed:
            self._finish([], self.source.since)
        elif 0 < named <= last:
            self._end((FAIL, f"versions must rise, and version {named} cannot follow version {last}", 0))
        else:
            self.source.version = roster.pool.last_version = named or last + 1
            self.wanted = 0 if self._setup.snapshot else self.source.version

    def on_sent(self, worker: int, reply: Reply, outcome: Outcome) -> None:
        self.source.waiting[worker] = reply
        if self._is_kept and outcome.fault and not self._error:
            self._error, self._failed_worker = outcome.error, worker

    def advance(self, now: float) -> Transfer | None:
        """While no transfer is under way."""
        roster, version = self._roster, self.source.version
        if not self.source.is_waiting():
            return None
        if self._error:
            self._fail()
        elif self._is_kept:
            self._finish_from_snapshot(now)
        elif self._setup.snapshot:
            return self._advance_to_snapshot(now)
        elif self._may_send and self._is_worth_waiting(roster.behind(version), now):
            return None
        elif self._may_send and (takers := list(filter(self._can_take, roster.behind(version)))):
            return Transfer(self.source, takers, roster.plans, now)
        else:
            self._leave_the_rest(roster.behind(version), now)
        return None

    def conclude(self, transfer: Transfer) -> None:
        """Another follows only for those that a culprit has cost this one."""
        self._left_out |= transfer.culprits
        self._may_send = bool(transfer.culprits) and any(map(self._can_take, transfer.takers))
        outcomes = transfer.outcomes
        has_all = len(outcomes) == sum(len(target.workers) for target in transfer.takers)
        self._may_have_written |= not has_all or any(one.is_torn or not one.fault for one in outcomes)
        self._bytes_moved += sum(one.bytes_moved for one in outcomes)
        self._transports.update(pair for one in outcomes for pair in one.transports)
        self._error, self._failed_worker = transfer.feeders_error, transfer.failed_worker

    def abandon(self, error: str) -> None:
        """One of its source's ranks has died or raised, and that is what the pusher sees."""
        self._catch_up.may_ask_source = False
        if self._is_kept:
            self._catch_up.dismiss(self._catch_up.snapshot)
        self._end((FAIL, error, None))

    def _can_take(self, target: Target) -> bool:
        return target.stage is Stage.READY and target not in self._left_out

    def _is_worth_waiting(self, targets: list[Target], now: float) -> bool:
        seconds = self._roster.plans.copy_seconds
        self.due = max((target.expected_until(seconds) for target in targets), default=0.0)
        return self.due > now + _SHORTEST_WAIT

    def _advance_to_snapshot(self, now: float) -> Transfer | None:
        """Prompt members get the last one first, or pushes in quick succession would leave them none."""
        behind = self._roster.behind(self._earlier)
        if now < self.source.since + timeouts.PROMPT_MEMBER and self._catch_up.snapshot:
            if self._is_worth_waiting(behind, now):
                return None
            if any(target.stage is Stage.READY and not target.failures for target in behind):
                return self._catch_up.advance(now)
        self._keep(SOURCE)
        return None

    def _leave_the_rest(self, behind: list[Target], now: float) -> None:
        """Peers can feed those that were behind already, unless a hook has changed what the peers hold."""
        targets = self._roster.targets
        if behind and all(target.failed_at >= self.source.since for target in targets.values()):
            self._error = f"no member could take the push. Member {behind[0].index}: {behind[0].failure}"
            self._fail()
        elif len(behind) == len(targets) or any(
            target.version == self._earlier or self._setup.has_hooks for target in behind
        ):
            self._keep(SNAPSHOT)
        else:
            self._catch_up.dismiss(self._catch_up.snapshot)
            self._finish(behind, now)

    def _keep(self, role: str) -> None:
        self._is_kept, plan = True, self._roster.plans.plan_from(self.source.workers, SOURCE)
        self.source.tell(
            (KEEP, self.source.version, plan, self._catch_up.snapshot_for(role, self.source).number)
        )

    def _finish_from_snapshot(self, now: float) -> None:
        if snapshot := self._catch_up.snapshot:
            snapshot.version, snapshot.since = self.source.version, now
        self._roster.version = self.source.version
        self._roster.advance(self.source.version, now)  # before the pusher can make its next call
        self._finish(self._roster.behind(self.wanted or self._earlier), now)

    def _finish(self, behind: list[Target], now: float) -> None:
        self._catch_up.may_ask_source = True
        lagging = tuple(sorted({target.index for target in behind} | self._roster.pool.absent))
        # The longer of two reasons also says what a rank could not do.
        transports = dict(sorted(self._transports, key=lambda pair: len(pair[1])))
        self._end(
            (FINISH, self.source.version, self._bytes_moved, now - self.source.since, transports, lagging)
        )

    def _fail(self) -> None:
        """One rank raises, so that the error is a call's, and is reported even if nobody reads it."""
        pool, self._catch_up.may_ask_source = self._roster.pool, False
        if self._is_kept:
            self._catch_up.dismiss(self._catch_up.snapshot)
        if not self._may_have_written and pool.last_version == self.source.version:
            pool.last_version = self._earlier_number
        self._end(
            (FAIL, self._error, self.source.workers.index(self._failed_worker) if self._failed_worker else 0)
        )

    def _end(self, last_word: tuple[object, ...]) -> None:
        self.is_over = True
        self.source.tell(last_word)
