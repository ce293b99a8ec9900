"""For engines that only verl's own loader can write: whole tensors, to its worker beside each server."""

from __future__ import annotations

import collections
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

import torch

from shoal import weights

Pairs = Iterable[tuple[str, torch.Tensor]]


class _End:
    """Each update has new ends, since replicas may have come or gone."""

    _end: Any = None

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout

    def connect(self, descriptions: Sequence[weights.Description]) -> None:
        self._end.connect(descriptions)

    def close(self) -> None:
        if self._end:
            self._end.close()
        self._end = None

    def _open(self, end: weights.Sender | weights.Receiver) -> weights.Description:
        self.close()  # verl does not, after an update that failed
        self._end = end
        return end.describe()


class Sending(_End):
    """Every rank gathers, as verl has it do, and sends its share."""

    def __init__(self, trainer: Any, timeout: float | None) -> None:
        super().__init__(timeout)
        self._trainer = trainer
        self._outline: dict[str, torch.Tensor] = {}

    def describe(self) -> weights.Description:
        if not self._outline:
            pairs, _ = self._trainer.get_per_tensor_param()
            self._outline = {name: torch.empty_like(tensor, device="meta") for name, tensor in pairs}
        return self._open(weights.Sender(self._outline))

    def send(self, pairs: Pairs) -> weights.Report:
        rest = iter(pairs)
        try:
            report: weights.Report = self._end.send(rest, timeout=self._timeout)
        finally:
            self.close()
            collections.deque(rest, 0)  # after a failure, or the other ranks would wait in a collective
        return report


class Receiving(_End):
    def __init__(self, device: Any, timeout: float | None) -> None:
        super().__init__(timeout)
        self._device = device

    def describe(self) -> weights.Description:
        device = torch.device(self._device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return self._open(weights.Receiver(device=device))

    async def tensors(self) -> AsyncIterator[tuple[str, torch.Tensor]]:
        try:
            for name, tensor in self._end.tensors(timeout=self._timeout):
                yield name, torch.as_tensor(tensor)
        finally:
            self.close()
