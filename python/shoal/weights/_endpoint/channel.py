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
from . import catch_up, steps
from .end import Report
from .steps import ChannelRanks, Outcome, Setup

S = TypeVar("S")
D = TypeVar("D")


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

    def call(self, label: str, step: Callable[..., Any], *args: Any, sources: int = 0) -> _core.Call:
        return calls.RemoteMethod(self._mesh, label, _core.CallKind.push, sources=sources).send(
            (step, *args), {}
        )

    def catch_up_step(
        self, step: Callable[..., Any], *args: Any, sources: int = 0, awaits_only_pushes: bool = True
    ) -> After:
        """A step of catching up. If it fails, the targets go on refusing calls."""
        remote = calls.RemoteMethod(
            self._mesh, "push", _core.CallKind.push, sources=sources, awaits_only_pushes=awaits_only_pushes
        )
        return After(Future(remote.send_and_forget(step, *args), list))


class Channel:
    """A planned way from one mesh's weights into another's. It can be passed to a worker and pushed there."""

    __module__ = "shoal.weights"

    def __init__(self, source: Mesh[Any], target: Mesh[Any], setup: Setup, is_closed: bool = False) -> None:
        self._source, self._target, self._setup, self._is_closed = source, target, setup, is_closed

    def push(self) -> Future[Report]:
        """Copies the weights, after this process's earlier calls to both meshes and before its later ones.

        Until every source rank has reached the push, other processes' calls to the target still run.
        """
        if self._is_closed:
            raise Error("the channel is closed")
        self._note(_core.ChannelEvent.pushed)
        ranks = _Ranks(self._source, self._target)
        # Ranks may have been restarted, so each push begins by asking where they are.
        addresses = After(
            Future(ranks.call("prepare_push", steps.locate, self._setup, ranks.by_worker), list)
        )
        arguments = self._setup.channel, ranks.by_worker, addresses, _new_series()
        return Future(ranks.call("push", steps.push, *arguments, sources=len(self._source)), _report_of)

    def close(self) -> None:
        """Frees its memory in the workers. Pushes that were already made still finish."""
        with signals.held():
            if not self._is_closed:
                self._is_closed = True
                self._note(_core.ChannelEvent.closed)
                self._free_ends()

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (self._source, self._target, self._setup, self._is_closed)

    def _note(self, event: _core.ChannelEvent, handle: bytes = b"") -> None:
        self._source._runtime.node.note_channel(event, self._setup.channel, handle, 0)

    # What the driver asks of a channel when it stops or restarts workers.

    def _free_ends(self) -> None:
        for mesh in self._source, self._target:
            for rank in range(len(mesh)):  # one by one, since some may be dead
                remote = calls.RemoteMethod(mesh[rank], "close", _core.CallKind.push, awaits_only_pushes=True)
                remote.send_and_forget(steps.close, self._setup.channel)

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
    reports = [outcome.report for outcome in outcomes if outcome.report]
    if len(reports) < len(outcomes):
        raise Error(f"the push failed: {max(outcome.trouble for outcome in outcomes)}")
    return Report(
        max(report.version for report in reports),
        sum(report.bytes_moved for report in reports),
        max(report.seconds for report in reports),
    )


def connect(
    source: Mesh[S],
    source_weights: Callable[[S], Weights | Pairs] | str,
    target: Mesh[D],
    target_weights: Callable[[D], Weights | Pairs] | str,
    *,
    delta: bool = False,
    only_from: Mapping[str, int] | None = None,
    before: Callable[[D], object] | str | None = None,
    after: Callable[[D, int], object] | str | None = None,
) -> Channel:
    """Plans how every element of the target's weights is filled from the source tensor of the same name.

    Each function is a method, its name, or any function of the actor. Raises `shoal.Error`, with the targets
    untouched, unless every target element has exactly one source.

    Args:
        delta: Send only the elements that have changed. Sources then keep a copy of what they sent.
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

    channel = Channel(source, target, setup)
    try:
        faults = Future(ranks.call("connect", steps.plan, setup, ranks.by_worker), list).result()
        if any(faults):
            refuse(max(faults, key=len), source.name, target.name)
        channel._note(_core.ChannelEvent.connected, dumps_in_band(channel))
    except BaseException:
        channel.close()
        raise
    return channel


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
