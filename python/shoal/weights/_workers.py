"""A channel's ends as they run inside workers. Each function here is a call that the channel makes."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

from .._worker import state
from ._description import Description, Part
from ._end import Report, Round, read
from ._errors import Incomplete, PeerFailed
from ._receiver import Receiver
from ._sender import Sender

Address = tuple[int, int, int]

_HALF_WRITTEN = "the last push into this worker failed, so its weights may be half written. Push again."


class Seat(NamedTuple):
    """A worker's places among a channel's sources and targets. It may have both."""

    source: int | None
    target: int | None


class Setup(NamedTuple):
    """All that a worker needs to join, even a restarted one. Each side unpickles only its own functions."""

    channel: str
    source_name: str
    delta: bool
    source_getter: bytes
    target_functions: bytes  # the getter, `before` and `after`
    descriptions: bytes


class Ticket(NamedTuple):
    seat: Seat
    sender: Address | None
    receiver: Address | None


class Outcome(NamedTuple):
    """A rank's report; or, as the rank at fault has the error to raise, only what this one saw of it."""

    report: Report | None = None
    trouble: str = ""


class _Ends:
    def __init__(self, actor: object, setup: Setup, seat: Seat) -> None:
        self.sender = self.receiver = None
        self.senders: list[Description] = []
        self.receivers: list[Description] = []
        self.is_paused = False
        if seat.source is not None:
            self.sender = Sender(_bound(actor, pickle.loads(setup.source_getter)), delta=setup.delta)
        if seat.target is not None:
            getter, self.before, self.after = (
                _bound(actor, one) for one in pickle.loads(setup.target_functions)
            )
            self.receiver = Receiver(getter)

    def plan(self, setup: Setup, seat: Seat) -> list[str]:
        senders, receivers = pickle.loads(setup.descriptions)
        for end, index in (self.sender, seat.source), (self.receiver, seat.target):
            if end and index is not None:
                part = Part(
                    senders, receivers, is_sender=end._is_sender, index=index, source_name=setup.source_name
                )
                if faults := part.plan.faults():
                    return faults
                end._follow(part)
        self.senders, self.receivers = senders, receivers
        return []


_channels: dict[str, _Ends] = {}


def refuse_call() -> NoReturn:
    raise Incomplete(next(iter(state.unusable_weights.values())))


def describe(actor: object, setup: Setup, seat: Seat) -> tuple[Description | None, Description | None]:
    assert state.place
    label = f"{state.place['mesh']}[{state.place['rank']}]"
    ends = _Ends(actor, setup, seat)
    sender, receiver = (end._describe(label) if end else None for end in (ends.sender, ends.receiver))
    return sender, receiver


def plan(actor: object, setup: Setup, seat: Seat) -> list[str]:
    ends = _Ends(actor, setup, seat)
    if not (faults := ends.plan(setup, seat)):
        _channels[setup.channel] = ends
    return faults


def locate(actor: object, setup: Setup, seat: Seat) -> Ticket:
    if setup.channel not in _channels:
        plan(actor, setup, seat)
    ends = _channels[setup.channel]
    return Ticket(
        seat, *(end._open_port().address() if end else None for end in (ends.sender, ends.receiver))
    )


def close(actor: object, channel: str) -> None:
    _channels.pop(channel, None)
    state.unusable_weights.pop(state.Restarted(channel), None)


def push(actor: object, channel: str, seat: Seat, tickets: list[Ticket], fields: dict[str, Any]) -> Outcome:
    if channel not in _channels:  # restarted since it gave its ticket
        raise Incomplete("this worker was restarted while the push was on its way. Push again.")
    ends = _channels[channel]
    turn = state.turn
    this = Round(**fields, is_given_up=lambda: turn is not None and turn.is_given_up)
    senders: list[Description | None] = [None] * len(ends.senders)
    receivers: list[Description | None] = [None] * len(ends.receivers)
    for (source, target), sender, receiver in tickets:
        if source is not None and sender:
            senders[source] = dataclasses.replace(ends.senders[source], address=sender)
        if target is not None and receiver:
            receivers[target] = dataclasses.replace(ends.receivers[target], address=receiver)
    gives = ends.sender if seat.source is not None else None
    takes = ends.receiver if seat.target is not None else None
    try:
        for end in filter(None, [gives, takes]):
            end._meet(senders, receivers)
        if gives and takes:
            return Outcome(_give_and_take(channel, ends, this))
        if takes:
            return Outcome(_take(channel, ends, this))
        assert gives
        return Outcome(
            dataclasses.replace(gives._push(this, functools.partial(_fit_to_give, gives)), bytes_moved=0)
        )
    except (PeerFailed, Incomplete) as error:
        if not _is_a_peers_fault(error):
            raise
        return Outcome(trouble=str(error))


def _is_a_peers_fault(error: BaseException) -> bool:
    return isinstance(error, PeerFailed) or isinstance(error.__cause__, PeerFailed)


def _fit_to_give(sender: Sender) -> Any:
    if state.unusable_weights:
        refuse_call()
    return read(sender._weights)


def _give_and_take(channel: str, ends: _Ends, this: Round) -> Report:
    """Both halves must move at once. The user's function still runs on the main thread."""
    assert ends.sender
    weights = dict(_fit_to_give(ends.sender))
    with ThreadPoolExecutor(1) as thread:
        given = thread.submit(ends.sender._push, this, weights)
        try:
            return _take(channel, ends, this)
        except (PeerFailed, Incomplete) as error:
            if _is_a_peers_fault(error):
                given.result()  # the cause, if it is this worker's own
            raise


def _take(channel: str, ends: _Ends, this: Round) -> Report:
    receiver = ends.receiver
    assert receiver
    assert receiver._part
    names = receiver._part.names

    def paused_weights() -> Any:
        if ends.before and not ends.is_paused:
            _finish(ends.before())
        ends.is_paused = True
        return receiver._weights()

    try:
        report = receiver._push(this, paused_weights)
    except BaseException as error:
        # One that was interrupted while ready cannot know that the others did not write.
        if not receiver.complete or not isinstance(error, Exception):
            state.unusable_weights |= dict.fromkeys(names, _HALF_WRITTEN)
        elif not state.unusable_weights:
            _resume(ends, receiver.version)
        raise
    for name in names if state.unusable_weights else ():
        state.unusable_weights.pop(name, None)
    for key in [key for key in state.unusable_weights if isinstance(key, state.Restarted)]:
        # A channel that was connected after the restart stands in for the earlier ones.
        if key.channel == channel or channel not in state.channels_at_restart:
            del state.unusable_weights[key]
    _resume(ends, report.version)
    return report


def _resume(ends: _Ends, version: int) -> None:
    if ends.is_paused:
        ends.is_paused = False
        if ends.after:
            _finish(ends.after(version))


def _finish(outcome: object) -> None:
    if isinstance(outcome, Coroutine):
        state.run_to_end(outcome)


def _bound(actor: object, function: Callable[..., Any] | str | None) -> Any:
    if isinstance(function, str):
        return getattr(actor, function)
    return function and functools.partial(function, actor)
