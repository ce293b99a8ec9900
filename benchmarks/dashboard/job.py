"""A run shaped like RL, with a straggler among its samplers. Its work is sleep, so its CPU time is Shoal's.

python -m benchmarks.dashboard.job [WORKERS [STEPS_LOGGED]]
"""

import itertools
import random
import sys
import time

import numpy as np

import shoal
from shoal import weights

STRAGGLER = 2
FIGURES = 30


def work(seconds: float) -> None:
    time.sleep(seconds * random.uniform(0.85, 1.15))


class Model:
    def __init__(self) -> None:
        self.layer = np.ones(1 << 20, "float32")

    def weights(self) -> dict[str, np.ndarray]:
        return {"layer": self.layer}


class Sampler(Model):
    def generate(self, step: int) -> np.ndarray:
        began = time.monotonic()
        with shoal.span("prefill"):
            work(0.25)
        with shoal.span("decode"):
            work(1.9 if shoal.context().rank == STRAGGLER else 0.6)
        if shoal.context().rank == STRAGGLER:
            print(f"step {step}: 64 sequences, {32768 / (time.monotonic() - began):,.0f} tokens/s")
        return np.zeros((64, 512), "int32")


class Reward:
    def score(self, rollouts: list[np.ndarray]) -> float:
        work(0.5)
        return random.random()


class Trainer(Model):
    def train(self, rollouts: list[np.ndarray], scores: list[float]) -> None:
        for part, seconds in {"forward": 0.5, "backward": 0.7, "optimizer": 0.15}.items():
            with shoal.span(part):
                work(seconds)


def log(step: int) -> None:
    shoal.log(step, **{f"figure_{index}": random.random() for index in range(FIGURES)})


def main(workers: int = 8, steps_logged: int = 0) -> None:
    """With `steps_logged`, it goes on from a run that has logged that many."""
    with shoal.start(name="grpo") as cluster:
        for step in range(steps_logged):
            log(step)
        sampler = cluster.spawn(Sampler, workers // 2, preload=["numpy"])()
        reward = cluster.spawn(Reward, workers // 4, preload=["numpy"])()
        trainer = cluster.spawn(Trainer, workers // 4, preload=["numpy"])()
        channel = weights.connect(trainer, Model.weights, sampler, Model.weights)
        print("connected", flush=True)
        for step in itertools.count(steps_logged):
            rollouts = list(sampler.all(Sampler.generate)(step).result())
            scores = list(reward.all(Reward.score)(rollouts).result())
            trainer.all(Trainer.train)(rollouts, scores)
            channel.push().result()
            if steps_logged:
                log(step)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
