"""A whole run, synchronous and then asynchronous on the same workers. All is real but the arithmetic."""

import asyncio
import collections
import functools
import heapq
import itertools
import time
from typing import Any, NamedTuple

import numpy as np

import shoal
from benchmarks.outcomes import Outcome
from benchmarks.rollouts import plan
from shoal import rollouts, weights

WEIGHT_BYTES = 4 << 20
PLAYERS = 2
PROMPT, TOOL_OUTPUT = list(range(1000, 1128)), list(range(2000, 2016))

Rows = list[dict[str, Any]]


class Model:
    def __init__(self) -> None:
        self.table = np.zeros(WEIGHT_BYTES // 8, np.int64)  # its last element counts the steps

    def weights(self) -> weights.Weights:
        return {"table": self.table}


class Sampler(Model, rollouts.Sampler):
    def __init__(self, pace: float) -> None:
        super().__init__()
        self._pace, self._free, self._by_age = pace, plan.SLOTS, False
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []  # a heap
        self._arrivals = itertools.count()

    def start_oldest_first(self, by_age: bool) -> None:
        """As the transformers sampler does. Otherwise requests start in order of arrival, as in vLLM."""
        self._by_age = by_age

    async def generate(
        self, requests: list[rollouts.Request], cohort: str | None = None
    ) -> list[rollouts.Completion]:
        [request] = requests
        count = request.max_tokens
        if self._free:
            self._free -= 1
        else:
            slot = asyncio.Future[None]()
            heapq.heappush(self._waiting, (request.began if self._by_age else 0, next(self._arrivals), slot))
            await slot
        version = int(self.table[-1])  # the oldest of the turn, as the weights themselves tell it
        await asyncio.sleep(count * plan.SECONDS_A_TOKEN * self._pace)
        if self._waiting:
            heapq.heappop(self._waiting)[-1].set_result(None)
        else:
            self._free += 1
        return [rollouts.Completion([3000] * count, [-0.5] * count, [version] * count, False)]


class Tool:
    def __init__(self, pace: float) -> None:
        self._pace = pace

    async def run(self) -> list[int]:
        await asyncio.sleep(plan.TOOL_SECONDS * self._pace)
        return TOOL_OUTPUT


class Player:
    def __init__(
        self, samplers: shoal.Pool[Sampler], tools: shoal.Pool[Tool], queue: shoal.Queue[Any]
    ) -> None:
        self._policy = rollouts.Policy(samplers, max_new_tokens=2 * plan.LONGEST)
        self._tool, self._queue = tools.call(Tool.run), queue

    async def play(self, number: int, lengths: list[int]) -> int:
        async def episode(chat: rollouts.Chat) -> float:
            prompt, left = PROMPT, lengths[chat.copy]
            while True:
                turn = await chat.complete(prompt, min(left, plan.TURN_TOKENS))
                if not (left := left - len(turn.tokens)):
                    return 1.0
                prompt = prompt + turn.tokens + await self._tool()

        await self._queue.put((number, await self._policy.play(episode, len(lengths), seed=number)))
        return number


class Batcher:
    """Makes arrays of each group as it comes, and gives those that a step names."""

    def __init__(self, queue: shoal.Queue[Any]) -> None:
        self._queue = queue
        self._groups: dict[int, asyncio.Future[Rows]] = collections.defaultdict(asyncio.Future)

    async def fill(self) -> None:
        while taken := await self._queue.take(1):
            [(number, episodes)] = taken
            self._groups[number].set_result([_row(episode) for episode in episodes])

    async def batch(self, numbers: list[int]) -> Rows:
        rows = [row for number in numbers for row in await self._groups[number]]
        for number in numbers:
            del self._groups[number]
        return rows


def _row(episode: rollouts.Episode) -> dict[str, Any]:
    [trace] = episode.traces
    columns = {"tokens": np.array(trace.tokens), "mask": np.array(trace.mask)}
    return columns | {"log_probs": np.array(trace.log_probs), "oldest": episode.versions[0]}


class Trainer(Model):
    def step(self, rows: Rows, seconds_a_token: float) -> tuple[list[int], int]:
        """Gives the lengths that it trained on, and the most steps that their weights lacked."""
        lengths = [int(np.count_nonzero(row["mask"])) for row in rows]
        time.sleep(sum(lengths) * seconds_a_token)
        staleness = int(self.table[-1]) - min(row["oldest"] for row in rows)
        self.table[-1] += 1
        return lengths, staleness


class Run(NamedTuple):
    seconds: float
    spans: list[float]  # from the start of each step to the end of the last
    trained: list[list[int]]  # each group's lengths, in order
    staleness: int


class Workers:
    def __init__(self, cluster: shoal.Cluster, pace: float) -> None:
        queue = cluster.queue("groups")
        samplers = cluster.spawn(Sampler, plan.SAMPLERS)(pace).ready().pool()
        tools = cluster.spawn(Tool, 2)(pace).ready().pool()
        limited, free = (cluster.spawn(Player, PLAYERS)(samplers, tools, queue).ready() for _ in range(2))
        # Twice the slots in all, which keeps them full while tools run. `shoal grpo` sets no limit.
        self._players = {False: limited.pool(limit=2 * plan.GROUPS // PLAYERS), True: free.pool()}
        self._order = samplers.all(Sampler.start_oldest_first)
        self._batcher = cluster.spawn(Batcher)(queue).ready()
        self._batcher.one(Batcher.fill)()
        self._trainers = cluster.spawn(Trainer, 2)()
        self._channel = weights.connect(self._trainers, Trainer.weights, samplers, Sampler.weights)
        for by_age in self._players:  # for first imports
            self.run([[plan.TURN_TOKENS + 1] * plan.COPIES] * 2 * plan.GROUPS, 0, 1, by_age)

    def run(self, groups: list[list[int]], seconds_a_token: float, staleness: int, by_age: bool) -> Run:
        self._order(by_age).result()
        play = self._players[by_age].call(Player.play)
        schedule, waiting = rollouts.Schedule[int](plan.GROUPS, staleness), enumerate(groups)
        make_batch, step = self._batcher.one(Batcher.batch), self._trainers.all(Trainer.step)
        began, starts, trained, oldest = time.perf_counter(), [], [], 0
        while len(trained) < len(groups):
            for group in itertools.islice(waiting, schedule.room):
                schedule.start(functools.partial(play, *group))
            batch = make_batch(schedule.take())
            starts.append(time.perf_counter())
            stepped = step(shoal.after(batch), seconds_a_token)
            self._channel.push().result()
            schedule.advance()
            lengths, lacked = stepped.result()[0]
            trained += [lengths[at : at + plan.COPIES] for at in range(0, len(lengths), plan.COPIES)]
            oldest = max(oldest, lacked)
        ended = time.perf_counter()
        if sorted(trained) != sorted(groups):
            raise ValueError("the trainers did not get each group once")
        return Run(ended - began, [ended - start for start in starts], trained, oldest)


def measure(tail: str) -> Outcome:
    work = plan.Plan(tail)
    with shoal.start() as cluster:
        run = functools.partial(Workers(cluster, 1).run, work.groups, work.training_seconds_a_token)
        lockstep = run(0, False)
        overlapped = [run(plan.STALENESS, by_age) for by_age in (False, True)]
    values = [lockstep.seconds, 100 * (lockstep.seconds / work.least_seconds(0) - 1)]
    for one in overlapped:
        values += [one.seconds / lockstep.seconds, *_figures(one, work, 1)]
    return Outcome("ok", values=values)


def measure_slowly(tail: str) -> Outcome:
    """Shoal's own time then counts for less, as it does beside real engines."""
    work = plan.Plan(tail)
    with shoal.start() as cluster:
        seconds_a_token = work.training_seconds_a_token * plan.SLOW
        run = Workers(cluster, plan.SLOW).run(work.groups, seconds_a_token, plan.STALENESS, True)
    return Outcome("ok", values=_figures(run, work, plan.SLOW))


def _figures(run: Run, work: plan.Plan, pace: float) -> list[float]:
    def idle_from(step: int) -> float:
        tokens = sum(map(sum, run.trained[step * plan.GROUPS :]))
        return 100 * (1 - tokens * work.training_seconds_a_token * pace / run.spans[step])

    # By the end all have been trained on. Until here, long groups could have been passed over.
    count = (plan.STEPS - plan.STALENESS) * plan.GROUPS
    return [
        run.seconds,
        100 * (run.seconds / pace / work.least_seconds(plan.STALENESS) - 1),
        idle_from(0),
        idle_from(plan.STALENESS),
        *(100 * plan.long_share(groups[:count]) for groups in (work.groups, run.trained)),
        run.staleness,
    ]
