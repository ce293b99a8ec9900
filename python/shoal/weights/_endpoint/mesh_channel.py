"""A channel between two meshes, as the process that pushes sees it."""

import operator
import pickle
from collections.abc import Callable, Collection
from typing import Any

from shoal import _core
from shoal._client import calls
from shoal._client.future import Future
from shoal._client.markers import After, each
from shoal._client.mesh import Mesh
from shoal._errors import Error
from shoal._serde.pickling import dumps_in_band

from .._plan.description import refuse, share_tables
from .._transport.round import checked_version
from . import catch_up, steps
from .channel import Channel, new_series, send_to_each_rank
from .end import Report
from .ends import ChannelRanks, Setup
from .steps import Outcome

_PUSH_STEP = f"{steps.__name__}:{steps.push.__name__}"  # by name, so that the call needs no pickler

few_readers = 64  # of all ranks' results, unless a test lowers it


class _Ranks:
    """The workers of both sides, sources first, as the ranks of one call."""

    def __init__(
        self, source: Mesh[Any] | None, target: Mesh[Any], among: Collection[int] | None = None
    ) -> None:
        """With `among`, only those workers."""
        places = {
            worker: ChannelRanks(rank, None) for rank, worker in enumerate(source._workers if source else ())
        }
        for rank, worker in enumerate(target._workers):
            places[worker] = ChannelRanks(places.get(worker, ChannelRanks(None, None)).source, rank)
        if among is not None:
            chosen = set(among)
            places = {worker: ranks for worker, ranks in places.items() if worker in chosen}
        self.by_worker = each(list(places.values()))
        self._mesh = Mesh[Any](
            target._runtime, target.name, {"rank": len(places)}, list(places), target._actor, 0
        )

    def remote(self, label: str, **options: Any) -> calls.RemoteMethod:
        return calls.RemoteMethod(self._mesh, label, _core.CallKind.push, **options)

    def call(self, label: str, step: Callable[..., Any], *args: Any, sources: int = 0) -> _core.Call:
        return self.remote(label, sources=sources).send((step, *args), {})

    def after(self, call: _core.Call) -> After:
        """All its results, for these ranks' next call.

        The driver would send them to each host by itself. So for many ranks, the first makes one value of
        them, which the hosts pass on.
        """
        if len(self._mesh) <= few_readers:
            return _after(call)
        first = calls.RemoteMethod(
            self._mesh[0], "prepare_push", _core.CallKind.push, awaits_only_pushes=True
        )
        gathered = first.send_and_forget(steps.gather, _after(call))
        gathered.hush()  # the call that it feeds fails with it
        return After(Future(gathered, operator.itemgetter(0)))

    def catch_up_step(
        self, step: Callable[..., Any], *args: Any, sources: int = 0, awaits_only_pushes: bool = True
    ) -> _core.Call:
        """A step of catching up. If it fails, the targets go on refusing calls."""
        remote = self.remote("push", sources=sources, awaits_only_pushes=awaits_only_pushes)
        return remote.send_and_forget(step, *args)


class _SnapshotPush(Future[Report]):
    __slots__ = ()

    def cancel(self, *, running: bool = False) -> bool:
        """The source is sending, or soon will be, and would wait for the targets for ever."""
        self._call.abandon(forgive=True)
        return False


class MeshChannel(Channel):
    """A push is one call on both meshes."""

    def __init__(
        self, source: Mesh[Any], target: Mesh[Any], setup: Setup, met_at: int, is_closed: bool = False
    ) -> None:
        """The ends know each other's addresses for as long as the run's count of restarts is `met_at`."""
        super().__init__(source, target, setup, is_closed)
        self._met_at = met_at
        self._meeting: tuple[_core.Call, int] | None = None  # a push that brings new ones, and that count
        self._last_push: _core.Call | None = None
        self._ranks = _Ranks(source, target)
        self._push = self._ranks.remote("push", sources=len(source))
        self._sources, self._targets = _Ranks(None, source), _Ranks(None, target)
        self._send_snapshot = self._sources.remote("snapshot", sources=len(source))
        self._take_snapshot = self._targets.remote("push", sources=len(target), needs=source._workers)

    def push(self, version: int | None = None) -> Future[Report]:
        named = checked_version(version)
        self._refuse_if_closed()
        self._note(_core.ChannelEvent.pushed)
        restarts, addresses = _restarts_in(self._source), None
        if self._meeting and self._meeting[0].wait(0) and self._meeting[0].failure() is None:
            self._met_at, self._meeting = self._meeting[1], None
        if restarts != self._met_at:
            addresses = _locate(self._ranks, self._setup)
        arguments = self._setup.channel, addresses, new_series()
        if self._setup.snapshot:
            call = self._push_snapshot(arguments, named)
        else:
            step = _PUSH_STEP, *arguments, named
            call = self._push.route.submit_plain(step, {}) or self._push.send(step, {})
        if addresses:
            self._meeting = call, restarts
        return (_SnapshotPush if self._setup.snapshot else Future)(call, _report_of)

    def verify(self) -> Future[None]:
        self._refuse_if_closed()
        arguments = steps.checksums, self._setup, self._ranks.by_worker
        sums = self._ranks.call("verify", *arguments, sources=len(self._source))
        first = _Ranks(self._source, self._target, self._source._workers[:1])
        return Future(first.call("verify", steps.compare, self._setup.channel, _after(sums)), lambda _: None)

    def __reduce__(self) -> tuple[Any, ...]:
        return MeshChannel, (self._source, self._target, self._setup, self._met_at, self._is_closed)

    def _push_snapshot(self, arguments: tuple[Any, ...], version: int) -> _core.Call:
        """A source that waited in its own queue for the last push could hold up a target that calls it."""
        last = self._last_push
        turn = self._sources.after(last) if last and not last.wait(0) else None
        sent = self._send_snapshot.send((steps.send_snapshot, *arguments, version, turn), {})
        step = steps.take_snapshot, *arguments, self._targets.after(sent)
        self._last_push = self._take_snapshot.send(step, {})
        return self._last_push

    def _end(self) -> None:
        self._free_ends()

    # What the driver asks of a channel when it stops or restarts workers.

    def _free_ends(self) -> None:
        for mesh in self._source, self._target:
            send_to_each_rank(mesh, steps.close, self._setup.channel)

    def _wait_for_snapshots(self) -> list[_core.Call]:
        if not self._setup.snapshot:
            return []
        return self._wait_in_each_source(steps.wait_for_snapshot, self._setup.channel)

    def _note_restart(self, restarted: Collection[int]) -> None:
        receivers = catch_up.receivers_of(self._setup)
        brief = self._setup._replace(descriptions=b"")  # or each call would grow with the ranks
        for rank in self._ranks_of(restarted):
            remote = calls.RemoteMethod(self._target[rank], "push", _core.CallKind.push)
            remote.send_and_forget(catch_up.note_restart, brief, receivers[rank])

    def _catch_up(self, restarted: Collection[int], living: Collection[tuple[int, int]]) -> None:
        """None of these calls waits for the targets' async ones, which may never end."""
        source, target, setup = self._source, self._target, self._setup
        workers = {worker for worker in target._workers if (worker, target._guest) in living}
        has_source = all((worker, source._guest) in living for worker in source._workers)
        peers = _Ranks(None, target, workers)
        states = peers.catch_up_step(catch_up.report_state, setup, peers.by_worker, self._ranks_of(restarted))
        of_copy = setup, peers.by_worker, peers.after(states), new_series(), has_source
        copies = peers.catch_up_step(catch_up.copy_from_peers, *of_copy, sources=1)
        if not has_source:
            return
        turn = _Ranks(None, target, [min(restarted)]).catch_up_step(
            catch_up.stop_if_caught_up, _after(copies)
        )
        turn.hush()
        turn = _Ranks(source, target, source._workers).catch_up_step(
            catch_up.wait, _after(turn), awaits_only_pushes=False
        )
        everyone = _Ranks(source, target, workers.union(source._workers))
        located = everyone.catch_up_step(
            catch_up.locate_source, setup, everyone.by_worker, everyone.after(turn)
        )
        arguments = setup, everyone.by_worker, everyone.after(located), new_series()
        everyone.catch_up_step(catch_up.push_from_source, *arguments, sources=len(source))

    def _ranks_of(self, workers: Collection[int]) -> set[int]:
        return {rank for rank, worker in enumerate(self._target._workers) if worker in workers}


def _report_of(outcomes: list[Outcome]) -> Report:
    if troubles := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        raise Error(f"the push failed: {max(troubles)}")
    versions, moved, seconds, transports = zip(*outcomes, strict=True)
    # The longer of two reasons also says what a rank could not do.
    reasons = sorted((pair for used in transports for pair in used.items()), key=lambda pair: len(pair[1]))
    return Report(max(versions), sum(moved), max(seconds), dict(reasons))


def connect_meshes(source: Mesh[Any], target: Mesh[Any], setup: Setup) -> Channel:
    ranks = _Ranks(source, target)

    described = Future(ranks.call("connect", steps.describe, setup, ranks.by_worker), list).result()
    by_worker = dict(zip(ranks._mesh._workers, described, strict=True))
    ends = [
        [by_worker[worker][side] for worker in mesh._workers] for side, mesh in enumerate([source, target])
    ]
    if not any(end.inventory.kinds for end in ends[1]):
        raise Error(
            f"cannot connect {source.name} to {target.name}: no rank of {target.name} has any weights"
        )
    setup = setup._replace(descriptions=pickle.dumps([share_tables(side) for side in ends]))

    channel = MeshChannel(source, target, setup, _restarts_in(source))
    try:
        faults = Future(ranks.call("connect", steps.plan, setup, ranks.by_worker), list).result()
        if any(faults):
            refuse(max(faults, key=len), source.name, target.name)
        Future(ranks.call("connect", steps.meet, setup.channel, _locate(ranks, setup)), list).result()
        channel._note(_core.ChannelEvent.connected, dumps_in_band(channel))
    except BaseException:
        channel.close()
        raise
    return channel


def _after(call: _core.Call) -> After:
    return After(Future(call, list))


def _locate(ranks: _Ranks, setup: Setup) -> After:
    return ranks.after(ranks.call("prepare_push", steps.locate, setup, ranks.by_worker))


def _restarts_in(mesh: Mesh[Any]) -> int:
    """In its whole run."""
    return int(mesh._runtime.node.find_channel("").split()[1])
