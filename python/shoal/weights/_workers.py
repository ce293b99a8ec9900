"""A channel's ends as they run inside workers. Each function here is a call that the channel makes."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from .._errors import Error, Incomplete
from .._network.membership import Membership
from .._runtime import runtimes
from .._worker import state
from ._crossing import Dialler, Doorway, Site
from ._description import Address, Description, Part, read_table
from ._end import Report, Round, read
from ._errors import PeerFailed
from ._receiver import Receiver
from ._sender import Sender, all_at_once

_RESTARTED = "this worker was restarted while the push was on its way. Push again."
_HALF_WRITTEN = "the last push into this worker failed, so its weights may be half written. Push again."


class Seat(NamedTuple):
    """A worker's places among a channel's sources and targets. It may have both."""

    source: int | None
    target: int | None


class Setup(NamedTuple):
    """All that a worker needs to join, even a restarted one. Each side unpickles only its own functions."""

    channel: str
    source_name: str
    guests: tuple[int, int]  # which of a worker's actors are the source and the target
    delta: bool
    source_getter: bytes
    target_getter: bytes
    hooks: bytes  # `before` and `after`
    descriptions: bytes


class Ticket(NamedTuple):
    seat: Seat
    sender: Address | None
    receiver: Address | None
    site: Site | None


class Outcome(NamedTuple):
    """A rank's report; or, as the rank at fault has the error to raise, only what this one saw of it."""

    report: Report | None = None
    trouble: str = ""


class _Ends:
    def __init__(self, setup: Setup, seat: Seat) -> None:
        self.sender = self.receiver = None
        self.senders: list[Description] = []
        self.receivers: list[Description] = []
        # By pusher, for its next push. If that never comes, the one after it closes them.
        self.crossings: dict[int, tuple[Doorway | None, Dialler | None]] = {}
        if seat.source is not None:
            self.source = _tenant(setup, 0)
            self.sender = Sender(_bound(self.source, pickle.loads(setup.source_getter)), delta=setup.delta)
        if seat.target is not None:
            self.target, self.hooks = _tenant(setup, 1), setup.hooks
            getter, self.before, self.after = (
                _bound(self.target, one)
                for one in (pickle.loads(setup.target_getter), *pickle.loads(setup.hooks))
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

    def prepare_crossings(self, pusher: int, seat: Seat) -> Site | None:
        self.close_crossings(pusher)
        # The worker's own run is the first that it joined.
        if not (membership := Membership.of(runtimes()[-1].folder)):
            return None
        doorway = Doorway(membership) if seat.source is not None else None
        dialler = Dialler(membership) if seat.target is not None else None
        self.crossings[pusher] = doorway, dialler
        return next(crossing.site for crossing in (doorway, dialler) if crossing)

    def close_crossings(self, pusher: int) -> None:
        for crossing in filter(None, self.crossings.pop(pusher, ())):
            crossing.close()


_channels: dict[str, _Ends] = {}
_closed: set[str] = set()


def describe(setup: Setup, seat: Seat) -> tuple[Description | None, Description | None]:
    ends = _Ends(setup, seat)
    return (
        ends.sender._describe(_label_of(ends.source)) if ends.sender else None,
        ends.receiver._describe(_label_of(ends.target)) if ends.receiver else None,
    )


def plan(setup: Setup, seat: Seat) -> list[str]:
    ends = _Ends(setup, seat)
    if not (faults := ends.plan(setup, seat)):
        _channels[setup.channel] = ends
    return faults


def locate(setup: Setup, seat: Seat, pusher: int) -> Ticket:
    if setup.channel in _closed:
        raise Error("the channel is closed")
    if setup.channel not in _channels:
        plan(setup, seat)
    ends = _channels[setup.channel]
    sender, receiver = (end._open_port().address() if end else None for end in (ends.sender, ends.receiver))
    return Ticket(seat, sender, receiver, ends.prepare_crossings(pusher, seat))


def close(channel: str) -> None:
    if ends := _channels.pop(channel, None):
        for pusher in list(ends.crossings):
            ends.close_crossings(pusher)
    for tenant in state.tenants.values():
        tenant.at_leaving.pop(channel, None)
    _closed.add(channel)


def note_restart(setup: Setup, seat: Seat) -> None:
    """Says which weights a restarted worker lacks, so that any channel that has them can bring them."""
    assert seat.target is not None
    _, receivers = pickle.loads(setup.descriptions)
    names, _, _ = read_table(receivers[seat.target].inventory.table)
    unusable = state.tenant_of(setup.guests[1]).unusable_weights
    if reason := unusable.pop(state.Restarted(setup.channel), None):
        unusable |= dict.fromkeys(names, reason)


def push(channel: str, seat: Seat, pusher: int, tickets: list[Ticket], fields: dict[str, Any]) -> Outcome:
    if channel not in _channels:  # restarted since it gave its ticket
        raise Incomplete(_RESTARTED)
    ends = _channels[channel]
    turn = state.turn
    this = Round(**fields, is_given_up=lambda: turn is not None and turn.is_given_up)
    senders: list[Description | None] = [None] * len(ends.senders)
    receivers: list[Description | None] = [None] * len(ends.receivers)
    for (source, target), sender, receiver, site in tickets:
        if source is not None and sender:
            senders[source] = dataclasses.replace(ends.senders[source], address=sender, site=site)
        if target is not None and receiver:
            receivers[target] = dataclasses.replace(ends.receivers[target], address=receiver, site=site)
    gives = ends.sender if seat.source is not None else None
    takes = ends.receiver if seat.target is not None else None
    doorway, dialler = ends.crossings.get(pusher, (None, None))
    try:
        # A host that joined, or a worker that was restarted, after the ticket was given.
        if pusher not in ends.crossings and any(ticket.site and ticket.site.host for ticket in tickets):
            raise Incomplete(_RESTARTED)
        if dialler and seat.target is not None:
            dialler.dial(senders, seat.target, ends.receivers[seat.target].label, this)
        if doorway:
            doorway.admit(receivers, this)
        for end, crossing in (gives, doorway), (takes, dialler):
            if end:
                end._meet(senders, receivers, crossing)
        if gives and takes:
            return Outcome(_give_and_take(ends, this))
        if takes:
            return Outcome(_take(ends, this))
        assert gives
        return Outcome(
            dataclasses.replace(gives._push(this, functools.partial(_fit_to_give, ends)), bytes_moved=0)
        )
    except (PeerFailed, Incomplete) as error:
        if not _is_a_peers_fault(error):
            raise
        return Outcome(trouble=str(error))
    finally:
        ends.close_crossings(pusher)


def _is_a_peers_fault(error: BaseException) -> bool:
    return isinstance(error, PeerFailed) or isinstance(error.__cause__, PeerFailed)


def _fit_to_give(ends: _Ends, *, also_takes: bool = False) -> Any:
    """A worker that also takes may be about to mend the weights that it does not give."""
    sender, unusable = ends.sender, ends.source.unusable_weights
    assert sender
    assert sender._part
    if unusable and not (also_takes and unusable.keys().isdisjoint(sender._part.names)):
        ends.source.refuse_call()
    return read(sender._weights)


def _give_and_take(ends: _Ends, this: Round) -> Report:
    """Both halves must move at once. The user's function still runs on the main thread."""
    assert ends.sender
    weights = all_at_once(_fit_to_give(ends, also_takes=True))
    with ThreadPoolExecutor(1) as thread:
        given = thread.submit(ends.sender._push, this, weights)
        try:
            return _take(ends, this)
        except (PeerFailed, Incomplete) as error:
            if _is_a_peers_fault(error):
                given.result()  # the cause, if it is this worker's own
            raise


def _take(ends: _Ends, this: Round) -> Report:
    receiver, target = ends.receiver, ends.target
    assert receiver
    assert receiver._part
    names = receiver._part.names

    def paused_weights() -> Any:
        if ends.hooks not in target.paused:
            if ends.before:
                _finish(target, ends.before())
            target.paused[ends.hooks] = ends.after
        return receiver._weights()

    try:
        report = receiver._push(this, paused_weights)
    except BaseException as error:
        # One that was interrupted while ready cannot know that the others did not write.
        if not receiver.complete or not isinstance(error, Exception):
            target.unusable_weights |= dict.fromkeys(names, _HALF_WRITTEN)
            receiver._is_complete = True  # it is in those marks now, which another channel may clear
        _resume(target, receiver.version)
        raise
    for name in names if target.unusable_weights else ():
        target.unusable_weights.pop(name, None)
    _resume(target, report.version)
    return report


def _resume(target: state.Tenant, version: int) -> None:
    while target.paused and not target.unusable_weights:
        _, after = target.paused.popitem()
        if after:
            _finish(target, after(version))


def _finish(tenant: state.Tenant, outcome: object) -> None:
    if isinstance(outcome, Coroutine):
        tenant.run(state.run_to_end, outcome)


def _tenant(setup: Setup, side: int) -> state.Tenant:
    tenant = state.tenant_of(setup.guests[side])
    if not tenant.is_built:
        raise Incomplete(_RESTARTED)
    tenant.at_leaving[setup.channel] = functools.partial(close, setup.channel)
    return tenant


def _label_of(tenant: state.Tenant) -> str:
    assert tenant.place
    return f"{tenant.place['mesh']}[{tenant.place['rank']}]"


def _bound(tenant: state.Tenant, function: Callable[..., Any] | str | None) -> Any:
    if isinstance(function, str):
        return functools.partial(tenant.run, getattr(tenant.actor, function))
    return function and functools.partial(tenant.run, function, tenant.actor)
