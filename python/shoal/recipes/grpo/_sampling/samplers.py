"""The driver's side of the sampler mesh: running ahead of the trainers, and outliving a sampler's death."""

import functools
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

import shoal
from shoal import weights
from shoal.recipes._console import warn
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rollouts import Rollouts
from shoal.recipes.grpo._sampling.sampler import Sampler
from shoal.recipes.grpo._training.trainer import Trainer

T = TypeVar("T")

_MOST_DEATHS = 3  # in one call; more means that the call itself kills them


class Samplers:
    def __init__(self, mesh: shoal.Mesh[Sampler], trainer: shoal.Mesh[Trainer], options: Options) -> None:
        self._mesh, self._options = mesh, options
        self._channel = weights.connect(trainer, "weights", mesh, "weights", after="pushed")
        self._queued: deque[tuple[int, list[Problem], shoal.Future[Rollouts]]] = deque()
        self._pushed = 0  # the last step whose weights they have
        self.restarts = 0

    def sample(
        self, batches: Iterator[tuple[int, list[Problem]]]
    ) -> Iterator[tuple[int, list[Problem], Rollouts]]:
        """Each step's rollouts. Later steps are queued as far ahead as the samplers' weights allow."""
        asked = self._pushed
        while True:
            room = self._pushed + 1 + self._options.staleness - asked
            for step, problems in itertools.islice(batches, room):
                self._queued.append((step, problems, self._ask(step, problems)))
                asked = step
            if not self._queued:
                return
            step, problems, future = self._queued.popleft()
            yield step, problems, self._surviving(functools.partial(self._ask, step, problems), future)

    def sample_more(self, step: int, attempt: int, problems: list[Problem]) -> Rollouts:
        """Further rollouts for the step that was yielded last. Attempts count from 1."""
        return self._surviving(functools.partial(self._ask, f"{step}.{attempt}", problems))

    def answer(self, problems: list[Problem]) -> Rollouts:
        prompts = [list(problem.tokens) for problem in problems]
        return self._surviving(lambda: self._mesh.map(Sampler.answer, "dp")(prompts))

    def are_free(self) -> bool:
        """Whether they have nothing left to do, once the next step's rollouts are there."""
        calls = [call for _, _, call in self._queued]
        list(shoal.as_completed(calls[:1]))
        return all(call.done() for call in calls)

    def push(self, step: int) -> None:
        """Give them the weights that the trainers have after `step`, unless they have those."""
        if step > self._pushed and self._options.push:
            # Behind those calls a push would hold the trainers, who could then write no checkpoint.
            list(shoal.as_completed([call for _, _, call in self._queued]))
            self._surviving(self._channel.push)
        self._pushed = step

    def _ask(self, step: int | str, problems: list[Problem]) -> shoal.Future[Rollouts]:
        # A prompt's random numbers don't depend on its rank, so neither does the run on the mesh's size.
        rng = random.Random(f"{self._options.seed} {step}")
        requests = [(list(problem.tokens), rng.getrandbits(62)) for problem in problems]
        return self._mesh.map(Sampler.sample, "dp")(requests)

    def _surviving(self, call: Callable[[], shoal.Future[T]], made: shoal.Future[T] | None = None) -> T:
        for _ in range(_MOST_DEATHS):
            try:
                return (made or call()).result()
            except shoal.WorkerDied as death:
                if dead := [worker.rank for worker in self._mesh.status() if worker.phase == "dead"]:
                    warn(f"{death}\nRestarting it, and going on.")
                    # Tensor-parallel ranks share one process group, which cannot take in a newcomer.
                    ended = self._mesh if self._options.tensor_parallel > 1 else self._mesh[dead]
                    ended.restart()  # it catches up on the weights before it serves
                    self.restarts += len(dead)
                elif made is None:  # a trainer's; an older call may just have met a death that is mended
                    raise
                made = None
        return call().result()
