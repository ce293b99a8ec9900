"""Checked, never run. Both checkers must accept it, and reject each line that is marked `ignore`."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, assert_type

import shoal
from shoal import Future, Mesh, weights

Batch = dict[str, list[float]]


@dataclass
class Scores:
    values: list[float]


class Policy:
    def __init__(self, model: str) -> None: ...

    def parameters(self) -> weights.Weights:
        raise NotImplementedError


class Trainer(Policy):
    def step(self, batch: Batch, lr: float) -> float:
        raise NotImplementedError

    def learn(self, scores: Scores, seed: int = 0) -> None: ...


class Sampler(Policy):
    def sample(self, prompts: list[str], temperature: float = 1.0) -> Batch:
        raise NotImplementedError

    async def score(self, batch: Batch) -> Scores:
        raise NotImplementedError

    async def load(self) -> int:
        raise NotImplementedError

    def words(self, prompt: str) -> Iterator[str]:
        yield prompt

    async def tokens(self, prompt: str) -> AsyncIterator[int]:
        yield 0


def main_loop() -> None:
    with shoal.start() as cluster:
        trainer = cluster.spawn(Trainer, {"dp": 2, "tp": 2})("gpt2")
        sampler = cluster.spawn(Sampler, 4)(model="gpt2")
        channel = weights.connect(trainer, Trainer.parameters, sampler, Sampler.parameters)

        rollouts = sampler.map(Sampler.sample)(["2+2="], temperature=0.7)
        losses = trainer.all(Trainer.step)(shoal.rows(rollouts, "dp"), lr=1e-6)

        assert_type(channel.push().result().version, int)
        assert_type(losses.result(), list[float])
        assert_type(sampler.all(Sampler.load)().result(), list[int])
        assert_type(next(iter(sampler.stream(Sampler.tokens)("2+2="))), int)
        assert_type(cluster.spawn("package.module:Class")(1, a=2), Mesh[Any])

        cluster.spawn(Trainer, 2)(7)  # type: ignore[arg-type]
        trainer.all(Trainer.step)({}, lr="fast")  # type: ignore[arg-type]
        trainer.one(Sampler.sample)  # type: ignore[arg-type]
        trainer.all(Trainer.stepp)  # type: ignore[attr-defined]
        weights.connect(trainer, Trainer.step, sampler, "parameters")  # type: ignore[arg-type]


def rows_and_markers(trainer: Mesh[Trainer], sampler: Mesh[Sampler], rollouts: Future[Batch]) -> None:
    scores = sampler.map(Sampler.score, shoal.Layout.of(sampler, "rank"))(rollouts)
    assert_type(scores, Future[Scores])
    assert_type(sampler.map(Sampler.sample)(shoal.rows(["a"], uneven="pad", cost=[1])), Future[Batch])
    assert_type(sampler.map(Sampler.score)(shoal.rows(rollouts, together=8)), Future[Scores])
    assert_type(shoal.rows(scores), Scores)
    assert_type(shoal.after(scores), Scores)
    assert_type(shoal.whole([0.5]), list[float])

    trainer.all(Trainer.learn)(shoal.rows(scores, "dp"), shoal.each([1, 2, 3, 4]))
    trainer.all(Trainer.learn)(shoal.rows(Scores([1.0]), "dp"))
    trainer.one(Trainer.learn, "dp")(shoal.after(scores))
    shoal.register_batch(Scores, lambda scores: scores.values, Scores)

    sampler.map(Sampler.score)(scores)  # type: ignore[arg-type]
    sampler.map(Sampler.sample)(["a"], heat=1.0)  # type: ignore[call-arg]
    trainer.all(Trainer.learn)(scores)  # type: ignore[arg-type]
    trainer.all(Trainer.learn)(shoal.after(rollouts))  # type: ignore[arg-type]
    trainer.all(Trainer.learn)(Scores([]), shoal.each(["a"]))  # type: ignore[arg-type]
    shoal.rows(scores, uneven="drop")  # type: ignore[call-overload]


def slices_and_names(trainer: Mesh[Trainer], sampler: Mesh[Sampler]) -> Mesh[Policy]:
    assert_type(trainer.slice(dp=0)[:1].ready(), Mesh[Trainer])
    assert_type(trainer.all("step")(1, 2).result(), list[Any])
    assert_type(next(shoal.as_completed([sampler.one(Sampler.load)()])), Future[int])
    assert_type(list(sampler.stream(Sampler.words)("a")), list[str])
    assert_type(shoal.context().padding, int)
    assert_type(shoal.torch_group([trainer[0], sampler]).get().rank(), int)

    sampler.stream(Sampler.words)(7)  # type: ignore[arg-type]
    shoal.strat()  # type: ignore[attr-defined]
    return trainer


async def awaiting(sampler: Mesh[Sampler]) -> None:
    assert_type(await sampler.one(Sampler.load)(), int)
    assert_type(await sampler.map(Sampler.sample)(["a"]), Batch)
    async for token in sampler.stream(Sampler.tokens)("a"):
        assert_type(token, int)
    async for word in sampler.stream(Sampler.words)("a"):
        assert_type(word, str)


async def pools_and_queues(cluster: shoal.Cluster, sampler: Mesh[Sampler]) -> None:
    pool = (await sampler.ready_async()).pool(limit=8)
    assert_type(pool, shoal.Pool[Sampler])
    assert_type(await pool.call(Sampler.sample, key=7, deadline=1)(["a"]), Batch)
    assert_type(await pool.call(Sampler.load)(), int)
    assert_type(await pool.all(Sampler.load)(), list[int])
    assert_type(list(pool.stream(Sampler.tokens)("a")), list[int])
    queue: shoal.Queue[Batch] = cluster.queue("batches")
    assert_type(await queue.take(2), list[Batch])

    pool.call(Sampler.sample)(7)  # type: ignore[arg-type]
    queue.put("a")  # type: ignore[arg-type]
