"""The calls that a pool's channel makes in its source's workers."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Sequence

from shoal._client.future import Future
from shoal._errors import Error
from shoal._serde.failures import summary_of
from shoal._worker import state

from ..._errors import Refused
from ..._plan.description import Description
from .. import steps
from ..ends import ChannelRanks, Ends, Setup, label_of, own_run
from ..snapshot import copy_of_shards
from .giver import Giver, spare_sender
from .participant import Participant
from .protocol import FAIL, KEEP, OWN_FAULT, SEND, SNAPSHOT, SOURCE, Coordinator, Order, Outcome, submit

# The fields of a Report. Or, as another rank has the error to raise, only what this one saw of it.
Result = tuple[int, int, float, dict[str, str], tuple[int, ...]] | str

_sources: dict[str, Source] = {}


class Source:
    def __init__(self, setup: Setup, coordinator: Coordinator, rank: int) -> None:
        self._setup, self._coordinator, self._rank = setup, coordinator, rank
        self._ends = Ends(setup, ChannelRanks(rank, None))
        self.participant = Participant(self._ends, coordinator, SOURCE)
        self._is_introduced = False
        self._giver: Giver | None = None
        self._ends.source.on_stop[setup.channel] = functools.partial(close, setup.channel)

    def push(self, series: int, version: int, *, only_if_needed: bool) -> Result:
        self._introduce()
        ask = functools.partial(self._coordinator.ask, is_given_up=steps.round_of(series).is_given_up)
        try:
            verb, *details = ask("offer", series, self._rank, version, only_if_needed)
            while verb in (SEND, KEEP):
                outcome = self._send(Order(*details)) if verb == SEND else self._keep(series, *details)
                verb, *details = ask("sent", series, tuple(outcome))
        except BaseException as error:
            self._coordinator.tell("withdraw", series, summary_of(error))
            if isinstance(error, Refused):
                return str(error)
            raise
        if verb != FAIL:
            return tuple(details)
        text, blamed_rank = details
        if blamed_rank != self._rank:
            return str(text)
        error_of_its_own, self.participant.error = self.participant.error, None
        raise error_of_its_own or Error(text)

    def checksums(self, series: int) -> list[steps.Checksums]:
        """Its own, and in the first rank those of the members too."""
        self._introduce()
        plan, members = self._coordinator.ask(
            "settle", series, self._rank, is_given_up=steps.round_of(series).is_given_up
        )
        with self._giver.paused() if self._giver else contextlib.nullcontext():
            self.participant.follow(plan)
        if self._rank > 0:
            return [steps.checksums_in(self._ends)]
        run, step = own_run(), f"{__package__}.member:checksums"
        call = submit(run, run.node.unordered_route("verify", members), step, self._setup.channel, plan)
        return [steps.checksums_in(self._ends), *Future(call, list).result()]

    def close(self) -> None:
        if self._giver:
            self._giver.withdraw()
        self._ends.close()
        self._ends.source.on_stop.pop(self._setup.channel, None)

    def _introduce(self) -> None:
        if not self._is_introduced:
            self.participant.introduce()
            self._is_introduced = True

    def _send(self, order: Order) -> Outcome:
        sender = self._ends.sender
        assert sender
        return self.participant.run(order, lambda this: sender._push(this, self._ends.to_give))

    def _keep(self, series: int, version: int, plan: int, giver: int) -> Outcome:
        """Takes a snapshot for the giver of that number, which may be new."""
        ends, self.participant.error = self._ends, None
        assert ends.sender
        earlier = self._giver.withdraw() if self._giver else {}
        try:
            self.participant.follow(plan)
            weights = ends.to_give()
            if not ends.snapshot:
                weights = copy_of_shards(weights, ends.sender, earlier, in_host_memory=True)
            if self._giver and self._giver.number == giver:
                self._giver.give(weights, version)
            elif ends.snapshot:
                self._giver = Giver(self.participant, giver, weights, version)
            else:
                spare = spare_sender(self._setup, self._setup.guests[0], weights, self._coordinator, SNAPSHOT)
                self._giver = Giver(spare, giver, weights, version)
        except Exception as error:
            self.participant.error = error
            return Outcome(series, OWN_FAULT, summary_of(error))
        return Outcome(series)


def describe(setup: Setup, pool: int, rank: int) -> Description:
    source = _sources[setup.channel] = Source(setup, Coordinator(pool, setup.channel), rank)
    return source.participant.located()


def push(pool: int, channel: str, series: int, version: int) -> Result:
    return _source_of(pool, channel).push(series, version, only_if_needed=False)


def push_if_needed(channel: str, series: int) -> None:
    """A restarted source has no such entry until it pushes."""
    if source := _sources.get(channel):
        source.push(series, 0, only_if_needed=True)


def checksums(pool: int, channel: str, series: int) -> list[steps.Checksums]:
    return _source_of(pool, channel).checksums(series)


def compare(channel: str, by_rank: Sequence[list[steps.Checksums]]) -> None:
    steps.refuse_differences(_sources[channel].participant.ends, [one for some in by_rank for one in some])


def wait_for_members(pool: int, channel: str) -> None:
    with contextlib.suppress(Error):
        Coordinator(pool, channel).ask("drain")


def note_close(pool: int, channel: str) -> None:
    Coordinator(pool, channel).tell("close")


def close(channel: str) -> None:
    if source := _sources.pop(channel, None):
        source.close()


def _source_of(pool: int, channel: str) -> Source:
    if channel not in _sources:  # it was restarted
        coordinator = Coordinator(pool, channel)
        setup = pickle.loads(coordinator.ask("setup"))
        labels = [sender.label for sender in pickle.loads(setup.descriptions)]
        rank = labels.index(label_of(state.hosted_actor(setup.guests[0])))
        _sources[channel] = Source(setup, coordinator, rank)
    return _sources[channel]
