"""Asynchronous RL in one file: sampling never stops for the trainer, and nothing stops for a failure.

    samplers (a pool) --> finished episodes (a queue) --> trainer (a mesh)
      |     ^                                                |
      |     +------------------- weights --------------------+
      +--> tools (a pool)

In each turn of an episode a tool shows a digit, and the right reply is the digit after it. A table stands in
for the model, and sleeps for its arithmetic. Much goes wrong on purpose: tools hang and crash, a few episodes
are very long, and samplers come, go and are killed.
"""

import asyncio
import contextlib
import itertools
import os
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

import shoal
from shoal import weights

DIGITS = 10
STEPS = 40
BATCH = 8  # episodes in a step
MAX_AGE = 4  # versions by which a turn may be behind the weights that it trains


class Turn(NamedTuple):
    shown: int
    reply: int
    probability: float  # of that reply, when it was sampled
    version: int  # of the weights that sampled it


Episode = list[Turn]


def is_too_old(episode: Episode, version: int) -> bool:
    return version - episode[0].version > MAX_AGE


class Tool:
    def show_digit(self, seed: int) -> int:
        random = np.random.default_rng(seed)
        fate = random.choice(["answer", "hang", "crash"], p=[0.97, 0.02, 0.01])
        if fate == "crash":
            os._exit(1)
        time.sleep(1000 if fate == "hang" else 0.002)
        return int(random.integers(DIGITS))


class Model:
    def __init__(self) -> None:
        self.table = np.zeros((DIGITS, DIGITS))

    def weights(self) -> weights.Weights:
        return {"table": self.table}

    def predict(self, shown: int) -> npt.NDArray[np.float64]:
        scores = np.exp(self.table[shown])
        return np.asarray(scores / scores.sum())


class Sampler(Model):
    def __init__(self, tools: shoal.Pool[Tool], finished: shoal.Queue[Episode]) -> None:
        super().__init__()
        self.show_digit = tools.call(Tool.show_digit, deadline=0.1)
        self.finished = finished

    async def play(self, seed: int) -> None:
        """One episode. A sampler plays several at once, and pushes land between their turns."""
        random = np.random.default_rng(seed)
        episode: Episode = []
        for _ in range(min(60, int(2 + 2 * random.pareto(1.2)))):
            try:
                shown = await self.show_digit(int(random.integers(2**32)))
            except (shoal.DeadlineExceeded, shoal.WorkerDied):
                continue  # the pool replaces that tool, and no other call notices
            await asyncio.sleep(0.04)
            async with weights.reading() as version:
                probabilities = self.predict(shown)
            reply = int(random.choice(DIGITS, p=probabilities))
            episode.append(Turn(shown, reply, probabilities[reply], version))
            if is_too_old(episode, version):
                return  # the trainer would only drop it
        if episode:
            await self.finished.put(episode)  # which waits while the trainer is behind

    def pid(self) -> int:
        return os.getpid()


class Trainer(Model):
    def __init__(self, finished: shoal.Queue[Episode]) -> None:
        super().__init__()
        self.finished = finished

    def step(self, version: int) -> float:
        """A policy gradient, with capped importance weights. Returns the batch's mean reward."""
        batch: list[Episode] = []
        while missing := BATCH - len(batch):
            batch += [one for one in self.finished.take(missing).result() if not is_too_old(one, version)]

        turns = [turn for episode in batch for turn in episode]
        rewards = np.array([turn.reply == (turn.shown + 1) % DIGITS for turn in turns], float)
        gradient = np.zeros_like(self.table)
        for turn, advantage in zip(turns, rewards - rewards.mean(), strict=True):
            probabilities = self.predict(turn.shown)
            importance = min(2, probabilities[turn.reply] / turn.probability)
            gradient[turn.shown] += importance * advantage * (np.eye(DIGITS)[turn.reply] - probabilities)
        self.table += 1.5 * gradient
        time.sleep(0.05)
        return float(rewards.mean())


async def keep_playing(samplers: shoal.Pool[Sampler], seeds: Iterator[int]) -> None:
    for seed in seeds:
        with contextlib.suppress(shoal.WorkerDied):  # the episode is lost, and its sampler is replaced
            await samplers.call(Sampler.play)(seed)


async def train(cluster: shoal.Cluster) -> None:
    finished = cluster.queue("finished", items=BATCH)
    tools = cluster.spawn(Tool, 3, preload=["numpy"])().pool()
    samplers = cluster.spawn(Sampler, 2, preload=["numpy"])(tools, finished).pool(limit=8)
    trainer = cluster.spawn(Trainer)(finished)
    channel = await weights.connect_async(trainer, Trainer.weights, samplers, Sampler.weights)

    seeds = itertools.count()
    players = [asyncio.create_task(keep_playing(samplers, seeds)) for _ in range(3 * BATCH)]
    version, began, in_pushes = 0, time.monotonic(), 0.0
    for step in range(1, STEPS + 1):
        reward = await trainer.one(Trainer.step)(version)
        in_pushes -= time.monotonic()
        version = (await channel.push()).version
        in_pushes += time.monotonic()

        if step % 5 == 0:
            print(f"step {step}: reward {reward:.2f}, {len(samplers)} samplers")
        if step == 10:
            samplers.resize(3)  # the new one gets the weights before it plays
        elif step == 20:
            samplers.resize(2)  # the one that leaves finishes its episodes first
        elif step == 30:
            pids = await samplers.all(Sampler.pid)()
            os.kill(pids[0], signal.SIGKILL)

    seconds = time.monotonic() - began
    print(f"{seconds:.1f} s, of which {in_pushes / seconds:.1%} in pushes")
    for player in players:
        player.cancel()


if __name__ == "__main__":
    with shoal.start() as cluster:
        asyncio.run(train(cluster))
