"""A channel, as the process that pushes sees it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import _core
from .._calls import Sender
from .._errors import Error
from .._future import Future
from .._markers import After, each
from .._mesh import Mesh
from . import _workers
from ._plan import Plan, plan
from ._workers import Weights

S = TypeVar("S")
D = TypeVar("D")


@dataclass(frozen=True)
class Report:
    version: int
    """1 after the first push."""
    bytes_moved: int
    """Written to all target ranks together."""
    seconds: float
    """From when the last source rank reached the push until the last target rank had it."""


@dataclass(frozen=True)
class _End:
    mesh: Mesh[Any]
    getter: Callable[[Any], Weights] | str

    def run(self, label: str, step: Callable[..., Any], *args: Any) -> _core.Call:
        return Sender(self.mesh, label, _core.CallKind.push).send((step, self.getter, *args), {})


class Channel:
    """A planned way from one mesh's weights into another's. It can be passed to a worker and pushed there."""

    __module__ = "shoal.weights"

    def __init__(self, source: _End, target: _End, planned: Plan) -> None:
        self._id = os.urandom(8).hex()
        self._source = source
        self._target = target
        self._plan: Plan | None = planned

    def push(self) -> Future[Report]:
        """Copies the weights, after this process's earlier calls to both meshes and before its later ones.

        Until every source rank has reached the push, other processes' calls to the target still run.
        """
        if self._plan is None:
            raise Error("the channel is closed")
        given = Future(self._source.run("push", _workers.give, each(self._plan.give)), list)
        taken = self._target.run(
            "push", _workers.take, each(self._plan.take), self._id, After(given, only_read=True)
        )
        return Future(taken, _report)

    def close(self) -> None:
        """Pushes that were already made still finish."""
        self._plan = None


def connect(
    source: Mesh[S],
    source_weights: Callable[[S], Weights] | str,
    target: Mesh[D],
    target_weights: Callable[[D], Weights] | str,
) -> Channel:
    """Plans how every target tensor is filled from the source tensor of the same name.

    Each side's weights come from a method, its name, or any function of the actor. Raises `shoal.Error`,
    with the targets untouched, if a target tensor has no source of the same shape and dtype.
    """
    ends = _end(source, source_weights), _end(target, target_weights)
    asked = [Future(end.run("connect", _workers.describe, end is ends[1]), list) for end in ends]
    offers, needs = (future.result() for future in asked)
    return Channel(*ends, plan(source.name, offers, target.name, needs))


def _end(mesh: Mesh[Any], getter: Callable[[Any], Weights] | str) -> _End:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"connect() joins two meshes, not a {type(mesh).__name__}")
    # A method goes by name, so that an override of it is the one that runs.
    if isinstance(getter, str) or mesh._actor.name_of(getter):
        return _End(mesh, mesh._actor.method_name(getter))
    if not callable(getter):
        raise TypeError(
            f"weights come from a method, its name or a function of the actor, not a {type(getter).__name__}"
        )
    return _End(mesh, getter)


def _report(by_rank: list[tuple[int, int, float]]) -> Report:
    versions, sizes, seconds = zip(*by_rank, strict=True)
    return Report(max(versions), sum(sizes), max(seconds))
