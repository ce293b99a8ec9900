"""The driver's side of the reward mesh: a hang or a crash there costs one completion, and is reported."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import shoal
from shoal.recipes import BadInput
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._prompt_file import Problem
from shoal.recipes.grpo._reward import Failure, Reward
from shoal.recipes.grpo._rollouts import Rollouts

_FAILURES_FROM_THE_START = 16  # with no success, after which the function counts as broken

_Verdict = list[float | Failure] | Failure


@dataclass
class Scores:
    rewards: NDArray[np.float64]  # [prompt, completion]; NaN where it failed
    failures: dict[tuple[int, int], str] = field(default_factory=dict)  # their causes
    retried: list[str] = field(default_factory=list)  # why groups were scored again, one completion at a time

    @property
    def mean(self) -> float:
        """Of those that were scored."""
        return float(np.nanmean(self.rewards)) if len(self.failures) < self.rewards.size else np.nan


class Judge:
    def __init__(self, mesh: shoal.Mesh[Reward], options: Options) -> None:
        self._workers = [mesh[rank] for rank in range(options.reward_workers)]
        self._options = options
        self._has_worked = False

    def score(self, problems: list[Problem], rollouts: Rollouts) -> Scores:
        scores = Scores(np.full(rollouts.lengths.shape, np.nan))
        waiting = deque((row, list(range(len(texts)))) for row, texts in enumerate(rollouts.texts))
        # One call for each worker at a time, so that a death takes no other call with it.
        idle = list(self._workers)
        running: dict[shoal.Future[_Verdict], tuple[shoal.Mesh[Reward], int, list[int]]] = {}
        while waiting or running:
            while waiting and idle:
                worker, (row, copies) = idle.pop(), waiting.popleft()
                running[self._call(worker, problems[row], rollouts, row, copies)] = worker, row, copies
            call = next(shoal.as_completed(list(running)))
            worker, row, copies = running.pop(call)
            verdict = self._verdict(call, worker)
            idle.append(worker)

            if isinstance(verdict, Failure) and len(copies) > 1:
                scores.retried.append(verdict.cause)
                waiting.extendleft((row, [copy]) for copy in copies)
                continue
            for copy, value in zip(
                copies, [verdict] if isinstance(verdict, Failure) else verdict, strict=True
            ):
                if isinstance(value, Failure):
                    scores.failures[row, copy] = value.cause
                else:
                    scores.rewards[row, copy], self._has_worked = value, True
            self._refuse_if_broken(scores)
        return scores

    def _call(
        self, worker: shoal.Mesh[Reward], problem: Problem, rollouts: Rollouts, row: int, copies: list[int]
    ) -> shoal.Future[_Verdict]:
        texts = [rollouts.texts[row][copy] for copy in copies]
        tokens = [rollouts.tokens[row, copy, : rollouts.lengths[row, copy]].tolist() for copy in copies]
        return worker.with_deadline(self._options.reward_timeout).one(Reward.score)(problem, texts, tokens)

    def _verdict(self, call: shoal.Future[_Verdict], worker: shoal.Mesh[Reward]) -> _Verdict:
        try:
            return call.result()
        except shoal.WorkerDied as death:
            worker.restart()
            return Failure(str(death))

    def _refuse_if_broken(self, scores: Scores) -> None:
        if not self._has_worked and len(scores.failures) >= min(
            _FAILURES_FROM_THE_START, scores.rewards.size
        ):
            cause = " ".join(next(iter(scores.failures.values())).split())
            raise BadInput(
                f"the reward {self._options.reward} failed on each of the first {len(scores.failures)} "
                f"completions: {cause}"
            )
