"""One end's part in the transfers of a pool's channel, whose ends differ from one transfer to the next."""

from __future__ import annotations

import dataclasses
import pickle
import time
from collections.abc import Callable
from typing import Any

from shoal._errors import Error, Unreachable
from shoal._serde.failures import summary_of, traceback_of
from shoal._util import timeouts

from ..._errors import PeerFailed
from ..._plan.description import Description
from ..._transport.round import Round
from ..._transport.samples import ReplicasDiffer
from ..end import Report
from ..ends import ChannelRanks, Ends, is_a_peers_fault
from .protocol import FEEDERS_FAULT, NO_FAULT, OWN_FAULT, Coordinator, Order, Outcome

_GIVEN_UP = "the transfer was given up"


class _Misfit(Error):
    """The feeder cannot fill the members' weights."""


class Participant:
    """Its `ends` are a sender or a receiver, and never both."""

    def __init__(self, ends: Ends, coordinator: Coordinator, role: str) -> None:
        end, description = ends.sender or ends.receiver, next(filter(None, ends.describe()))
        assert end
        self.ends, self.coordinator, self.role = ends, coordinator, role
        self.error: Exception | None = None  # of the last transfer, if it was this end's own fault
        self._end, self._description = end, description
        self._plan = self._meeting = 0
        self._next_beat = 0.0

    def located(self) -> Description:
        address = self.ends.address()
        place = address.sender or address.receiver
        assert place
        return dataclasses.replace(self._description, address=place[0], site=place[1])

    def introduce(self) -> None:
        self.coordinator.tell("introduce", self.role, pickle.dumps(self.located()))

    def follow(self, plan: int) -> None:
        if plan == self._plan:
            return
        index = self._ask("index", plan, self._end._is_sender)
        senders, receivers = pickle.loads(self._ask("plan", plan))
        ranks = ChannelRanks(index, None) if self.ends.sender else ChannelRanks(None, index)
        self._plan = self._meeting = 0
        if faults := self.ends.plan(senders, receivers, ranks, senders[0].label):
            raise _Misfit(f"{senders[0].label} no longer fits the pool's members: {faults[0]}")
        if self.ends.receiver:
            self.ends.receiver._digests = {}  # any member may come to be copied
        self._plan = plan

    def run(
        self, order: Order, move: Callable[[Round], Report], is_stale: Callable[[], bool] = bool
    ) -> Outcome:
        def beat(is_joining: bool) -> None:
            if is_stale():
                raise PeerFailed(_GIVEN_UP)
            if time.monotonic() >= self._next_beat:
                self._ask("beat", order.series, is_joining)
                self._next_beat = time.monotonic() + timeouts.TRANSFER_BEAT

        this = Round(order.series, 1, least_version=order.version, is_new_version=False, on_wait=beat)
        self._next_beat, self.error, has_met = time.monotonic() + timeouts.TRANSFER_BEAT, None, False
        try:
            self.follow(order.plan)
            self._meet(order)
            has_met, self._end._version = True, 0  # the coordinator alone numbers versions
            report = move(this)
        except Exception as error:
            fault = self._fault_of(error, has_met)
            self.error = error if fault == OWN_FAULT else None
            self._renew()
            text = summary_of(error) if isinstance(error, Error) else traceback_of(error)
            return Outcome(order.series, fault, text)
        return Outcome(order.series, "", "", False, report.bytes_moved, tuple(report.transports.items()))

    def _ask(self, verb: str, *args: Any) -> Any:
        if (answer := self.coordinator.ask(verb, *args)) is None or answer is False:
            raise PeerFailed(_GIVEN_UP)
        return answer

    def _meet(self, order: Order) -> None:
        if order.meeting != self._meeting:
            self.ends.meet(pickle.loads(self._ask("meeting", order.series)))
            self._meeting = order.meeting

    def _fault_of(self, error: Exception, has_met: bool) -> str:
        """Between two ends that cannot reach each other, it is the member's."""
        if is_a_peers_fault(error):
            return NO_FAULT
        is_misfit = isinstance(error, _Misfit | ReplicasDiffer) or isinstance(error.__cause__, ReplicasDiffer)
        if self.ends.receiver:
            return FEEDERS_FAULT if is_misfit else OWN_FAULT
        return OWN_FAULT if is_misfit or (has_met and not isinstance(error, Unreachable)) else NO_FAULT

    def _renew(self) -> None:
        """A frozen end may wake at any time, and go on with the memory and connections that it knew."""
        if self._end._closed.is_set():
            return
        self._end._renew()
        self._plan = self._meeting = 0
        self.introduce()
