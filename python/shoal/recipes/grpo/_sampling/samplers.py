"""The driver's side of the samplers' pool."""

import contextlib

import shoal
from shoal import rollouts, weights
from shoal.recipes.grpo._deaths import raise_if_dead
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._training.trainer import Trainer

_SECONDS_BETWEEN_CHECKS = 2.0


class Samplers:
    def __init__(
        self, pool: shoal.Pool[rollouts.Sampler], trainer: shoal.Mesh[Trainer], options: Options
    ) -> None:
        self.pool, self._trainer, self._options = pool, trainer, options
        self._channel = weights.connect(trainer, "weights", self.pool, "weights")

    def push(self) -> None:
        """The trainers' weights. They land between decode steps, while episodes go on."""
        if self._options.push:
            self._channel.push().result()

    def make_way(self) -> None:
        """For the trainers, if they need the same memory and the two never compute at once."""
        options = self._options
        if options.staleness or not (options.colocate or options.device == "cpu"):
            return
        resting = self.pool.all(rollouts.Sampler.rest)()
        try:
            while not _has_ended(resting):
                raise_if_dead(self._trainer)
        finally:
            resting.cancel()


def _has_ended(call: shoal.Future[list[None]]) -> bool:
    try:
        with contextlib.suppress(shoal.WorkerDied):  # the pool replaces it
            call.result(_SECONDS_BETWEEN_CHECKS)
    except shoal.WaitTimeout:
        return False
    return True
