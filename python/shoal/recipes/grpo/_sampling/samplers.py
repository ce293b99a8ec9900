"""The driver's side of the samplers' pool."""

import contextlib

import shoal
from shoal import rollouts, weights
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._training.trainer import Trainer


class Samplers:
    def __init__(
        self, pool: shoal.Pool[rollouts.Sampler], trainer: shoal.Mesh[Trainer], options: Options
    ) -> None:
        self.pool, self._options = pool, options
        self._channel = weights.connect(trainer, "weights", self.pool, "weights")

    def push(self) -> None:
        """The trainers' weights. They land between decode steps, while episodes go on."""
        if self._options.push:
            self._channel.push().result()

    def make_way(self) -> None:
        """For the trainers, if they need the same memory and the two never compute at once."""
        options = self._options
        if not options.staleness and (options.colocate or options.device == "cpu"):
            with contextlib.suppress(shoal.WorkerDied):  # the pool replaces it
                self.pool.all(rollouts.Sampler.rest)().result()
