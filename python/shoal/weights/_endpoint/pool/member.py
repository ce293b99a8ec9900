"""The calls that a pool's channel makes in the workers of its members."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Coroutine
from typing import Any

from shoal._errors import Error, Incomplete
from shoal._serde.failures import traceback_of
from shoal._worker import state

from ..._plan.description import Description, Part, read_table, refuse
from ..._plan.shards import read
from ..._transport.choice import Choices
from .. import steps
from ..catch_up import is_as_pushed
from ..ends import RESTARTED, ChannelRanks, Ends, Setup
from .giver import Giver, spare_sender
from .hold import Hold, allow_only
from .participant import Participant
from .protocol import PEER, RESUME, TARGET, WAIT_TORN, Coordinator, Order

_members: dict[str, Member] = {}


class Member:
    """One rank of one."""

    def __init__(self, setup: Setup, coordinator: Coordinator, lacks_weights: bool) -> None:
        self._setup, self._coordinator = setup, coordinator
        self._ends = Ends(setup, ChannelRanks(None, 0))
        self._actor = self._ends.target
        self._participant = Participant(self._ends, coordinator, TARGET)
        self._giver: Giver | None = None
        self._hold = Hold(self._ends, coordinator)
        own = self._participant.located()
        _refuse_misfit(setup, own)
        assert own.inventory
        self._names = read_table(own.inventory.table)[0]
        self._actor.unusable_weights.pop(state.Restarted(setup.channel), None)
        if lacks_weights:
            self._mark(state.NOT_CAUGHT_UP)
        state.on_stopping[setup.channel] = functools.partial(close, setup.channel)
        if self._actor.has_read_version:
            coordinator.tell("seen", self._actor.version)
        self._participant.introduce()

    def hold(self, attempt: int, least: int, most: int) -> Coroutine[Any, Any, None] | None:
        if self._giver:  # before a hook can change what it reads
            self._giver.withdraw()
        return self._hold.begin(attempt, least, most)

    def allow_async_calls(self) -> None:
        self._hold.allow_async_calls()

    def take(self, order: Any) -> None:
        """While its weights are half written it stays in here, so that no task sees them."""
        try:
            while isinstance(order, tuple):
                outcome = self._participant.run(Order(*order), self._ends.write)
                is_torn = state.HALF_WRITTEN in self._actor.unusable_weights.values()
                order = self._coordinator.ask("taken", tuple(outcome._replace(is_torn=is_torn)))
        except Error:  # the pool has ended
            return
        if order == RESUME:
            self.resume()
        elif order == WAIT_TORN:
            self._mark(state.HALF_WRITTEN)

    def resume(self) -> None:
        self._hold.end()
        self._ends.resume()

    def offer_copy(self, number: int, version: int) -> None:
        assert self._ends.receiver
        if self._giver:
            self._giver.withdraw()
        with contextlib.suppress(Exception):
            weights = dict(read(self._ends.receiver._weights))
            if is_as_pushed(self._ends, weights):
                spare = spare_sender(self._setup, 0, weights, self._coordinator, PEER)
                self._giver = Giver(spare, number, weights, version)
                return
        self._coordinator.tell("cannot_give", number)

    def checksums(self, plan: int) -> steps.Checksums:
        self._participant.follow(plan)
        return steps.checksums_in(self._ends)

    def close(self) -> None:
        state.on_stopping.pop(self._setup.channel, None)
        if self._giver:
            self._giver.withdraw()
        self._ends.close()
        if self._hold.is_held:
            self.resume()

    def _mark(self, why_unusable: str) -> None:
        self._actor.unusable_weights |= dict.fromkeys(self._names, why_unusable)


def join(pool: int, pickled_setup: bytes, lacks_weights: bool) -> None:
    setup = pickle.loads(pickled_setup)
    coordinator = Coordinator(pool, setup.channel)
    if lacks_weights:
        allow_only(setup.channel, [])
    try:
        _members[setup.channel] = Member(setup, coordinator, lacks_weights)
    except Exception as error:
        coordinator.tell("misfit", str(error) if type(error) is Error else traceback_of(error))


def run(channel: str, step: str, *args: Any) -> object:
    """A worker that could not join, or that has replaced the one that was meant, does nothing."""
    try:
        return getattr(_members[channel], step)(*args) if channel in _members else None
    except Exception as error:  # of an `after` hook. The push is over, and the weights are whole.
        state.print_error(error)
        return None


def checksums(channel: str, plan: int) -> steps.Checksums:
    if channel not in _members:
        raise Incomplete(RESTARTED)
    return _members[channel].checksums(plan)


def close(channel: str) -> None:
    run(channel, "close")
    _members.pop(channel, None)
    allow_only(channel, None)


def _refuse_misfit(setup: Setup, own: Description) -> None:
    senders = pickle.loads(setup.descriptions)
    if faults := Part(senders, [own], is_sender=False, index=0, source_name=setup.source_name).faults:
        refuse(faults, setup.source_name, own.label)
    Choices(senders, [own], [0])  # which refuses a transport that cannot be had
