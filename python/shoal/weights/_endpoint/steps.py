"""The calls that a channel makes in its workers."""

from __future__ import annotations

import functools
import pickle
from typing import NamedTuple

from shoal import _core
from shoal._errors import Error, Incomplete
from shoal._serde.failures import summary_of, traceback_of
from shoal._util.words import first_few
from shoal._worker import state

from .._errors import PeerFailed
from .._plan.description import Description
from .._transport.proof import Sums, checksums_of, unequal_tensors
from .._transport.round import Round
from .end import Report
from .ends import RESTARTED, ChannelRanks, EndAddress, Ends, Setup, is_a_peers_fault, own_run

# A rank's version, bytes, seconds and transports. Or, as the rank at fault has the error to raise, only what
# this one saw of it. Built-in types are quicker to send.
Outcome = tuple[int, int, float, dict[str, str]] | str

_MOST_NAMED = 8

_channels: dict[str, Ends] = {}
spare_ends: dict[str, Ends] = {}  # for a copy between targets, from `report_state` until it runs
_closed: set[str] = set()


class Sent(NamedTuple):
    """What a source tells the targets of a snapshot."""

    last_joint_push: int
    error: Exception | None


class Checksums(NamedTuple):
    ranks: ChannelRanks
    of_source: Sums
    of_target: Sums


def describe(setup: Setup, ranks: ChannelRanks) -> tuple[Description | None, Description | None]:
    return Ends(setup, ranks).describe()


def plan(setup: Setup, ranks: ChannelRanks, *, may_feed: bool = True) -> list[str]:
    ends = open_ends(setup, ranks)
    senders, receivers = pickle.loads(setup.descriptions)
    if not (faults := ends.plan(senders, receivers, ranks, setup.source_name)):
        ends.may_feed = may_feed
        _channels[setup.channel] = ends
    return faults


def open_ends(setup: Setup, ranks: ChannelRanks) -> Ends:
    ends = Ends(setup, ranks)
    for guest, rank in zip(setup.guests, ranks, strict=True):
        if rank is not None:
            state.hosted_actor(guest).on_stop[setup.channel] = functools.partial(close, setup.channel)
    return ends


def ends_of(setup: Setup, ranks: ChannelRanks) -> Ends:
    if setup.channel not in _channels and setup.channel not in _closed:  # it was restarted
        plan(setup, ranks, may_feed=False)
        _channels[setup.channel].least_version = newest_version(setup.channel)
    return _planned(setup.channel)


def locate(setup: Setup, ranks: ChannelRanks) -> EndAddress:
    return ends_of(setup, ranks).address()


def gather(results: list[object]) -> list[object]:
    return results


def meet(channel: str, addresses: list[EndAddress]) -> None:
    _planned(channel).meet(addresses)


def push(channel: str, addresses: list[EndAddress] | None, series: int, version: int) -> Outcome:
    ends = _planned(channel)
    ends.may_feed = True
    ends.meet(addresses)
    return run(ends, round_of(series, version))


def run(ends: Ends, this: Round) -> Outcome:
    try:
        report = ends.push(this)
    except (PeerFailed, Incomplete) as error:
        if not is_a_peers_fault(error):
            raise
        return str(error)
    return _outcome_of(report)


def send_snapshot(
    channel: str, addresses: list[EndAddress] | None, series: int, version: int, _last_push: object
) -> Sent:
    """It raises nothing once it has met the others: the targets' call must run, for every thread to end."""
    ends = _planned(channel)
    assert ends.sender
    assert ends.snapshot
    ends.may_feed = True
    ends.meet(addresses)
    ends.snapshot.wait()

    def has_failed() -> bool:
        return int(own_run().node.find_channel(channel).split()[2]) == series

    this = Round(series, 1, least_version=ends.least_version, named_version=version, is_given_up=has_failed)
    try:
        ends.to_give()
    except Exception as error:
        ends.sender._refuse(this, summary_of(error))
        return Sent(ends.last_joint_push, _portable(error, ends.senders[ends.ranks.source or 0].label))
    ends.snapshot.send(this)
    return Sent(ends.last_joint_push, None)


def take_snapshot(channel: str, addresses: list[EndAddress] | None, series: int, sent: list[Sent]) -> Outcome:
    """The sources hear of a failure by way of the run too, since this target may be unable to reach them."""
    try:
        return _take_snapshot(_planned(channel), addresses, series, sent)
    except BaseException:
        own_run().node.note_channel(_core.ChannelEvent.failed, channel, b"", series)
        raise


def _take_snapshot(ends: Ends, addresses: list[EndAddress] | None, series: int, sent: list[Sent]) -> Outcome:
    """No source's call is left to raise its own error, so this one does."""
    assert ends.receiver
    ends.meet(addresses)
    if error := next(filter(None, (one.error for one in sent)), None):
        ends.receiver._refuse(round_of(series), summary_of(error))
        raise error
    if sent[0].last_joint_push != ends.last_joint_push:
        raise Error("a restarted target was brought up to date while this push was on its way. Push again.")
    return _outcome_of(ends.take(round_of(series)))


def wait_for_snapshot(channel: str) -> None:
    if (ends := _channels.get(channel)) and ends.snapshot:
        ends.snapshot.wait()


def checksums(setup: Setup, ranks: ChannelRanks) -> Checksums:
    return checksums_in(ends_of(setup, ranks))


def checksums_in(ends: Ends) -> Checksums:
    of_source, of_target = [], []
    if ends.sender:
        of_source = ends.sender._checksums((ends.snapshot and ends.snapshot.weights) or ends.sender._weights)
    if (receiver := ends.receiver) and receiver._part:
        with ends.target_paused():
            of_target = checksums_of(receiver._part, receiver._targets.tensors(receiver._part).shards_of)
    return Checksums(ends.ranks, of_source, of_target)


def compare(channel: str, everyones: list[Checksums]) -> None:
    """In one source rank, so that the error is a call's, and is reported even if nobody reads it."""
    refuse_differences(_planned(channel), everyones)


def refuse_differences(ends: Ends, everyones: list[Checksums]) -> None:
    assert ends.sender
    part = ends.sender._part
    assert part
    sources = {some.ranks.source: some.of_source for some in everyones}
    by_source = [sources[rank] for rank in range(len(ends.senders))]
    holders: dict[int, list[str]] = {}
    for (_, target), _, sums in everyones:
        if target is not None:
            for tensor in unequal_tensors(sums, by_source, part.targets[target]):
                holders.setdefault(tensor, []).append(ends.receivers[target].label)
    if holders:
        lines = [
            f"'{part.plan.name_of(tensor)}' on {', '.join(first_few(holders[tensor], _MOST_NAMED))}"
            for tensor in sorted(holders)[:_MOST_NAMED]
        ]
        if more := len(holders) - len(lines):
            lines.append(f"and {more} more")
        hint = "" if ends.snapshot else " (or the source has changed since its last push)"
        raise Error("\n  ".join([f"targets do not hold what was pushed{hint}:", *lines]))


def round_of(series: int, version: int = 0, *, is_new_version: bool = True) -> Round:
    work = state.work
    return Round(
        series,
        1,
        named_version=version,
        is_new_version=is_new_version,
        is_given_up=lambda: work is not None and work.is_given_up,
    )


def newest_version(channel: str) -> int:
    """That any target has received, even one that is gone."""
    return int(own_run().node.find_channel(channel).split()[0])


def close(channel: str) -> None:
    for ends in filter(None, (_channels.pop(channel, None), spare_ends.pop(channel, None))):
        ends.close()
    for hosted in state.hosted_actors.values():
        hosted.on_stop.pop(channel, None)
    _closed.add(channel)


def _portable(error: Exception, label: str) -> Exception:
    """Targets may lack its class, so it travels as text."""
    kind = Incomplete if isinstance(error, Incomplete) else Error
    portable = kind(f"{label} could not take its snapshot: {summary_of(error)}")
    portable.add_note(traceback_of(error))
    return portable


def _outcome_of(report: Report) -> Outcome:
    return report.version, report.bytes_moved, report.seconds, dict(report.transports)


def _planned(channel: str) -> Ends:
    if channel in _closed:
        raise Error("the channel is closed")
    if channel not in _channels:
        raise Incomplete(RESTARTED)
    return _channels[channel]
