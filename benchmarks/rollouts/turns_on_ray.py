"""The same loop on Ray's async actors, as lean as it can be: no failover, no limits, and plain values."""

import asyncio
import gc
from typing import Any

import ray
from ray.util.queue import Queue

from benchmarks.outcomes import Outcome
from benchmarks.rollouts import turns
from benchmarks.systems import ray_actors
from shoal import rollouts

OPTIONS = {"num_cpus": 1, "enable_task_events": False, "max_concurrency": turns.GROUPS * turns.COPIES}


class Sampler:
    async def generate(self, prompt: list[int], max_tokens: int, seed: int) -> list[Any]:
        return await turns.sample(turns.REPLY)


class Player:
    def __init__(self, samplers: list[Any], tools: list[Any], queue: Queue) -> None:
        self._generate = [sampler.generate.remote for sampler in samplers]
        self._tools, self._queue = [tool.run.remote for tool in tools], queue

    async def play(self, number: int) -> None:
        episodes = await asyncio.gather(*(self._episode(number, copy) for copy in range(turns.COPIES)))
        await self._queue.put_async(episodes)

    async def _episode(self, number: int, copy: int) -> rollouts.Episode:
        generate, tool = (
            self._generate[number // turns.MEMBERS % turns.MEMBERS],
            self._tools[copy % turns.MEMBERS],
        )
        trace, prompt = rollouts.Trace(), turns.PROMPT
        for turn in range(turns.TURNS):
            trace.extend(prompt, completion := rollouts.Completion(*await generate(prompt, 1024, number)))
            prompt = prompt + completion.tokens + await tool(turn)
        return rollouts.Episode([trace], reward=1.0, turns=turns.TURNS)


class Taker:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def take(self, count: int) -> int:
        return turns.count_turns(self._queue.get_nowait_batch(count))


def _frozen(actor: Any) -> Any:
    """Spares its garbage collector all that it has imported, as Shoal's fork server does for its workers."""
    ray.get(actor.__ray_call__.remote(lambda _: gc.freeze()))
    return actor


def measure() -> Outcome:
    def spawn(actor: type, *arguments: Any) -> list[Any]:
        return [
            _frozen(ray.remote(actor).options(**OPTIONS).remote(*arguments)) for _ in range(turns.MEMBERS)
        ]

    ray_actors.start(3 * turns.MEMBERS + 2)
    try:
        queue = Queue(actor_options=OPTIONS)
        _frozen(queue.actor)
        players = spawn(Player, spawn(Sampler), spawn(turns.Tool), queue)
        taker = _frozen(ray.remote(Taker).options(num_cpus=1, enable_task_events=False).remote(queue))

        def play(count: int) -> int:
            ray.get([players[number % turns.MEMBERS].play.remote(number) for number in range(count)])
            return ray.get(taker.take.remote(count))

        return turns.measure(play)
    finally:
        ray.shutdown()
