"""The source's end of a channel."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from shoal._errors import Error
from shoal._serde.failures import summary_of

from .._errors import NotATensor
from .._plan.description import Inventory, Part
from .._plan.shards import Pairs, Weights, as_planned, copy_of, local_tensor, outline_of, read, shards_in
from .._transport.interface import Tensors
from .._transport.native import Sending
from .._transport.proof import Sums, checksums_of
from .._transport.round import Round, checked_version
from .._transport.samples import ReplicaSamples
from .end import End, Report


class Sender(End):
    """One source rank, in any process. It needs no cluster.

    Args:
        weights: A mapping, or a function that gives a mapping or yields (name, tensor) pairs. It is read by
            `describe` and at each `send`.
        delta: Send only the elements that have changed, at the cost of keeping a copy of what was sent.
        transport: To use in place of the best that each pair of ends has; see docs/transports.md.
        group: A torch.distributed group of exactly the senders and receivers, to carry the weights.
        encrypt: As `connect`'s. If one end has False, all must.
    """

    __module__ = "shoal.weights"
    _is_sender = True
    _mover: Sending | None

    def __init__(
        self,
        weights: Weights | Callable[[], Weights | Pairs],
        *,
        delta: bool = False,
        transport: str | None = None,
        group: Any = None,
        encrypt: bool | None = None,
    ) -> None:
        if weights is None:
            raise TypeError("a Sender needs weights")
        super().__init__(weights, delta, group, transport, encrypt)
        self._outline: object = None  # of the last mapping that was found to be as planned

    def send(
        self,
        weights: Weights | Pairs | None = None,
        *,
        version: int | None = None,
        timeout: float | None = None,
        give_up_if: Callable[[], bool] | None = None,
    ) -> Report:
        """Runs one push, together with every other end's `send` or `receive`.

        Args:
            weights: To send in place of the constructor's, which then need only be meta tensors.
            version: Higher than any end's, and the same on every sender. By default, one higher.
            timeout: Seconds to wait for other ends without progress.
            give_up_if: Asked now and then while other ends have yet to join. If it says so, the push fails.
        """
        push = self._next_round(
            timeout, named_version=checked_version(version), is_given_up=give_up_if or bool
        )
        return self._push(push, self._weights if weights is None else weights)

    def _inventory(self) -> tuple[Inventory, bool]:
        given = read(self._weights)
        pairs = given.items() if isinstance(given, Mapping) else given
        has_meta = False
        left_out = []

        def held() -> Iterator[Any]:
            nonlocal has_meta
            for name, value in pairs:
                try:
                    one = local_tensor(name, value, may_be_meta=True)
                except NotATensor as error:
                    left_out.append((name, str(error)))
                    continue
                yield name, one
                has_meta = has_meta or any(getattr(array, "is_meta", False) for array in one.arrays)

        inventory = Inventory.of(held(), find_ties=isinstance(given, Mapping))
        return inventory._replace(left_out=tuple(left_out)), has_meta or not isinstance(given, Mapping)

    def _follow(self, part: Part) -> None:
        self._mover = Sending(part, self._open_memory(), self._connections, self._group, self._delta)
        self._part, self._outline, self._replicas = part, None, ReplicaSamples(part)

    def _push(self, push: Round, weights: Any) -> Report:
        assert self._mover
        began, mover = time.monotonic(), self._mover
        try:
            mover.begin(push)
            tensors, rest = self._tensors_of(weights)
            version = mover.start(tensors, max(self._version, push.least_version))
            mover.send(tensors)
            for _ in rest:
                pass  # it may run collectives with ranks that need its later tensors
            mover.finish(tensors)
        except BaseException as error:
            mover.give_up(summary_of(error))
            raise
        self._version = version
        return Report(version, mover.bytes_moved(), time.monotonic() - began, mover.transports())

    def _checksums(self, weights: Any) -> Sums:
        """It shares nothing with a push, since one from a snapshot may be on its way."""
        assert self._part
        given = read(weights)
        if isinstance(given, Mapping):
            return checksums_of(self._part, _of_mapping(given, self._part))
        sums = checksums_of(self._part, _of_pairs(given, self._part))
        for _ in given:
            pass
        return sums

    def _tensors_of(self, weights: Any) -> tuple[Tensors, Iterable[object]]:
        """And what a generator has left once those are taken."""
        part, given = self._part, read(weights)
        assert part
        if not isinstance(given, Mapping):
            if part.senders[part.index].is_lazy or not (self._mover and self._mover.has_external):
                given = self._replicas.in_passing(given)
                return Tensors(_of_pairs(given, part), is_lazy=True, samples=self._replicas), given
            given = all_at_once(given)  # the others expect this end to have all its tensors at once
        given = dict(given)  # a mapping may make its values anew each time that it is asked
        if (outline := outline_of(given)) == self._outline:
            shards_of = shards_in(given, part.own)
        else:
            shards_of, self._outline = _of_mapping(given, part), outline
        self._replicas.take(given, self._outline)
        return Tensors(shards_of, is_lazy=False, outline=self._outline, samples=self._replicas), ()


def all_at_once(given: Weights | Iterator[tuple[str, Any]]) -> Weights:
    return given if isinstance(given, Mapping) else {name: copy_of(name, value) for name, value in given}


def _of_mapping(weights: Weights, part: Part) -> Callable[[int], list[Any]]:
    # A tied target is filled by only one of its names.
    for name, first in part.ties:
        places = {local_tensor(one, weights[one]).place() for one in (name, first) if one in weights}
        if len(places) > 1:
            raise Error(
                f"weight '{name}' was tied to '{first}' when the channel was connected, and is not now"
            )
    shards = {
        tensor: as_planned(name, local_tensor(name, weights[name]) if name in weights else None, kind)
        for tensor, (name, kind) in part.own.items()
    }
    return shards.__getitem__


def _of_pairs(pairs: Iterator[tuple[str, Any]], part: Part) -> Callable[[int], list[Any]]:
    wanted = {name for name, _ in part.own.values()}
    early: dict[str, Any] = {}

    def shards_of(tensor: int) -> list[Any]:
        name, kind = part.own[tensor]
        while name not in early and (pair := next(pairs, None)):
            if pair[0] in wanted:
                early[pair[0]] = pair[1] if pair[0] == name else copy_of(*pair)
        return as_planned(name, local_tensor(name, early.pop(name)) if name in early else None, kind)

    return shards_of
