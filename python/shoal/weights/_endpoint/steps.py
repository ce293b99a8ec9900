"""A channel's ends as they run inside workers. Each function here is a call that the channel makes."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import weakref
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from shoal import _core
from shoal._errors import Error, Incomplete
from shoal._net.run_network import RunNetwork
from shoal._runtime import Runtime, runtimes
from shoal._worker import state

from .._errors import PeerFailed
from .._plan.description import Address, Description, Part, Site
from .._plan.shards import read
from .._transport.connections import Acceptor, Connector
from .._transport.round import Round
from .end import Report
from .receiver import Receiver
from .sender import Sender, all_at_once

_RESTARTED = "this worker was restarted while the push was on its way. Push again."
_HALF_WRITTEN = "the last push into this worker failed, so its weights may be half written. Push again."


class ChannelRanks(NamedTuple):
    """A worker's places among a channel's sources and targets. It may have both."""

    source: int | None
    target: int | None


class Setup(NamedTuple):
    """All that a worker needs to join, even a restarted one. Each side unpickles only its own functions."""

    channel: str
    source_name: str
    guests: tuple[int, int]  # which of a worker's actors are the source and the target
    delta: bool
    only_from: dict[str, int]
    source_getter: bytes
    target_getter: bytes
    hooks: bytes  # `before` and `after`
    descriptions: bytes


class EndAddress(NamedTuple):
    ranks: ChannelRanks
    sender: Address | None
    receiver: Address | None
    site: Site | None


class Outcome(NamedTuple):
    """A rank's report; or, as the rank at fault has the error to raise, only what this one saw of it."""

    report: Report | None = None
    trouble: str = ""


class Ends:
    """A worker's Sender, Receiver or both."""

    def __init__(self, setup: Setup, ranks: ChannelRanks) -> None:
        self.channel = setup.channel
        self.sender = self.receiver = None
        self.senders: list[Description] = []
        self.receivers: list[Description] = []
        self.may_feed = False  # whether the source is the one that was connected, or has pushed since
        self.least_version = 0  # that a restarted worker knows of
        self._acceptor: Acceptor | None = None
        self.stop_listening: Callable[[], object] = bool
        if ranks.source is not None:
            self.source = _hosted(setup, 0)
            getter = _bound(self.source, pickle.loads(setup.source_getter))
            if setup.only_from:
                getter = functools.partial(_counting, getter, setup.only_from, ranks.source)
            self.sender = Sender(getter, delta=setup.delta)
        if ranks.target is not None:
            self.target, self.hooks = _hosted(setup, 1), setup.hooks
            getter, self.before, self.after = (
                _bound(self.target, one)
                for one in (pickle.loads(setup.target_getter), *pickle.loads(setup.hooks))
            )
            self.receiver = Receiver(getter)

    def plan(
        self, senders: list[Description], receivers: list[Description], ranks: ChannelRanks, source_name: str
    ) -> list[str]:
        for end, index in (self.sender, ranks.source), (self.receiver, ranks.target):
            if end and index is not None:
                part = Part(
                    senders, receivers, is_sender=end._is_sender, index=index, source_name=source_name
                )
                if part.faults:
                    return part.faults
                end._follow(part)
                if isinstance(end, Receiver) and part.targets.count(part.targets[index]) > 1:
                    end._digests = {}
        self.senders, self.receivers = senders, receivers
        return []

    def address(self, ranks: ChannelRanks) -> EndAddress:
        sender, receiver = (
            end._open_memory().address() if end else None for end in (self.sender, self.receiver)
        )
        if not (network := _network()):
            return EndAddress(ranks, sender, receiver, None)
        if self.sender and not self._acceptor:
            self._acceptor = Acceptor(network)
            self.stop_listening = weakref.finalize(self, self._acceptor.stop_listening)
        return EndAddress(ranks, sender, receiver, (self._acceptor or Connector(network)).site)

    def push(self, ranks: ChannelRanks, addresses: list[EndAddress], this: Round) -> Outcome:
        this = dataclasses.replace(this, least_version=self.least_version)
        senders: list[Description | None] = [None] * len(self.senders)
        receivers: list[Description | None] = [None] * len(self.receivers)
        for (source, target), sender, receiver, site in addresses:
            if source is not None and sender:
                senders[source] = dataclasses.replace(self.senders[source], address=sender, site=site)
            if target is not None and receiver:
                receivers[target] = dataclasses.replace(self.receivers[target], address=receiver, site=site)
        gives = self.sender if ranks.source is not None else None
        takes = self.receiver if ranks.target is not None else None
        spans_hosts = len({address.site.host if address.site else 0 for address in addresses}) > 1
        # A host that joined, or a worker that was restarted, after the address was given.
        if spans_hosts and not all(address.site for address in addresses):
            raise Incomplete(_RESTARTED)
        acceptor = self._acceptor if gives and spans_hosts else None
        connector = Connector(network) if takes and spans_hosts and (network := _network()) else None
        try:
            if connector and ranks.target is not None:
                connector.dial(senders, ranks.target, self.receivers[ranks.target].label, this)
            if acceptor:
                acceptor.admit(receivers, this)
            for end, connections in (gives, acceptor), (takes, connector):
                if end and end._transport:
                    end._transport.find_peers(senders, receivers, connections)
            if gives and takes:
                return Outcome(_give_and_take(self, this))
            if takes:
                return Outcome(_take(self, this))
            assert gives
            report = gives._push(this, functools.partial(_fit_to_give, self))
            return Outcome(dataclasses.replace(report, bytes_moved=0))
        except (PeerFailed, Incomplete) as error:
            if not _is_a_peers_fault(error):
                raise
            return Outcome(trouble=str(error))
        finally:
            for connections in acceptor, connector:
                if connections:
                    connections.close()


_channels: dict[str, Ends] = {}
spare_ends: dict[str, Ends] = {}  # for a copy between targets, from `report_state` until it runs
_closed: set[str] = set()


def describe(setup: Setup, ranks: ChannelRanks) -> tuple[Description | None, Description | None]:
    ends = Ends(setup, ranks)
    return (
        ends.sender._describe(_label_of(ends.source)) if ends.sender else None,
        ends.receiver._describe(_label_of(ends.target)) if ends.receiver else None,
    )


def plan(setup: Setup, ranks: ChannelRanks, *, may_feed: bool = True) -> list[str]:
    ends = Ends(setup, ranks)
    senders, receivers = pickle.loads(setup.descriptions)
    if not (faults := ends.plan(senders, receivers, ranks, setup.source_name)):
        ends.may_feed = may_feed
        _channels[setup.channel] = ends
    return faults


def ends_of(setup: Setup, ranks: ChannelRanks) -> Ends:
    if setup.channel in _closed:
        raise Error("the channel is closed")
    if setup.channel not in _channels:  # it was restarted
        plan(setup, ranks, may_feed=False)
        _channels[setup.channel].least_version = newest_version(setup.channel)
    return _channels[setup.channel]


def locate(setup: Setup, ranks: ChannelRanks) -> EndAddress:
    return ends_of(setup, ranks).address(ranks)


def push(channel: str, ranks: ChannelRanks, addresses: list[EndAddress], series: int) -> Outcome:
    if channel not in _channels:  # restarted since it gave its address
        raise Incomplete(_RESTARTED)
    _channels[channel].may_feed = True
    return _channels[channel].push(ranks, addresses, round_of(series))


def round_of(series: int, *, is_new_version: bool = True) -> Round:
    work = state.work
    return Round(
        series,
        1,
        is_new_version=is_new_version,
        is_given_up=lambda: work is not None and work.is_given_up,
    )


def newest_version(channel: str) -> int:
    """That any target has received, even one that is gone."""
    return _own_run().node.find_version(channel)


def close(channel: str) -> None:
    for ends in filter(None, (_channels.pop(channel, None), spare_ends.pop(channel, None))):
        ends.stop_listening()
    for hosted in state.hosted_actors.values():
        hosted.on_stop.pop(channel, None)
    _closed.add(channel)


def _network() -> RunNetwork | None:
    return RunNetwork.of(_own_run().folder)


def _own_run() -> Runtime:
    return runtimes()[-1]  # the first that it joined


def _counting(getter: Callable[[], Any], only_from: dict[str, int], rank: int) -> Any:
    """Without the names for which another rank counts. The first pattern that fits decides."""

    def counts(name: str) -> bool:
        return next((its for pattern, its in only_from.items() if fnmatchcase(name, pattern)), rank) == rank

    if isinstance(given := read(getter), Mapping):
        return {name: value for name, value in given.items() if counts(name)}
    return (pair for pair in given if counts(pair[0]))


def _is_a_peers_fault(error: BaseException) -> bool:
    return isinstance(error, PeerFailed) or isinstance(error.__cause__, PeerFailed)


def _fit_to_give(ends: Ends, *, also_takes: bool = False) -> Any:
    """A worker that also takes may be about to mend the weights that it does not give."""
    sender, unusable = ends.sender, ends.source.unusable_weights
    assert sender
    assert sender._part
    if unusable and not (also_takes and unusable.keys().isdisjoint(sender._part.names)):
        ends.source.refuse_call()
    return read(sender._weights)


def _give_and_take(ends: Ends, this: Round) -> Report:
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


def _take(ends: Ends, this: Round) -> Report:
    receiver, target = ends.receiver, ends.target
    assert receiver
    assert receiver._part
    names = receiver._part.names
    version = target.versions.get(ends.channel, 0)
    this = dataclasses.replace(this, least_version=max(this.least_version, version))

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
        _resume(target, version)
        raise
    target.versions[ends.channel] = report.version
    _own_run().node.note_channel(_core.ChannelEvent.received, ends.channel, b"", report.version)
    target.digests |= receiver._digests or {}
    for name in names if target.unusable_weights else ():
        target.unusable_weights.pop(name, None)
    _resume(target, report.version)
    return report


def _resume(target: state.HostedActor, version: int) -> None:
    while target.paused and not target.unusable_weights:
        _, after = target.paused.popitem()
        if after:
            _finish(target, after(version))


def _finish(hosted: state.HostedActor, outcome: object) -> None:
    if isinstance(outcome, Coroutine):
        hosted.run(state.run_to_end, outcome)


def _hosted(setup: Setup, side: int) -> state.HostedActor:
    hosted = state.hosted_actor(setup.guests[side])
    if not hosted.is_built:
        raise Incomplete(_RESTARTED)
    hosted.on_stop[setup.channel] = functools.partial(close, setup.channel)
    return hosted


def _label_of(hosted: state.HostedActor) -> str:
    assert hosted.place
    return f"{hosted.place['mesh']}[{hosted.place['rank']}]"


def _bound(hosted: state.HostedActor, function: Callable[..., Any] | str | None) -> Any:
    if isinstance(function, str):
        return functools.partial(hosted.run, getattr(hosted.actor, function))
    return function and functools.partial(hosted.run, function, hosted.actor)
