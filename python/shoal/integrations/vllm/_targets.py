"""One worker's receiving ends for one trainer: of the whole model, or of an adapter."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from shoal import Error, weights

from . import _adapters, _worker_state
from ._load_plan import plan_loads


class Target:
    """Has up to two ends: `sliced` is written in place, and `whole` yields the tensors in `whole_names`."""

    def __init__(self, worker: Any, adapter: str | None = None) -> None:
        self._worker, self.adapter = worker, adapter
        self.sliced: weights.Receiver | None = None
        self.whole: weights.Receiver | None = None
        self.whole_names: list[str] = []
        self.writes = _worker_state.Writes()
        self.pushes = 0  # that it has joined
        self.version = self.bytes_moved = 0  # of the last

    def ends(self) -> dict[str, weights.Receiver]:
        return {kind: end for kind, end in [("sliced", self.sliced), ("whole", self.whole)] if end}

    def receive(self, timeout: float | None) -> None:
        self.pushes, self.bytes_moved = self.pushes + 1, 0
        self._receive(timeout)
        self.version = max(end.version for end in self.ends().values())
        _worker_state.allow_steps(self._worker, self.writes)

    def close(self) -> None:
        for end in self.ends().values():
            end.close()

    def _receive(self, timeout: float | None) -> None:
        raise NotImplementedError

    def _whole_tensors(self, timeout: float | None) -> Generator[tuple[str, Tensor], None, None]:
        assert self.whole
        # Closing it tells the senders at once that the loader has failed.
        with contextlib.closing(cast("Generator[Any]", self.whole.tensors(timeout=timeout))) as pairs:
            for name, tensor in pairs:
                self.bytes_moved += tensor.nbytes
                yield name, torch.as_tensor(tensor)


class ModelTarget(Target):
    def __init__(self, worker: Any, senders: Sequence[weights.Description], *, is_own_sender: bool) -> None:
        """A program's own sender may leave tensors out, and has no second end for those that come whole."""
        super().__init__(worker)
        if worker.vllm_config.parallel_config.enable_expert_parallel:  # whose loaders read a table
            _worker_state.require_awake(worker)
        specs = {
            name: (getattr(torch, dtype), shape)
            for sender in senders
            for name, (dtype, shape) in sender.tensors().items()
        }
        self._plan = plan = plan_loads(worker.get_model(), specs)
        self.writes = plan.writes
        if is_own_sender:
            plan.require_whole_reloads()
        else:
            plan.require_whole()
        if not (is_own_sender and plan.reloaded):
            self.sliced = weights.Receiver(plan.in_place)
        if plan.reloaded:
            self.whole, self.whole_names = weights.Receiver(device=worker.device), plan.reloaded

    def _receive(self, timeout: float | None) -> None:
        worker, plan = self._worker, self._plan
        if self.sliced:
            try:
                self.bytes_moved += self.sliced.receive(timeout=timeout).bytes_moved
            except BaseException:
                if not self.sliced.complete:
                    _worker_state.refuse_steps(worker, self.writes)
                raise
            _worker_state.refuse_steps(worker, self.writes)
        if self.whole:
            with contextlib.closing(self._whole_tensors(timeout)) as pairs:
                first = list(itertools.islice(pairs, 1))  # a push that fails before it has changed nothing
                _worker_state.refuse_steps(worker, self.writes)
                rest = self._for_loader(itertools.chain(first, pairs))
                plan.finish(worker.get_model(), worker.model_config, rest)
                if left := next(rest, None):
                    raise Error(f"the model's load_weights() returned before it had read '{left[0]}'")
        else:
            plan.finish(worker.get_model(), worker.model_config, None)

    def _for_loader(self, pairs: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        wanted = set(self.whole_names)
        for name, tensor in pairs:
            if name in wanted:
                yield name, tensor
            elif not self.sliced:
                for shard in self._plan.in_place.get(name, ()):
                    box = zip(shard.offset, shard.tensor.shape, strict=True)
                    shard.tensor.copy_(tensor[tuple(slice(start, start + size) for start, size in box)])


class AdapterTarget(Target):
    def __init__(self, worker: Any, senders: Sequence[weights.Description], name: str, config: str) -> None:
        super().__init__(worker, name)
        _adapters.require_enabled(worker)
        self._name, self._config = name, config
        self.writes = _worker_state.Writes({_adapters.SCHEME + name: frozenset()})
        self.whole, self.whole_names = weights.Receiver(), list(senders[0].tensors())

    def _receive(self, timeout: float | None) -> None:
        tensors = dict(self._whole_tensors(timeout))
        _adapters.of(self._worker.model_runner.lora_manager).replace(self._name, self._config, tensors)
