"""A worker's Sender, Receiver or both, for one channel, and what a push means for its actors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from shoal import _core
from shoal._errors import Incomplete
from shoal._net.run_network import RunNetwork
from shoal._runtime import Runtime, runtimes
from shoal._worker import state
from shoal._worker.readers import readers

from .._errors import PeerFailed
from .._plan.description import Address, Description, Part, Site
from .._plan.shards import Weights, read
from .._transport.round import Round
from .._versions import wait_for_readers
from .end import End, Report
from .receiver import Receiver
from .sender import Sender, all_at_once
from .snapshot import Snapshot

RESTARTED = "this worker was restarted while the push was on its way. Push again."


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
    snapshot: bool
    transport: str | None
    encrypt: bool | None
    only_from: dict[str, int]
    source_getter: bytes
    target_getter: bytes
    hooks: bytes  # `before` and `after`
    descriptions: bytes
    has_hooks: bool


class EndAddress(NamedTuple):
    ranks: ChannelRanks
    sender: tuple[Address, Site] | None
    receiver: tuple[Address, Site] | None


class Ends:
    def __init__(self, setup: Setup, ranks: ChannelRanks, given: Weights | None = None) -> None:
        """`given` stands in for the source's weights function."""
        self.channel, self.ranks = setup.channel, ranks
        self.sender = self.receiver = self.snapshot = None
        self.senders: list[Description] = []
        self.receivers: list[Description] = []
        self.may_feed = False  # whether the source is the one that was connected, or has pushed since
        self.least_version = 0  # that a restarted worker knows of
        self.last_joint_push = 0  # the series of the last that both sides ran as one call
        self._met: list[EndAddress] = []
        if ranks.source is not None:
            self.source = _hosted(setup, 0)
            getter = _bound(self.source, pickle.loads(setup.source_getter)) if given is None else given
            if setup.only_from and given is None:
                getter = functools.partial(_counting, getter, setup.only_from, ranks.source)
            self.sender = Sender(getter, delta=setup.delta, transport=setup.transport, encrypt=setup.encrypt)
            self.snapshot = Snapshot(self.sender) if setup.snapshot else None
        if ranks.target is not None:
            self.target, self.hooks = _hosted(setup, 1), setup.hooks
            getter, self.before, self.after = (
                _bound(self.target, one)
                for one in (pickle.loads(setup.target_getter), *pickle.loads(setup.hooks))
            )
            self.receiver = Receiver(getter, transport=setup.transport, encrypt=setup.encrypt)

    def describe(self) -> tuple[Description | None, Description | None]:
        sender = self.sender._describe(label_of(self.source), Site("")) if self.sender else None
        if sender and self.snapshot:
            sender = dataclasses.replace(sender, abilities=sender.abilities._replace(is_in_background=True))
        return sender, self.receiver._describe(label_of(self.target), Site("")) if self.receiver else None

    def plan(
        self, senders: list[Description], receivers: list[Description], ranks: ChannelRanks, source_name: str
    ) -> list[str]:
        self.ranks, self.senders, self.receivers, self._met = ranks, senders, receivers, []
        for end, index in self._in_use():
            part = Part(senders, receivers, is_sender=end._is_sender, index=index, source_name=source_name)
            if part.faults:
                return part.faults
            end._follow(part)
            if isinstance(end, Receiver) and part.targets.count(part.targets[index]) > 1:
                end._digests = {}
        return []

    def address(self) -> EndAddress:
        network = RunNetwork.of(own_run().folder)
        sender, receiver = (
            end._place_in_a_run(network) if end else None for end in (self.sender, self.receiver)
        )
        return EndAddress(self.ranks, sender, receiver)

    def meet(self, addresses: list[EndAddress] | None) -> None:
        """None stands for the same as before. Ranks that are left out sit the pushes out."""
        if addresses is None and not self._met:
            raise Incomplete(RESTARTED)
        if addresses is None or addresses == self._met:
            return
        senders: list[Description | None] = [None] * len(self.senders)
        receivers: list[Description | None] = [None] * len(self.receivers)
        for (source, target), sender, receiver in addresses:
            if source is not None and sender:
                senders[source] = _at(self.senders[source], *sender)
            if target is not None and receiver:
                receivers[target] = _at(self.receivers[target], *receiver)
        self._met = []
        if self.snapshot:
            self.snapshot.abandon()
        self.last_joint_push = 0
        for end, _ in self._in_use():
            end._meet(senders, receivers)
        self._met = addresses

    def push(self, this: Round) -> Report:
        """Both sides of it, as far as this worker has them."""
        self.last_joint_push = this.series
        if self.ranks.source is None:
            return self.take(this)
        assert self.sender
        if self.snapshot:
            self.snapshot.abandon()  # its targets are in this call, so they would never come
        this = dataclasses.replace(this, least_version=self.least_version)
        if self.ranks.target is None:
            sent = self.sender._push(this, self.to_give)
            return Report(sent.version, 0, sent.seconds)  # the targets tell of the bytes
        # Both halves must move at once. The user's function still runs on the main thread.
        weights = all_at_once(self.to_give(also_takes=True))
        with ThreadPoolExecutor(1) as thread:
            given = thread.submit(self.sender._push, this, weights)
            try:
                return self.take(this)
            except (PeerFailed, Incomplete) as error:
                if is_a_peers_fault(error):
                    given.result()  # the cause, if it is this worker's own
                raise

    def to_give(self, *, also_takes: bool = False) -> Any:
        """A worker that also takes may be about to mend the weights that it does not give."""
        sender, unusable = self.sender, self.source.unusable_weights
        assert sender
        assert sender._part
        if unusable and not (also_takes and unusable.keys().isdisjoint(sender._part.names)):
            self.source.refuse_call()
        return self.snapshot.take(read(sender._weights)) if self.snapshot else read(sender._weights)

    def take(self, this: Round) -> Report:
        target = self.target
        least = max(self.least_version, target.versions.get(self.channel, 0))
        if target.has_read_version and this.is_new_version:  # it must not see one number on two channels
            least = max(least, target.version)
        with self._resuming():
            report = self.write(dataclasses.replace(this, least_version=least))
            own_run().node.note_channel(_core.ChannelEvent.received, self.channel, b"", report.version)
        return report

    def write(self, this: Round) -> Report:
        """The target stays paused, whatever comes of it."""
        receiver, target = self.receiver, self.target
        assert receiver
        assert receiver._part
        names = receiver._part.names

        def prepare() -> None:
            _finish(target, self.pause())
            wait_for_readers(target, this)

        try:
            report = receiver._push(this, prepare)
        except BaseException as error:
            # One that was interrupted while ready cannot know that the others did not write.
            if not receiver.complete or not isinstance(error, Exception):
                target.unusable_weights |= dict.fromkeys(names, state.HALF_WRITTEN)
                receiver._is_complete = True  # it is in those marks now, which another channel may clear
            raise
        target.version = target.versions[self.channel] = report.version
        target.digests |= receiver._digests or {}
        for name in names if target.unusable_weights else ():
            target.unusable_weights.pop(name, None)
        return report

    def pause(self) -> Coroutine[Any, Any, None] | None:
        """Runs `before`, unless the target is paused already. Of an async one, it returns what is left."""

        async def once_done(hook: Coroutine[Any, Any, object]) -> None:
            await hook
            self.target.paused[self.hooks] = self.after

        if self.hooks not in self.target.paused:
            if self.before and isinstance(outcome := self.before(), Coroutine):
                return once_done(outcome)
            self.target.paused[self.hooks] = self.after
        return None

    def resume(self) -> None:
        """Readers go on once a plain `after` has returned, or as an async one starts."""
        target = self.target
        try:
            while target.paused and not target.unusable_weights:
                _, after = target.paused.popitem()
                outcome = after(target.versions.get(self.channel, 0)) if after else None
                if isinstance(outcome, Coroutine):
                    readers.let_through()
                _finish(target, outcome)
        finally:
            readers.let_through()

    @contextlib.contextmanager
    def target_paused(self) -> Iterator[None]:
        with self._resuming():
            _finish(self.target, self.pause())
            yield

    def close(self) -> None:
        if self.receiver:
            self.receiver.close()
        if self.sender and self.snapshot:
            self.snapshot.once_sent(self.sender.close)
        elif self.sender:
            self.sender.close()

    def _in_use(self) -> list[tuple[End, int]]:
        pairs = (self.sender, self.ranks.source), (self.receiver, self.ranks.target)
        return [(end, index) for end, index in pairs if end and index is not None]

    @contextlib.contextmanager
    def _resuming(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.resume()


def own_run() -> Runtime:
    return runtimes()[-1]  # the first that it joined


def is_a_peers_fault(error: BaseException) -> bool:
    return isinstance(error, PeerFailed) or isinstance(error.__cause__, PeerFailed)


def _at(end: Description, address: Address, site: Site) -> Description:
    return dataclasses.replace(end, address=address, site=site)


def _counting(getter: Any, only_from: dict[str, int], rank: int) -> Any:
    """Without the names for which another rank counts. The first pattern that fits decides."""

    def counts(name: str) -> bool:
        return next((its for pattern, its in only_from.items() if fnmatchcase(name, pattern)), rank) == rank

    if isinstance(given := read(getter), Mapping):
        return {name: value for name, value in given.items() if counts(name)}
    return (pair for pair in given if counts(pair[0]))


def _finish(hosted: state.HostedActor, outcome: object) -> None:
    if isinstance(outcome, Coroutine):
        token = state.in_push.set(True)
        try:
            hosted.run(state.run_to_end, outcome)
        finally:
            state.in_push.reset(token)


def _hosted(setup: Setup, side: int) -> state.HostedActor:
    hosted = state.hosted_actor(setup.guests[side])
    if not hosted.is_built:
        raise Incomplete(RESTARTED)
    return hosted


def label_of(hosted: state.HostedActor) -> str:
    assert hosted.place
    return f"{hosted.place['mesh']}[{hosted.place['rank']}]"


def _bound(hosted: state.HostedActor, function: Callable[..., Any] | str | None) -> Any:
    if isinstance(function, str):
        return functools.partial(hosted.run, getattr(hosted.actor, function))
    return function and functools.partial(hosted.run, function, hosted.actor)
