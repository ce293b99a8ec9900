"""The target's end of a channel."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from shoal._errors import Incomplete
from shoal._serde import arrays
from shoal._serde.failures import summary_of

from .._plan.description import Inventory, Part
from .._plan.shards import Pairs, Weights, fingerprint
from .._sink import Targets
from .._transport.interface import Tensors
from .._transport.native import Receiving
from .._transport.round import Round
from .._transport.samples import RepeatedDigests
from .end import End, Report


class Receiver(End):
    """One target rank, in any process. It needs no cluster.

    Args:
        weights: A mapping, or a function that gives one, for `receive` to write in place. Without it,
            `tensors` yields every tensor whole.
        device: Where `tensors` puts them.
        transport: As a Sender's.
        group: As a Sender's.
        encrypt: As a Sender's.
    """

    __module__ = "shoal.weights"
    _is_sender = False
    _mover: Receiving | None

    def __init__(
        self,
        weights: Weights | Callable[[], Weights | Pairs] | None = None,
        *,
        device: Any = "cpu",
        transport: str | None = None,
        group: Any = None,
        encrypt: bool | None = None,
    ) -> None:
        super().__init__(weights, False, group, transport, encrypt)
        self._device = device
        self._is_complete = True
        self._targets = Targets(weights)
        self._digests: dict[str, int] | None = None  # of what each push writes, if anyone wants them
        self._repeated_digests = RepeatedDigests[str]()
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
        return self._push(self._next_round(timeout))

    def tensors(self, *, timeout: float | None = None) -> Iterator[tuple[str, Any]]:
        """Runs one push as it is iterated, and yields new tensors, which the caller may keep."""
        if self._weights is not None:
            raise TypeError("this Receiver writes its own weights; call receive()")
        return self._run(self._next_round(timeout), self._new_tensors)

    def _inventory(self) -> tuple[Inventory | None, bool]:
        return (None, True) if self._weights is None else (self._targets.inventory(), False)

    def _gpu_of_new_tensors(self) -> int | None:
        if not str(self._device).startswith("cuda"):
            return None
        import torch

        return torch.empty(0, device=self._device).device.index

    def _follow(self, part: Part) -> None:
        self._mover = Receiving(part, self._open_memory(), self._connections, self._group)
        self._part, self._fingerprints, self._repeated_digests = part, None, RepeatedDigests()

    def _push(self, push: Round, prepare: Callable[[], object] = bool) -> Report:
        """`prepare` runs before the weights are read. If it raises, the push is refused."""
        assert self._mover
        began, mover = time.monotonic(), self._mover

        def make(part: Part) -> Tensors:
            prepare()
            return self._targets.tensors(part)

        for _ in self._run(push, make):
            pass
        return Report(self._version, mover.bytes_moved(), time.monotonic() - began, mover.transports())

    def _run(self, push: Round, make: Callable[[Part], Tensors]) -> Generator[tuple[str, Any], None, None]:
        assert self._mover
        assert self._part
        mover, part, has_started = self._mover, self._part, False
        try:
            mover.begin(push)
            tensors = make(part)
            # A delta is right only for what the last push left, and anything may have happened since.
            is_untouched = self._fingerprints is not None and self._fingerprints == _fingerprints_of(
                tensors, part
            )
            version = mover.start(tensors, max(self._version, push.least_version), is_untouched)
            has_started, self._is_complete, self._fingerprints = True, False, None
            last = None
            for tensor, (whole, *_) in mover.receive(tensors):
                if tensor == next(reversed(part.own)):
                    last = part.own[tensor][0], whole  # kept back, since a loader need not ask for more
                else:
                    yield part.own[tensor][0], whole
            mover.finish()
        except BaseException as error:
            mover.give_up(summary_of(error))
            if has_started and isinstance(error, Exception):
                raise Incomplete(f"the weights are half written: {error}") from error
            raise
        self._is_complete, self._version = True, version
        if not tensors.is_lazy and any(sender.delta for sender in part.senders):
            self._fingerprints = _fingerprints_of(tensors, part)
        if self._digests is not None:
            self._digests = dict(
                self._repeated_digests.take(tensors.outline, lambda: _firsts_of(tensors, part))
            )
        if last:
            yield last

    def _new_tensors(self, part: Part) -> Tensors:
        kind, _, index = str(self._device).partition(":")
        gpu = int(index) if kind == "cuda" and index else None
        return Tensors(lambda tensor: [self._new_tensor(part, tensor)], True, kind == "cuda", gpu=gpu)

    def _new_tensor(self, part: Part, tensor: int) -> Any:
        dtype, _, shape, _ = part.own[tensor][1]
        if not part.is_torch and str(self._device) == "cpu":
            return arrays.empty_on_host(arrays.Spec(dtype, shape))
        import torch

        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)


def _firsts_of(tensors: Tensors, part: Part) -> dict[str, Any]:
    return {
        name: shards[0] for tensor, (name, _) in part.own.items() if (shards := tensors.shards_of(tensor))
    }


def _fingerprints_of(tensors: Tensors, part: Part) -> list[int]:
    return [fingerprint(shard) for tensor in part.own for shard in tensors.shards_of(tensor)]
