"""`shoal offline` as a user runs it, with its driver, its workers and its logging."""

from collections.abc import Callable
from unittest import mock

import numpy as np

from benchmarks.offline.clock import Clock
from shoal.recipes import offline
from shoal.recipes._metrics import Metrics
from shoal.recipes.offline.policy import Policy


def train(options: offline.Options) -> tuple[Clock, dict[str, Callable[[np.ndarray], np.ndarray]]]:
    clock, add = Clock(with_workers=True), Metrics.add

    def add_on_the_clock(metrics: Metrics, step: int, figures: dict[str, float]) -> None:
        add(metrics, step, figures)
        if "policy_loss" in figures:
            clock.read(step)

    with mock.patch.object(Metrics, "add", add_on_the_clock):
        result = offline.train(options)
    return clock, {"": Policy.load(result.policy).act_on_each}
