"""The source's end of a channel."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shoal._errors import Error
from shoal._serde.failures import summary_of

from .._errors import NotATensor
from .._plan.description import Inventory, Part
from .._plan.shards import Pairs, Weights, as_planned, copy_of, local_tensor, read
from .._transport.interface import SendingTransport, Tensors
from .._transport.native import NativeSending
from .._transport.round import Round
from .._transport.samples import ReplicaSamples
from .end import End, Report


class Sender(End):
    """One source rank, in any process. It needs no cluster.

    Args:
        weights: A mapping, or a function that gives a mapping or yields (name, tensor) pairs. It is read by
            `describe` and at each `send`.
        delta: Send only the elements that have changed, at the cost of keeping a copy of what was sent.
        group: A torch.distributed group of exactly the senders and receivers, for ends on several hosts.
    """

    __module__ = "shoal.weights"
    _is_sender = True
    _transport: SendingTransport | None

    def __init__(
        self, weights: Weights | Callable[[], Weights | Pairs], *, delta: bool = False, group: Any = None
    ) -> None:
        if weights is None:
            raise TypeError("a Sender needs weights")
        super().__init__(weights, delta, group)

    def send(self, weights: Weights | Pairs | None = None, *, timeout: float | None = None) -> Report:
        """Runs one push, together with every other end's `send` or `receive`.

        Args:
            weights: To send in place of the constructor's, which then need only be meta tensors.
            timeout: Seconds to wait for other ends without progress. A process group has its own.
        """
        return self._push(self._next_round(timeout), self._weights if weights is None else weights)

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
        if self._group is None:
            self._transport = NativeSending(part, self._open_memory(), self._delta)
        else:
            from .._transport.process_group import GroupSending

            self._transport = GroupSending(part, self._group, self._delta)
        self._part = part

    def _push(self, push: Round, weights: Any) -> Report:
        assert self._transport
        assert self._part
        began, transport = time.monotonic(), self._transport
        transport.begin(push)
        try:
            given = read(weights)
            if (
                not isinstance(given, Mapping)
                and self._group
                and not self._part.senders[self._part.index].is_lazy
            ):
                given = all_at_once(given)  # the others expect this end to have all its tensors at once
            samples = ReplicaSamples(self._part)
            if isinstance(given, Mapping):
                tensors = Tensors(_of_mapping(given, self._part), is_lazy=False, samples=samples)
                samples.take(given)
            else:
                given = samples.in_passing(given)
                tensors = Tensors(_of_pairs(given, self._part), is_lazy=True, samples=samples)
            version = push.version_after(transport.start(tensors, max(self._version, push.least_version)))
            transport.send(tensors)
            for _ in () if isinstance(given, Mapping) else given:
                pass  # it may run collectives with ranks that need its later tensors
            transport.finish(tensors)
        except BaseException as error:
            transport.give_up(summary_of(error))
            raise
        self._version = version
        return Report(version, transport.bytes_moved(), time.monotonic() - began)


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
