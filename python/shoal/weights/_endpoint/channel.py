"""A channel, as the process that pushes sees it."""

import os
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from shoal import _core
from shoal._client import calls
from shoal._client.future import Future
from shoal._client.markers import After, each
from shoal._client.mesh import Mesh
from shoal._errors import Error
from shoal._serde.pickling import dumps_in_band
from shoal._util import signals

from .._plan.description import refuse, share_tables
from .._plan.shards import Pairs, Weights
from .._transport.choice import checked_name
from .._transport.round import checked_version
from . import catch_up, steps
from .end import Report
from .ends import ChannelRanks, Setup
from .steps import Outcome

S = TypeVar("S")
D = TypeVar("D")

_PUSH_STEP = f"{steps.__name__}:{steps.push.__name__}"  # by name, so that the call needs no pickler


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
        places = {worker: ranks for worker, ranks in places.items() if among is None or worker in among}
        self.by_worker = each(list(places.values()))
        self._mesh = Mesh[Any](
            target._runtime, target.name, {"rank": len(places)}, list(places), target._actor, 0
        )

    def remote(self, label: str, **options: Any) -> calls.RemoteMethod:
        return calls.RemoteMethod(self._mesh, label, _core.CallKind.push, **options)

    def call(self, label: str, step: Callable[..., Any], *args: Any, sources: int = 0) -> _core.Call:
        return self.remote(label, sources=sources).send((step, *args), {})

    def catch_up_step(
        self, step: Callable[..., Any], *args: Any, sources: int = 0, awaits_only_pushes: bool = True
    ) -> After:
        """A step of catching up. If it fails, the targets go on refusing calls."""
        remote = self.remote("push", sources=sources, awaits_only_pushes=awaits_only_pushes)
        return _after(remote.send_and_forget(step, *args))


class _SnapshotPush(Future[Report]):
    __slots__ = ()

    def cancel(self, *, running: bool = False) -> bool:
        """The source is sending, or soon will be, and would wait for the targets for ever."""
        self._call.abandon(forgive=True)
        return False


class Channel:
    """A planned way from one mesh's weights into another's. It can be passed to a worker and pushed there."""

    __module__ = "shoal.weights"

    def __init__(
        self, source: Mesh[Any], target: Mesh[Any], setup: Setup, met_at: int, is_closed: bool = False
    ) -> None:
        """The ends know each other's addresses for as long as the run's count of restarts is `met_at`."""
        self._source, self._target, self._setup = source, target, setup
        self._met_at, self._is_closed = met_at, is_closed
        self._meeting: tuple[_core.Call, int] | None = None  # a push that brings new ones, and that count
        self._last_push: _core.Call | None = None
        self._ranks = _Ranks(source, target)
        self._push = self._ranks.remote("push", sources=len(source))
        self._send_snapshot = _Ranks(None, source).remote("snapshot", sources=len(source))
        self._take_snapshot = _Ranks(None, target).remote("push", sources=len(target), needs=source._workers)

    def push(self, version: int | None = None) -> Future[Report]:
        """Copies the weights, after this process's earlier calls to both meshes and before its later ones.

        Until every source rank has reached the push, other processes' calls to the target still run.

        Args:
            version: Higher than the last push's. By default, one higher.
        """
        named = checked_version(version)
        self._refuse_if_closed()
        self._note(_core.ChannelEvent.pushed)
        restarts, addresses = _restarts_in(self._source), None
        if self._meeting and self._meeting[0].wait(0) and self._meeting[0].failure() is None:
            self._met_at, self._meeting = self._meeting[1], None
        if restarts != self._met_at:
            addresses = _locate(self._ranks, self._setup)
        arguments = self._setup.channel, addresses, _new_series()
        if self._setup.snapshot:
            call = self._push_snapshot(arguments, named)
        else:
            step = _PUSH_STEP, *arguments, named
            call = self._push.route.submit_plain(step, {}) or self._push.send(step, {})
        if addresses:
            self._meeting = call, restarts
        return (_SnapshotPush if self._setup.snapshot else Future)(call, _report_of)

    def verify(self) -> Future[None]:
        """Raises, naming the tensors, unless every element of every target equals its source's.

        It takes its turn as a push does, and each rank reads all of its own weights, but none moves.
        """
        self._refuse_if_closed()
        arguments = steps.checksums, self._setup, self._ranks.by_worker
        sums = self._ranks.call("verify", *arguments, sources=len(self._source))
        first = _Ranks(self._source, self._target, self._source._workers[:1])
        return Future(first.call("verify", steps.compare, self._setup.channel, _after(sums)), lambda _: None)

    def close(self) -> None:
        """Frees its memory in the workers. Pushes that were already made still finish."""
        with signals.held():
            if not self._is_closed:
                self._is_closed = True
                self._note(_core.ChannelEvent.closed)
                self._free_ends()

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (self._source, self._target, self._setup, self._met_at, self._is_closed)

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise Error("the channel is closed")

    def _push_snapshot(self, arguments: tuple[Any, ...], version: int) -> _core.Call:
        """A source that waited in its own queue for the last push could hold up a target that calls it."""
        last = self._last_push
        turn = _after(last) if last and not last.wait(0) else None
        sent = self._send_snapshot.send((steps.send_snapshot, *arguments, version, turn), {})
        self._last_push = self._take_snapshot.send((steps.take_snapshot, *arguments, _after(sent)), {})
        return self._last_push

    def _note(self, event: _core.ChannelEvent, handle: bytes = b"") -> None:
        self._source._runtime.node.note_channel(event, self._setup.channel, handle, 0)

    # What the driver asks of a channel when it stops or restarts workers.

    def _free_ends(self) -> None:
        for mesh in self._source, self._target:
            for rank in range(len(mesh)):  # one by one, since some may be dead
                remote = calls.RemoteMethod(mesh[rank], "close", _core.CallKind.push, awaits_only_pushes=True)
                remote.send_and_forget(steps.close, self._setup.channel)

    def _wait_for_snapshots(self) -> list[_core.Call]:
        ranks = [self._source[rank] for rank in range(len(self._source))] if self._setup.snapshot else []
        waits = [
            _Ranks(None, rank).call("push", steps.wait_for_snapshot, self._setup.channel) for rank in ranks
        ]
        for wait in waits:
            wait.hush()  # some may be dead
        return waits

    def _note_restart(self, restarted: Collection[int]) -> None:
        for rank in self._ranks_of(restarted):
            remote = calls.RemoteMethod(self._target[rank], "push", _core.CallKind.push)
            remote.send_and_forget(catch_up.note_restart, self._setup, rank)

    def _catch_up(self, restarted: Collection[int], living: Collection[tuple[int, int]]) -> None:
        """None of these calls waits for the targets' async ones, which may never end."""
        source, target, setup = self._source, self._target, self._setup
        workers = {worker for worker in target._workers if (worker, target._guest) in living}
        has_source = all((worker, source._guest) in living for worker in source._workers)
        peers = _Ranks(None, target, workers)
        states = peers.catch_up_step(catch_up.report_state, setup, peers.by_worker, self._ranks_of(restarted))
        arguments = setup, peers.by_worker, states, _new_series(), has_source
        copies = peers.catch_up_step(catch_up.copy_from_peers, *arguments, sources=1)
        if not has_source:
            return
        turn = _Ranks(None, target, [min(restarted)]).catch_up_step(catch_up.stop_if_caught_up, copies)
        turn.future._call.hush()
        turn = _Ranks(source, target, source._workers).catch_up_step(
            catch_up.wait, turn, awaits_only_pushes=False
        )
        everyone = _Ranks(source, target, workers.union(source._workers))
        located = everyone.catch_up_step(catch_up.locate_source, setup, everyone.by_worker, turn)
        everyone.catch_up_step(
            catch_up.push_from_source, setup, everyone.by_worker, located, _new_series(), sources=len(source)
        )

    def _ranks_of(self, workers: Collection[int]) -> set[int]:
        return {rank for rank, worker in enumerate(self._target._workers) if worker in workers}


def _report_of(outcomes: list[Outcome]) -> Report:
    if troubles := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        raise Error(f"the push failed: {max(troubles)}")
    versions, moved, seconds, transports = zip(*outcomes, strict=True)
    # The longer of two reasons also says what a rank could not do.
    reasons = sorted((pair for used in transports for pair in used.items()), key=lambda pair: len(pair[1]))
    return Report(max(versions), sum(moved), max(seconds), dict(reasons))


def connect(
    source: Mesh[S],
    source_weights: Callable[[S], Weights | Pairs] | str,
    target: Mesh[D],
    target_weights: Callable[[D], Weights | Pairs] | str,
    *,
    delta: bool = False,
    snapshot: bool = False,
    transport: str | None = None,
    only_from: Mapping[str, int] | None = None,
    before: Callable[[D], object] | str | None = None,
    after: Callable[[D, int], object] | str | None = None,
) -> Channel:
    """Plans how every element of the target's weights is filled from the source tensor of the same name.

    Each function is a method, its name, or any function of the actor. Raises `shoal.Error`, with the targets
    untouched, unless every target element has exactly one source.

    Args:
        delta: Send only the elements that have changed. Sources then keep a copy of what they sent.
        snapshot: Free the source as soon as it has copied its shards. Each rank keeps that one copy, on the
            shards' own devices.
        transport: To use in place of the best that each pair of ranks has; see docs/transports.md.
        only_from: The source rank that counts, for names on which the ranks differ: `{"*.running_mean": 0}`.
        before: Runs on each target rank before a push writes, to pause what is in flight. It may be async.
        after: Runs once the weights are whole again, and is given their version. It may be async.
    """
    for mesh in source, target:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"connect() joins two meshes, not a {type(mesh).__name__}")
    if source._runtime is not target._runtime:
        raise ValueError("connect() joins meshes of one cluster; between two, use a Sender and a Receiver")
    hooks = [hook if hook is None else _function_of(target, hook) for hook in (before, after)]
    of_source = dumps_in_band(_function_of(source, source_weights))
    of_target = dumps_in_band(_function_of(target, target_weights))
    setup = Setup(
        os.urandom(8).hex(),
        source.name,
        (source._guest, target._guest),
        bool(delta),
        bool(snapshot),
        checked_name(transport),
        _checked_ranks(only_from or {}, source),
        of_source,
        of_target,
        dumps_in_band(hooks),
        b"",
    )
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

    channel = Channel(source, target, setup, _restarts_in(source))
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
    return _after(ranks.call("prepare_push", steps.locate, setup, ranks.by_worker))


def _restarts_in(mesh: Mesh[Any]) -> int:
    """In its whole run."""
    return int(mesh._runtime.node.find_channel("").split()[1])


def _new_series() -> int:
    return int.from_bytes(os.urandom(8))


def _checked_ranks(only_from: Mapping[str, int], source: Mesh[Any]) -> dict[str, int]:
    if not isinstance(only_from, Mapping):
        raise TypeError(
            f"only_from maps names or patterns to ranks, as in {{'*.mean': 0}}; not {only_from!r}"
        )
    for pattern, rank in only_from.items():
        if not isinstance(pattern, str) or rank not in range(len(source)):
            raise ValueError(
                f"only_from maps names or patterns to the {len(source)} ranks of {source.name}, "
                f"not {pattern!r} to {rank!r}"
            )
    return dict(only_from)


def _function_of(mesh: Mesh[Any], function: Callable[..., Any] | str) -> Callable[..., Any] | str:
    # A method goes by name, so that an override of it is the one that runs.
    if isinstance(function, str) or mesh._actor.name_of(function):
        return mesh._actor.method_name(function)
    if not callable(function):
        raise TypeError(
            f"connect() takes a method, its name or a function of the actor, not a {type(function).__name__}"
        )
    return function
