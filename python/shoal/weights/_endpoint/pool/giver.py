"""A thread that feeds lagging members from a snapshot or from a peer's weights, while its worker goes on."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from shoal._errors import Error

from ..._plan.shards import Weights
from ..ends import ChannelRanks, Ends, Setup
from .participant import Participant
from .protocol import OWN_FAULT, SOURCE, Coordinator, Order, Outcome


class Giver:
    """It lasts until the coordinator, which knows it by its number, has no more use for it."""

    def __init__(self, participant: Participant, number: int, weights: Weights, version: int) -> None:
        self.number = number
        self._participant, self._weights, self._version = participant, weights, version
        self._lock = threading.Lock()  # held during a transfer
        threading.Thread(target=self._run, name="shoal-giver", daemon=True).start()

    def give(self, weights: Weights, version: int) -> None:
        self._weights, self._version = weights, version

    def withdraw(self) -> dict[str, Any]:
        """Returns its weights, once it reads them no longer."""
        self._version = 0
        with self._lock:
            weights, self._weights = dict(self._weights), {}
        return weights

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            yield

    def _run(self) -> None:
        outcome = None
        with contextlib.suppress(Error):
            while order := self._participant.coordinator.ask("give", self.number, outcome):
                outcome = tuple(self._send(Order(*order)))
        self.withdraw()
        if self._participant.role != SOURCE:
            self._participant.ends.close()

    def _send(self, order: Order) -> Outcome:
        sender = self._participant.ends.sender
        assert sender
        with self._lock:
            if order.version != self._version:
                return Outcome(order.series, OWN_FAULT, "it holds that version no longer")
            return self._participant.run(
                order, lambda this: sender._push(this, self._weights), lambda: order.version != self._version
            )


def spare_sender(
    setup: Setup, guest: int, weights: Weights, coordinator: Coordinator, role: str
) -> Participant:
    """An end of its own for these weights, which forms no process group and keeps no copy for deltas."""
    transport = "tcp" if setup.transport == "tcp" else None
    spare = setup._replace(guests=(guest, guest), delta=False, snapshot=False, transport=transport)
    participant = Participant(Ends(spare, ChannelRanks(0, None), given=weights), coordinator, role)
    assert participant.ends.sender
    participant.ends.sender._weights = {}  # each transfer brings its own
    participant.introduce()
    return participant
