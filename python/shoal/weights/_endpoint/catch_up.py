"""Brings restarted targets up to date, inside the workers, so that equal versions still mean equal weights.

They copy from peers that hold the newest version. Failing that, the source's present weights go to every
target as a new version. A source that was itself restarted feeds nobody until it has pushed.
"""

import dataclasses
import pickle
from typing import Any, NamedTuple

from shoal._errors import Error
from shoal._serde import cuda
from shoal._worker import state

from .._plan.description import Abilities, Description, read_table
from .._plan.shards import local_tensor, read
from .._transport.samples import digests_of
from . import steps
from .ends import ChannelRanks, EndAddress, Ends, Setup

_NO_SOURCE = (
    "this worker was restarted, and no peer holds the newest weights, and their source has died, stopped or "
    "been restarted too. Push again."
)


class TargetState(NamedTuple):
    """A target's, before it copies from a peer or a peer from it."""

    rank: int
    version: int
    lacks_weights: bool
    address: EndAddress  # it has a sender if this one can give


class CaughtUp(Exception):
    """Cancels the calls that would have brought in the source."""


def note_restart(setup: Setup, own: Description) -> None:
    """Says which weights a restarted worker lacks, so that any channel that has them can bring them."""
    state.hosted_actor(setup.guests[1]).unusable_weights.pop(state.Restarted(setup.channel), None)
    _refuse_calls(setup, own, state.NOT_CAUGHT_UP)


def report_state(setup: Setup, ranks: ChannelRanks, restarted: set[int]) -> TargetState:
    assert ranks.target is not None
    target = state.hosted_actor(setup.guests[1])
    names = _names_of(receivers_of(setup)[ranks.target])
    lacks_weights = ranks.target in restarted or not target.unusable_weights.keys().isdisjoint(names)
    # To its peers, a target is a source with the same weights function.
    as_peer = setup._replace(
        guests=(setup.guests[1],) * 2,
        delta=False,
        snapshot=False,
        transport=None,
        only_from={},
        source_getter=setup.target_getter,
    )
    among_peers = ChannelRanks(None if lacks_weights else 0, ranks.target)
    ends = steps.spare_ends[setup.channel] = steps.open_ends(as_peer, among_peers)
    if ends.sender and not is_as_pushed(ends, ends.sender._weights):
        ends.sender = None
    version = steps.newest_version(setup.channel) if lacks_weights else target.versions.get(setup.channel, 0)
    return TargetState(ranks.target, version, lacks_weights, ends.address())


def copy_from_peers(
    setup: Setup, ranks: ChannelRanks, states: list[TargetState], series: int, has_source: bool
) -> bool:
    """Every target comes to the same choice, from the same states. True if that serves all who lag."""
    if (ends := steps.spare_ends.pop(setup.channel, None)) is None:
        raise Error("the channel is closed")
    assert ranks.target is not None
    receivers = receivers_of(setup)
    groups = _by_layout(states, receivers)
    try:
        for provider, lagging in groups:
            if provider and ranks.target in [target.rank for target in (provider, *lagging)]:
                _copy(setup, ends, ranks.target, [provider, *lagging], series)
            elif not has_source and ranks.target in [target.rank for target in lagging]:
                _refuse_calls(setup, receivers[ranks.target], _NO_SOURCE)
    finally:
        ends.close()
    return all(provider for provider, _ in groups)


def stop_if_caught_up(copies: list[bool]) -> None:
    if all(copies):
        raise CaughtUp


def wait(_turn: object) -> None:
    """As a call, it comes after the source's async calls."""


def locate_source(setup: Setup, ranks: ChannelRanks, _turn: object) -> tuple[EndAddress, bool]:
    ends = steps.ends_of(setup, ranks)
    return ends.address(), ranks.source is None or ends.may_feed


def push_from_source(
    setup: Setup, ranks: ChannelRanks, located: list[tuple[EndAddress, bool]], series: int
) -> None:
    if all(may_feed for _, may_feed in located):
        steps.push(setup.channel, [address for address, _ in located], series, 0)
    elif (
        ranks.target is not None
        and state.NOT_CAUGHT_UP in state.hosted_actor(setup.guests[1]).unusable_weights.values()
    ):
        _refuse_calls(setup, receivers_of(setup)[ranks.target], _NO_SOURCE)


def _by_layout(
    states: list[TargetState], receivers: list[Description]
) -> list[tuple[TargetState | None, list[TargetState]]]:
    """The targets that lag, each lot with a peer to copy from."""
    newest = max(target.version for target in states)
    providers: dict[object, TargetState] = {}
    lagging: dict[object, list[TargetState]] = {}
    for target in states:
        inventory = receivers[target.rank].inventory
        layout = inventory and inventory[:2]
        if target.lacks_weights or target.version < newest:
            lagging.setdefault(layout, []).append(target)
        elif target.address.sender:
            providers.setdefault(layout, target)
    return [(providers.get(layout), some) for layout, some in lagging.items()]


def _copy(setup: Setup, ends: Ends, rank: int, states: list[TargetState], series: int) -> None:
    """From the first of these to the others."""
    everyone = receivers_of(setup)
    places = [ChannelRanks(0, None), *(ChannelRanks(None, index) for index in range(len(states) - 1))]
    giver, *takers = (  # one copy is not worth forming a group
        dataclasses.replace(everyone[target.rank], transport=None, abilities=Abilities()) for target in states
    )
    own = places[[target.rank for target in states].index(rank)]
    addresses = [target.address._replace(ranks=its) for target, its in zip(states, places, strict=True)]
    ends.plan([dataclasses.replace(giver, is_sender=True)], takers, own, giver.label)
    if ends.receiver:
        ends.receiver._digests = {}
    ends.least_version = states[0].version
    ends.meet(addresses)
    steps.run(ends, steps.round_of(series, is_new_version=False))


def _refuse_calls(setup: Setup, own: Description, reason: str) -> None:
    state.hosted_actor(setup.guests[1]).unusable_weights |= dict.fromkeys(_names_of(own), reason)


def is_as_pushed(ends: Ends, given: Any) -> bool:
    """An `after` hook, or the actor itself, may have changed, freed or offloaded them since."""
    digests = ends.target.digests
    try:
        weights = dict(read(given))
        shards = {
            name: local_tensor(name, weights[name]).arrays[0] for name in weights.keys() & digests.keys()
        }
    except Exception:
        return False
    # A sleeping engine's GPU memory is unmapped until its `before` hook has run.
    if ends.before and any(map(cuda.is_on_gpu, shards.values())):
        return False
    return bool(shards) and digests_of(list(shards.values())) == [digests[name] for name in shards]


def receivers_of(setup: Setup) -> list[Description]:
    receivers: list[Description] = pickle.loads(setup.descriptions)[1]
    return receivers


def _names_of(end: Description) -> list[str]:
    assert end.inventory
    return read_table(end.inventory.table)[0]
