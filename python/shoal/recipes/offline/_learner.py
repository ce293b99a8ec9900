"""The learner mesh's actor: one data-parallel replica, which holds all the data."""

import math
import time
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import shoal
from shoal.recipes._process_group import init_process_group
from shoal.recipes.offline._algorithms import BC, IQL, Batch
from shoal.recipes.offline._options import Options
from shoal.recipes.offline._spaces import Array, Spaces


@dataclass
class _Period:
    """The updates that one line of metrics covers, which may take several calls."""

    updates: int = 0
    seconds: float = 0.0
    sums: Tensor = field(default_factory=lambda: torch.zeros(()))


class Learner:
    def __init__(self, transitions: dict[str, Array], spaces: Spaces, options: Options) -> None:
        # Adam's averages for units that never fire decay into denormal numbers, on which CPUs crawl.
        torch.set_flush_denormal(True)
        self._spaces, self._options, self._device = spaces, options, torch.device(options.device)
        self._rank, self._size = shoal.context().rank, shoal.context().size
        if self._size > 1:
            init_process_group("nccl" if options.device == "cuda" else "gloo")
        self._data = Batch(*(torch.from_numpy(transitions[name]).to(self._device) for name in Batch._fields))
        self._share = len(range(self._rank, options.batch, self._size)) / options.batch
        self._algorithms = {name: self._new(name) for name in options._algorithms}
        self._step, self._period = 0, _Period()
        if self._size > 1:  # the same seed may round differently on another host's CPU
            for buffer in self._buffers().values():
                dist.broadcast(buffer, 0)

    def train(self, until: int, ends_period: bool = True) -> dict[str, float]:
        """Updates up to that step. Every rank returns the means over the period's whole batches so far."""
        start, period = time.perf_counter(), self._period
        while self._step < until:
            self._step += 1
            figures = self._update(self._batch(self._step))
            period.sums = torch.stack(list(figures.values())).detach() + period.sums
            period.updates += 1
        parts = period.sums * (self._share / period.updates)
        if self._size > 1:
            dist.all_reduce(parts)
        means = dict(zip(figures, parts.tolist(), strict=True))
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise shoal.Error(f"{name} is {mean} by step {until}. Try a lower --lr or --reward-scale")
        period.seconds += time.perf_counter() - start
        if ends_period:
            self._period = _Period()
        return means | {"updates_per_second": period.updates / period.seconds}

    def weights(self) -> dict[str, Tensor]:
        return nn.ModuleDict({name: one.policy for name, one in self._algorithms.items()}).state_dict()

    def state(self) -> tuple[int, dict[str, Tensor]]:
        """The step, and all that later steps depend on. It is the same on every rank."""
        return self._step, {name: buffer.cpu() for name, buffer in self._buffers().items()}

    def restore(self, step: int, state: dict[str, Tensor]) -> None:
        self._step = step
        for name, buffer in self._buffers().items():
            if name not in state or state[name].shape != buffer.shape:
                raise shoal.Error(f"the checkpoint of step {step} has no {name} that fits these networks")
            buffer.copy_(state[name])

    def __shoal_shutdown__(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def _new(self, algorithm: str) -> IQL | BC:
        torch.manual_seed(self._options.seed)  # so each is what it would be in a run of its own
        return (IQL if algorithm == "iql" else BC)(self._spaces, self._options, self._device, self._share)

    def _buffers(self) -> dict[str, Tensor]:
        return {name: buffer for one in self._algorithms.values() for name, buffer in one.state().items()}

    def _update(self, batch: Batch) -> dict[str, Tensor]:
        figures, *baselines = (one.update(batch, self._step) for one in self._algorithms.values())
        return figures | {"bc_loss": baselines[0]["policy_loss"]} if baselines else figures

    def _batch(self, step: int) -> Batch:
        """This rank's part of a batch that depends on the seed and the step alone."""
        random = np.random.default_rng([self._options.seed, step])
        drawn = random.integers(len(self._data.rewards), size=self._options.batch)
        rows = torch.from_numpy(drawn[self._rank :: self._size]).to(self._device)
        return Batch(*(column.index_select(0, rows) for column in self._data))
