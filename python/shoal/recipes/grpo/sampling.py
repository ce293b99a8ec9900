"""The driver's side of the sampler mesh: running ahead of the trainers, and outliving a sampler's death."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

import shoal
from shoal import weights
from shoal.recipes.grpo.progress import warn
from shoal.recipes.grpo.prompt_file import Problem
from shoal.recipes.grpo.rollouts import Rollouts
from shoal.recipes.grpo.sampler import Sampler
from shoal.recipes.grpo.trainer import Trainer

T = TypeVar("T")

_MOST_DEATHS = 3  # in one call; more means that the call itself kills them


class Samplers:
    def __init__(self, mesh: shoal.Mesh[Sampler], trainer: shoal.Mesh[Trainer]) -> None:
        self._mesh = mesh
        self._channel = weights.connect(trainer, "weights", mesh, "weights", after="pushed")
        self.restarts = 0

    def sample(
        self, batches: Iterator[tuple[int, list[Problem]]], ahead: int
    ) -> Iterator[tuple[int, list[Problem], Rollouts]]:
        """Each step's rollouts. The calls for the next `ahead` steps are queued before one is given out.

        A push takes its turn among those calls, so a sample lacks the updates of at most `ahead` steps.
        """

        def call(step: int, problems: list[Problem]) -> shoal.Future[Rollouts]:
            return self._mesh.map(Sampler.sample)([problem.prompt for problem in problems], step)

        queued: deque[tuple[int, list[Problem], shoal.Future[Rollouts]]] = deque()
        while True:
            queued.extend(
                (*batch, call(*batch)) for batch in itertools.islice(batches, ahead + 1 - len(queued))
            )
            if not queued:
                return
            step, problems, future = queued.popleft()
            yield step, problems, self._surviving(functools.partial(call, step, problems), future)

    def answer(self, problems: list[Problem]) -> Rollouts:
        prompts = [problem.prompt for problem in problems]
        return self._surviving(lambda: self._mesh.map(Sampler.answer)(prompts))

    def push(self) -> None:
        self._surviving(self._channel.push)

    def _surviving(self, call: Callable[[], shoal.Future[T]], made: shoal.Future[T] | None = None) -> T:
        for _ in range(_MOST_DEATHS):
            try:
                return (made or call()).result()
            except shoal.WorkerDied as death:
                if dead := [worker.rank for worker in self._mesh.status() if worker.phase == "dead"]:
                    warn(f"{death}\nRestarting it, and going on.")
                    self._mesh[dead].restart()  # it catches up on the weights before it serves
                    self.restarts += len(dead)
                elif made is None:  # a trainer's; an older call may just have met a death that is mended
                    raise
                made = None
        return call().result()
