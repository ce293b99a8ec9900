"""A channel, as the process that pushes sees it."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from .. import _calls, _core
from .._errors import Error
from .._future import Future
from .._markers import After, each
from .._mesh import Mesh
from .._pickling import dumps_in_band
from . import _workers
from ._description import refuse, share_tables
from ._end import Report
from ._shards import Pairs, Weights
from ._workers import Outcome, Seat, Setup

S = TypeVar("S")
D = TypeVar("D")


class _Ranks:
    """The workers of both sides, sources first, as the ranks of one call."""

    def __init__(self, source: Mesh[Any], target: Mesh[Any], among: Collection[int] | None = None) -> None:
        """With `among`, only those of the targets."""
        seats = {worker: Seat(rank, None) for rank, worker in enumerate(source._workers)}
        for rank, worker in enumerate(target._workers):
            if among is None or worker in among:
                seats[worker] = Seat(seats.get(worker, Seat(None, None)).source, rank)
        self.seats = each(list(seats.values()))
        self._mesh = Mesh[Any](
            source._runtime, target.name, {"rank": len(seats)}, list(seats), target._actor, 0
        )

    def call(self, label: str, step: Callable[..., Any], *args: Any, sources: int = 0) -> _core.Call:
        return _calls.Sender(self._mesh, label, _core.CallKind.push, sources=sources).send((step, *args), {})


class Channel:
    """A planned way from one mesh's weights into another's. It can be passed to a worker and pushed there."""

    __module__ = "shoal.weights"

    def __init__(self, source: Mesh[Any], target: Mesh[Any], setup: Setup) -> None:
        self._source, self._target = source, target
        self._setup: Setup | None = setup
        self._versions = _Versions()
        self._may_have_pushed = False
        self._token = int.from_bytes(os.urandom(8))  # a copy in another process has its own

    def push(self) -> Future[Report]:
        """Copies the weights, after this process's earlier calls to both meshes and before its later ones.

        Until every source rank has reached the push, other processes' calls to the target still run.
        """
        self._may_have_pushed = True
        keeper = self._source._runtime.keeper
        if keeper and self._setup and (follower := keeper.followers.pop(self._setup.channel, None)):
            keeper.followers[self._setup.channel] = follower  # the latest to push is the last to catch up
        return self._push(_Ranks(self._source, self._target), is_new_version=True)

    def close(self) -> None:
        """Frees its memory in the workers. Pushes that were already made still finish."""
        if self._setup is None:
            return
        channel, self._setup = self._setup.channel, None
        if keeper := self._source._runtime.keeper:
            keeper.followers.pop(channel, None)
        self._free_ends(channel)

    def _free_ends(self, channel: str) -> None:
        for mesh in self._source, self._target:
            for rank in range(len(mesh)):  # one by one, since some may be dead
                sender = _calls.Sender(mesh[rank], "close", _core.CallKind.push, awaits_only_pushes=True)
                sender.send((_workers.close, channel), {})

    def __reduce__(self) -> tuple[Any, ...]:
        self._may_have_pushed = True
        return Channel, (self._source, self._target, self._setup)

    def _push(self, ranks: _Ranks, *, is_new_version: bool) -> Future[Report]:
        if self._setup is None:
            raise Error("the channel is closed")
        pusher = self._token ^ threading.get_ident()  # whose pushes cannot overlap
        # Ranks may have been restarted, so each push begins by asking where they are.
        located = ranks.call("prepare_push", _workers.locate, self._setup, ranks.seats, pusher)
        tickets = After(Future(located, list))
        fields = {
            "series": int.from_bytes(os.urandom(8)),
            "number": 1,
            "least_version": self._versions.latest,
            "is_new_version": is_new_version,
        }
        arguments = self._setup.channel, ranks.seats, pusher, tickets, fields
        return Future(
            ranks.call("push", _workers.push, *arguments, sources=len(self._source)), self._versions.report
        )

    # What the driver asks of a channel when it restarts workers.

    def _leads_to(self, workers: Collection[int]) -> bool:
        return not set(workers).isdisjoint(self._target._workers)

    def _leads_from(self, workers: Collection[int]) -> bool:
        return not set(workers).isdisjoint(self._source._workers)

    def _touches(self, guest: int) -> bool:
        return guest in (self._source._guest, self._target._guest)

    def _feeds(self, workers: Collection[int]) -> bool:
        return self._may_have_pushed and not set(workers).isdisjoint(
            set(self._target._workers) - set(self._source._workers)
        )

    def _note_restart(self, workers: Collection[int]) -> None:
        for rank, worker in enumerate(self._target._workers):
            if worker in workers:
                sender = _calls.Sender(self._target[rank], "push", _core.CallKind.push)
                sender.send((_workers.note_restart, self._setup, Seat(None, rank)), {})

    def _catch_up(self, workers: Collection[int]) -> None:
        self._push(_Ranks(self._source, self._target, workers), is_new_version=False)


class _Versions:
    """The workers count the versions. This remembers the latest seen, in case all of them are restarted."""

    latest = 0

    def report(self, outcomes: list[Outcome]) -> Report:
        reports = [outcome.report for outcome in outcomes if outcome.report]
        if len(reports) < len(outcomes):
            raise Error(f"the push failed: {max(outcome.trouble for outcome in outcomes)}")
        version = max(report.version for report in reports)
        self.latest = max(self.latest, version)
        return Report(
            version, sum(report.bytes_moved for report in reports), max(report.seconds for report in reports)
        )


def connect(
    source: Mesh[S],
    source_weights: Callable[[S], Weights | Pairs] | str,
    target: Mesh[D],
    target_weights: Callable[[D], Weights | Pairs] | str,
    *,
    delta: bool = False,
    before: Callable[[D], object] | str | None = None,
    after: Callable[[D, int], object] | str | None = None,
) -> Channel:
    """Plans how every element of the target's weights is filled from the source tensor of the same name.

    Each function is a method, its name, or any function of the actor. Raises `shoal.Error`, with the targets
    untouched, unless every target element has exactly one source.

    Args:
        delta: Send only the elements that have changed. Sources then keep a copy of what they sent.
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
        of_source,
        of_target,
        dumps_in_band(hooks),
        b"",
    )
    ranks = _Ranks(source, target)

    described = Future(ranks.call("connect", _workers.describe, setup, ranks.seats), list).result()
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
    if faults := max(
        Future(ranks.call("connect", _workers.plan, setup, ranks.seats), list).result(), key=len
    ):
        channel.close()
        refuse(faults, source.name, target.name)
    if keeper := source._runtime.keeper:
        keeper.followers[setup.channel] = channel
    return channel


def _function_of(mesh: Mesh[Any], function: Callable[..., Any] | str) -> Callable[..., Any] | str:
    # A method goes by name, so that an override of it is the one that runs.
    if isinstance(function, str) or mesh._actor.name_of(function):
        return mesh._actor.method_name(function)
    if not callable(function):
        raise TypeError(
            f"connect() takes a method, its name or a function of the actor, not a {type(function).__name__}"
        )
    return function
