"""The target's end of a channel."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from shoal import _core
from shoal._errors import Error, Incomplete
from shoal._serde import arrays, cuda
from shoal._serde.failures import summary_of

from .._plan.description import Inventory, Part, read_table
from .._plan.shards import LocalTensor, Pairs, Weights, as_planned, fingerprint
from .._sink import Targets
from .._transport.interface import ReceivingTransport, Tensors
from .._transport.native import NativeReceiving
from .._transport.round import Round
from .._transport.samples import digests_of
from .end import End, Report


class Receiver(End):
    """One target rank, in any process. It needs no cluster.

    Args:
        weights: A mapping, or a function that gives one, for `receive` to write in place. Without it,
            `tensors` yields every tensor whole.
        device: Where `tensors` puts them.
        group: As a Sender's.
    """

    __module__ = "shoal.weights"
    _is_sender = False
    _transport: ReceivingTransport | None

    def __init__(
        self,
        weights: Weights | Callable[[], Weights | Pairs] | None = None,
        *,
        device: Any = "cpu",
        group: Any = None,
    ) -> None:
        super().__init__(weights, False, group)
        self._device = device
        self._is_complete = True
        self._targets = Targets()
        self._digests: dict[str, int] | None = None  # of what each push writes, if anyone wants them
        self._checked_places: list[_core.Array] = []
        self._fingerprints: list[int] | None = None

    @property
    def complete(self) -> bool:
        """False from the moment a push begins to write until it, or a later one, has written all."""
        return self._is_complete

    def receive(self, *, timeout: float | None = None) -> Report:
        """Runs one push, together with every other end, and writes the weights in place.

        Raises `Incomplete` if it fails after writing has begun. After any other error they are as they were.
        """
        if self._weights is None:
            raise TypeError("this Receiver has no weights to write; iterate over tensors()")
        return self._push(self._next_round(timeout), self._weights)

    def tensors(self, *, timeout: float | None = None) -> Iterator[tuple[str, Any]]:
        """Runs one push as it is iterated, and yields new tensors, which the caller may keep."""
        if self._weights is not None:
            raise TypeError("this Receiver writes its own weights; call receive()")
        return self._run(self._next_round(timeout), self._new_tensors)

    def _inventory(self) -> tuple[Inventory | None, bool]:
        if self._weights is None:
            return None, True
        held = self._targets.read(self._weights)
        inventory = Inventory.of(held.items(), find_ties=True)
        names, _, ties = read_table(inventory.table)
        self._refuse_overlaps({name: held[name] for row, name in enumerate(names) if ties[row] == row})
        return inventory, False

    def _follow(self, part: Part) -> None:
        if self._group is None:
            self._transport = NativeReceiving(part, self._open_memory())
        else:
            from .._transport.process_group import GroupReceiving

            self._transport = GroupReceiving(part, self._group)
        self._part, self._fingerprints = part, None

    def _push(self, push: Round, weights: Any) -> Report:
        assert self._transport
        began, transport = time.monotonic(), self._transport
        for _ in self._run(push, lambda part: self._own_tensors(weights, part)):
            pass
        return Report(self._version, transport.bytes_moved(), time.monotonic() - began)

    def _run(self, push: Round, make: Callable[[Part], Tensors]) -> Generator[tuple[str, Any], None, None]:
        assert self._transport
        assert self._part
        transport, part, has_started = self._transport, self._part, False
        transport.begin(push)
        try:
            tensors = make(part)
            # A delta is right only for what the last push left, and anything may have happened since.
            is_untouched = self._fingerprints is not None and self._fingerprints == _fingerprints_of(
                tensors, part
            )
            latest = transport.start(tensors, max(self._version, push.least_version), is_untouched)
            has_started, self._is_complete, self._fingerprints = True, False, None
            last = None
            for tensor, (whole, *_) in transport.receive(tensors):
                if tensor == next(reversed(part.own)):
                    last = part.own[tensor][0], whole  # kept back, since a loader need not ask for more
                else:
                    yield part.own[tensor][0], whole
            transport.finish()
        except BaseException as error:
            transport.give_up(summary_of(error))
            if has_started and isinstance(error, Exception):
                raise Incomplete(f"the weights are half written: {error}") from error
            raise
        self._is_complete, self._version = True, push.version_after(latest)
        if not tensors.is_lazy and any(sender.delta for sender in part.senders):
            self._fingerprints = _fingerprints_of(tensors, part)
        if self._digests is not None:
            self._digests = digests_by_name(tensors, part)
        if last:
            yield last

    def _own_tensors(self, weights: Any, part: Part) -> Tensors:
        held = self._targets.read(weights)
        shards = {tensor: as_planned(name, held.get(name), kind) for tensor, (name, kind) in part.own.items()}
        planned = {name: held[name] for name, _ in part.own.values()}
        if others := held.keys() - planned.keys():
            places = {one.place() for one in planned.values()} | {None}
            if strays := [name for name in others if held[name].place() not in places]:
                raise Error(
                    f"weight '{min(strays)}' is new, or no longer tied, since the channel was connected"
                )
        self._refuse_overlaps(planned)
        is_on_gpu = any(cuda.is_on_gpu(shard) for some in shards.values() for shard in some)
        return Tensors(shards.__getitem__, is_lazy=False, is_on_gpu=is_on_gpu)

    def _new_tensors(self, part: Part) -> Tensors:
        return Tensors(
            lambda tensor: [self._new_tensor(part, tensor)], True, str(self._device).startswith("cuda")
        )

    def _new_tensor(self, part: Part, tensor: int) -> Any:
        dtype, _, shape, _ = part.own[tensor][1]
        if not part.is_torch and str(self._device) == "cpu":
            return arrays.empty_on_host(arrays.Spec(dtype, shape))
        import torch

        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def _refuse_overlaps(self, held: dict[str, LocalTensor]) -> None:
        places = [arrays.locate(array) for one in held.values() for array in one.arrays]
        if places != self._checked_places and (overlap := _core.find_overlap(places)):
            names = [name for name, one in held.items() for _ in one.arrays]
            first, second = (names[index] for index in overlap)
            which = (
                f"weight '{first}' overlaps itself"
                if first == second
                else f"weights '{first}' and '{second}' overlap"
            )
            raise Error(f"{which} in memory, so an element would have two sources")
        self._checked_places = places


def digests_by_name(tensors: Tensors, part: Part) -> dict[str, int]:
    firsts = {
        name: shards[0] for tensor, (name, _) in part.own.items() if (shards := tensors.shards_of(tensor))
    }
    return dict(zip(firsts, digests_of(list(firsts.values())), strict=True))


def _fingerprints_of(tensors: Tensors, part: Part) -> list[int]:
    return [fingerprint(shard) for tensor in part.own for shard in tensors.shards_of(tensor)]
