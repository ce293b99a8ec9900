"""Brings restarted targets up to date, inside the workers, so that equal versions still mean equal weights.

They copy from peers that hold the newest version. Failing that, the source's present weights go to every
target as a new version. A source that was itself restarted feeds nobody until it has pushed.
"""

from __future__ import annotations

import dataclasses
import pickle
from typing import NamedTuple

from .. import _cuda
from .._worker import state
from . import _workers
from ._description import Description, read_table
from ._end import read
from ._samples import digests_of
from ._shards import held_of
from ._workers import Ends, Seat, Setup, Ticket

_NO_SOURCE = (
    "this worker was restarted, and no peer holds the newest weights, and their source has died, stopped or "
    "been restarted too. Push again."
)


class Standing(NamedTuple):
    """One worker's, before the catching up."""

    seat: Seat
    ticket: Ticket | None  # for a push from the source
    may_feed: bool  # false for a source that was restarted
    version: int
    lacks_weights: bool
    among_peers: Ticket | None  # for a copy between targets. It has a sender if this one can give.


def note_restart(setup: Setup, rank: int) -> None:
    """Says which weights a restarted worker lacks, so that any channel that has them can bring them."""
    unusable = state.tenant_of(setup.guests[1]).unusable_weights
    unusable.pop(state.Restarted(setup.channel), None)
    unusable |= dict.fromkeys(_names_of(_receivers_of(setup)[rank]), state.NOT_CAUGHT_UP)


def survey(setup: Setup, seat: Seat, restarted: set[int], with_source: bool) -> Standing:
    ends = _workers.ends_of(setup, seat) if with_source and setup.channel not in _workers.closed else None
    ticket = ends.ticket(seat) if ends else None
    may_feed = bool(ends and (seat.source is None or ends.may_feed))
    version = ends.sender.version if ends and ends.sender else 0
    if seat.target is None:
        return Standing(seat, ticket, may_feed, version, False, None)
    target = state.tenant_of(setup.guests[1])
    names = _names_of(_receivers_of(setup)[seat.target])
    lacks_weights = seat.target in restarted or not target.unusable_weights.keys().isdisjoint(names)
    # To its peers, a target is a source with the same weights function.
    as_peer = setup._replace(
        guests=(setup.guests[1],) * 2, delta=False, only_from={}, source_getter=setup.target_getter
    )
    peers_seat = Seat(None if lacks_weights else 0, seat.target)
    peer = _workers.spare_ends[setup.channel] = Ends(as_peer, peers_seat)
    if not (lacks_weights or _is_as_pushed(peer)):
        peer.sender = None
    version = target.versions.get(setup.channel, 0)
    return Standing(seat, ticket, may_feed, version, lacks_weights, peer.ticket(peers_seat))


def catch_up(setup: Setup, seat: Seat, standings: list[Standing], series: int, least_version: int) -> None:
    """Every worker comes to the same choice, from the same standings."""
    peer = _workers.spare_ends.pop(setup.channel, None)
    newest = max(least_version, *(standing.version for standing in standings))
    receivers = _receivers_of(setup)
    groups = _by_layout(standings, receivers, newest)
    try:
        if all(donor for donor, _ in groups) or not all(standing.may_feed for standing in standings):
            for donor, lagging in groups:
                if peer and any(one and one.seat == seat for one in (donor, *lagging)):
                    _copy(setup, peer, seat, donor, lagging, series)
        else:
            tickets = [standing.ticket for standing in standings if standing.ticket]
            _workers.ends_of(setup, seat).push(seat, tickets, _workers.round_of(series, newest))
    finally:
        if peer:
            peer.stop_listening()


def _by_layout(
    standings: list[Standing], receivers: list[Description], newest: int
) -> list[tuple[Standing | None, list[Standing]]]:
    """The targets that lag, each lot with a peer to copy from."""
    donors: dict[object, Standing] = {}
    lagging: dict[object, list[Standing]] = {}
    for standing in standings:
        if standing.among_peers and standing.seat.target is not None:
            inventory = receivers[standing.seat.target].inventory
            layout = inventory and inventory[:2]
            if standing.lacks_weights or standing.version < newest:
                lagging.setdefault(layout, []).append(standing)
            elif standing.among_peers.sender:
                donors.setdefault(layout, standing)
    return [(donors.get(layout), some) for layout, some in lagging.items()]


def _copy(
    setup: Setup, ends: Ends, seat: Seat, donor: Standing | None, lagging: list[Standing], series: int
) -> None:
    everyone = _receivers_of(setup)
    if donor is None:
        assert seat.target is not None
        ends.target.unusable_weights |= dict.fromkeys(_names_of(everyone[seat.target]), _NO_SOURCE)
        return
    members = [donor, *lagging]
    seats = [Seat(0, None), *(Seat(None, index) for index in range(len(lagging)))]
    giver, *takers = (everyone[member.seat.target or 0] for member in members)
    own = seats[[member.seat for member in members].index(seat)]
    tickets = [
        member.among_peers._replace(seat=its)
        for member, its in zip(members, seats, strict=True)
        if member.among_peers
    ]
    ends.plan([dataclasses.replace(giver, is_sender=True)], takers, own, giver.label)
    if ends.receiver:
        ends.receiver._digests = {}
    ends.push(own, tickets, _workers.round_of(series, donor.version, is_new_version=False))


def _is_as_pushed(ends: Ends) -> bool:
    """An `after` hook, or the actor itself, may have changed, freed or offloaded them since."""
    assert ends.sender
    digests = ends.target.digests
    try:
        weights = dict(read(ends.sender._weights))
        shards = {name: held_of(name, weights[name]).arrays[0] for name in weights.keys() & digests.keys()}
    except Exception:
        return False
    # A sleeping engine's GPU memory is unmapped until its `before` hook has run.
    if ends.before and any(map(_cuda.is_on_gpu, shards.values())):
        return False
    return bool(shards) and digests_of(list(shards.values())) == [digests[name] for name in shards]


def _receivers_of(setup: Setup) -> list[Description]:
    receivers: list[Description] = pickle.loads(setup.descriptions)[1]
    return receivers


def _names_of(end: Description) -> list[str]:
    assert end.inventory
    return read_table(end.inventory.table)[0]
