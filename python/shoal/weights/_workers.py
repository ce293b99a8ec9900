"""A channel's ends as they run inside workers. Each function here is a call that the channel makes."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

from .._errors import Error
from .._worker import state
from ._description import Address, Description, Part, read_table
from ._end import Report, Round, read
from ._errors import Incomplete, PeerFailed
from ._receiver import Receiver
from ._sender import Sender, all_at_once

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
    target_getter: bytes
    hooks: bytes  # `before` and `after`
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
        if seat.source is not None:
            self.sender = Sender(_bound(actor, pickle.loads(setup.source_getter)), delta=setup.delta)
        if seat.target is not None:
            self.hooks = setup.hooks
            getter, self.before, self.after = (
                _bound(actor, one) for one in (pickle.loads(setup.target_getter), *pickle.loads(setup.hooks))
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
_closed: set[str] = set()
# The `after` that is owed for each `before` that has run. A torn worker stays paused until it is mended.
_paused: dict[bytes, Callable[[int], object] | None] = {}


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
    if setup.channel in _closed:
        raise Error("the channel is closed")
    if setup.channel not in _channels:
        plan(actor, setup, seat)
    ends = _channels[setup.channel]
    return Ticket(
        seat, *(end._open_port().address() if end else None for end in (ends.sender, ends.receiver))
    )


def close(actor: object, channel: str) -> None:
    _channels.pop(channel, None)
    _closed.add(channel)


def note_restart(actor: object, setup: Setup, seat: Seat) -> None:
    """Says which weights a restarted worker lacks, so that any channel that has them can bring them."""
    assert seat.target is not None
    _, receivers = pickle.loads(setup.descriptions)
    names, _, _ = read_table(receivers[seat.target].inventory.table)
    if reason := state.unusable_weights.pop(state.Restarted(setup.channel), None):
        state.unusable_weights |= dict.fromkeys(names, reason)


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
            return Outcome(_give_and_take(ends, this))
        if takes:
            return Outcome(_take(ends, this))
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


def _fit_to_give(sender: Sender, *, also_takes: bool = False) -> Any:
    """A worker that also takes may be about to mend the weights that it does not give."""
    assert sender._part
    unusable = state.unusable_weights
    if unusable and not (also_takes and unusable.keys().isdisjoint(sender._part.names)):
        refuse_call()
    return read(sender._weights)


def _give_and_take(ends: _Ends, this: Round) -> Report:
    """Both halves must move at once. The user's function still runs on the main thread."""
    assert ends.sender
    weights = all_at_once(_fit_to_give(ends.sender, also_takes=True))
    with ThreadPoolExecutor(1) as thread:
        given = thread.submit(ends.sender._push, this, weights)
        try:
            return _take(ends, this)
        except (PeerFailed, Incomplete) as error:
            if _is_a_peers_fault(error):
                given.result()  # the cause, if it is this worker's own
            raise


def _take(ends: _Ends, this: Round) -> Report:
    receiver = ends.receiver
    assert receiver
    assert receiver._part
    names = receiver._part.names

    def paused_weights() -> Any:
        if ends.hooks not in _paused:
            if ends.before:
                _finish(ends.before())
            _paused[ends.hooks] = ends.after
        return receiver._weights()

    try:
        report = receiver._push(this, paused_weights)
    except BaseException as error:
        # One that was interrupted while ready cannot know that the others did not write.
        if not receiver.complete or not isinstance(error, Exception):
            state.unusable_weights |= dict.fromkeys(names, _HALF_WRITTEN)
            receiver._is_complete = True  # it is in those marks now, which another channel may clear
        _resume(receiver.version)
        raise
    for name in names if state.unusable_weights else ():
        state.unusable_weights.pop(name, None)
    _resume(report.version)
    return report


def _resume(version: int) -> None:
    while _paused and not state.unusable_weights:
        _, after = _paused.popitem()
        if after:
            _finish(after(version))


def _finish(outcome: object) -> None:
    if isinstance(outcome, Coroutine):
        state.run_to_end(outcome)


def _bound(actor: object, function: Callable[..., Any] | str | None) -> Any:
    if isinstance(function, str):
        return getattr(actor, function)
    return function and functools.partial(function, actor)
