"""The learner mesh's actor: one data-parallel replica, which holds all the data."""

import math
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import shoal
from shoal.recipes._process_group import init_process_group
from shoal.recipes.offline._algorithms import BC, IQL, Batch
from shoal.recipes.offline._options import Options
from shoal.recipes.offline._spaces import Array, Spaces


class Learner:
    def __init__(self, transitions: dict[str, Array], spaces: Spaces, options: Options) -> None:
        # Adam's averages for units that never fire decay into denormal numbers, on which CPUs crawl.
        torch.set_flush_denormal(True)
        self._options, self._device = options, torch.device(options.device)
        self._rank, self._size = shoal.context().rank, shoal.context().size
        if self._size > 1:
            init_process_group("nccl" if options.device == "cuda" else "gloo")
        self._data = Batch(*(torch.from_numpy(transitions[name]).to(self._device) for name in Batch._fields))
        self._share = len(range(self._rank, options.batch, self._size)) / options.batch
        torch.manual_seed(options.seed)
        self._algorithm = (IQL if options.algo == "iql" else BC)(spaces, options, self._device, self._share)
        self._step = 0
        if self._size > 1:  # the same seed may round differently on another host's CPU
            for buffer in self._algorithm.state().values():
                dist.broadcast(buffer, 0)

    def train(self, until: int) -> dict[str, float]:
        """Updates up to that step. Every rank returns the means over these updates' whole batches."""
        start, count = time.perf_counter(), until - self._step
        sums = torch.zeros((), device=self._device)
        while self._step < until:
            self._step += 1
            figures = self._algorithm.update(self._batch(self._step), self._step)
            sums = sums + torch.stack(list(figures.values())).detach()
        sums *= self._share / count
        if self._size > 1:
            dist.all_reduce(sums)
        means = dict(zip(figures, sums.tolist(), strict=True))
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise shoal.Error(f"{name} is {mean} by step {until}. Try a lower --lr or --reward-scale")
        return means | {"updates_per_second": count / (time.perf_counter() - start)}

    def weights(self) -> dict[str, Tensor]:
        return self._algorithm.policy.state_dict()

    def state(self) -> tuple[int, dict[str, Tensor]]:
        """The step, and all that later steps depend on. It is the same on every rank."""
        return self._step, {name: buffer.cpu() for name, buffer in self._algorithm.state().items()}

    def restore(self, step: int, state: dict[str, Tensor]) -> None:
        self._step = step
        for name, buffer in self._algorithm.state().items():
            buffer.copy_(state[name])

    def __shoal_shutdown__(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def _batch(self, step: int) -> Batch:
        """This rank's part of a batch that depends on the seed and the step alone."""
        random = np.random.default_rng([self._options.seed, step])
        drawn = random.integers(len(self._data.rewards), size=self._options.batch)
        rows = torch.from_numpy(drawn[self._rank :: self._size]).to(self._device)
        return Batch(*(column.index_select(0, rows) for column in self._data))
