"""The driver's side of the reward mesh: a hang or a crash there costs one completion, and is reported."""

import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import shoal
from shoal.recipes import BadInput
from shoal.recipes._console import warn
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._problem import Problem
from shoal.recipes.grpo._reward import Completion, Failure, Reward, RewardResult
from shoal.recipes.grpo._rollouts import Rollouts

_TIME_TO_START = 10  # time-outs that a worker's first call gets, in which it may load a model
_FAILURES_IN_A_ROW = 16  # after which the reward is suspected of being broken
_TIMEOUTS_FROM_THE_START = 3
_BLIND_BATCHES = 5  # in a row, with no reward at all
_PAUSES = 1, 4  # seconds between the tries of a suspected reward


@dataclass
class Scores:
    rewards: NDArray[np.float64]  # [prompt, completion]; the weighted sum, and NaN where it failed
    failures: dict[tuple[int, int], str] = field(default_factory=dict)  # their causes
    retried: list[str] = field(default_factory=list)  # why groups were scored again, one completion at a time
    floor: float = 0.0  # what a failure counts as in `mean`, so that failing on hard cases cannot raise it
    mean: float = np.nan
    means: dict[str, float] = field(default_factory=dict)  # of each reward, if there are several


class RewardPool:
    def __init__(self, mesh: shoal.Mesh[Reward], options: Options) -> None:
        self._mesh, self._options = mesh, options
        self._unstarted = set(range(options.reward_workers))  # those whose process has answered no call
        self._scored: tuple[Problem, list[Completion]] | None = None  # the last that the reward took
        self._failures_in_a_row = self._timeouts = self._blind_batches = 0
        self._lowest = np.zeros(1 + len(options.rewards))  # of the sum and of each reward so far, at most 0

    def score(self, problems: list[Problem], rollouts: Rollouts) -> Scores:
        scores = Scores(np.full(rollouts.lengths.shape, np.nan))
        parts = np.full((*scores.rewards.shape, len(self._options.rewards)), np.nan)
        waiting = deque((row, list(range(len(texts)))) for row, texts in enumerate(rollouts.texts))
        # One call for each worker at a time, so that a death takes no other call with it.
        idle = list(range(self._options.reward_workers))
        running: dict[shoal.Future[RewardResult], tuple[int, int, list[int]]] = {}
        try:
            while waiting or running:
                while waiting and idle:
                    rank, (row, copies) = idle.pop(), waiting.popleft()
                    completions = [_completion(rollouts, row, copy) for copy in copies]
                    running[self._call(rank, problems[row], completions)] = rank, row, copies
                call = next(shoal.as_completed(list(running)))
                rank, row, copies = running.pop(call)
                result = self._result_of(call, rank)
                idle.append(rank)

                if isinstance(result, Failure) and len(copies) > 1:
                    scores.retried.append(result.cause)
                    waiting.extendleft((row, [copy]) for copy in copies)
                    continue
                values = [result] if isinstance(result, Failure) else result
                for copy, value in zip(copies, values, strict=True):
                    if isinstance(value, Failure):
                        scores.failures[row, copy] = value.cause
                        self._failures_in_a_row += 1
                    else:
                        parts[row, copy], self._failures_in_a_row = value, 0
                        self._scored = problems[row], [_completion(rollouts, row, copy)]
                self._stop_if_broken(scores, rank)
        finally:
            for call in running:
                call.cancel()
        self._add_up(scores, parts)
        self._stop_if_blind(scores)
        return scores

    def sources(self) -> dict[str, str]:
        return self._mesh[0].one(Reward.sources)().result()

    def _call(self, rank: int, problem: Problem, completions: list[Completion]) -> shoal.Future[RewardResult]:
        seconds = self._options.reward_timeout * (_TIME_TO_START if rank in self._unstarted else 1)
        return self._mesh[rank].with_deadline(seconds).one(Reward.score)(problem, completions)

    def _result_of(
        self, call: shoal.Future[RewardResult], rank: int, *, warms_up: bool = True
    ) -> RewardResult:
        try:
            result = call.result()
        except shoal.WorkerDied as death:
            self._mesh[rank].restart()
            self._unstarted.add(rank)
            if warms_up and self._scored:  # or the completion that hung would get the time to start
                self._try_again(rank)
            if "overrunning its deadline" not in str(death):
                return Failure(str(death))
            self._timeouts += 1
            return Failure(f"{death}\nIf it is only slow, raise --reward-timeout")
        self._unstarted.discard(rank)
        return result

    def _try_again(self, rank: int) -> Failure | None:
        """How the reward now fails on what it has scored before."""
        assert self._scored
        result = self._result_of(self._call(rank, *self._scored), rank, warms_up=False)
        value = result if isinstance(result, Failure) else result[0]
        return value if isinstance(value, Failure) else None

    def _stop_if_broken(self, scores: Scores, rank: int) -> None:
        is_suspect = self._failures_in_a_row >= min(_FAILURES_IN_A_ROW, scores.rewards.size)
        name = self._name()
        if not self._scored and (is_suspect or self._timeouts >= _TIMEOUTS_FROM_THE_START):
            cause = " ".join(next(iter(scores.failures.values())).split())
            raise BadInput(f"{name} failed on each of the first {len(scores.failures)} completions: {cause}")
        if not is_suspect:
            return
        pauses = list(_PAUSES)
        while failure := self._try_again(rank):  # is it these completions, or has it stopped working?
            if not pauses:
                raise shoal.Error(
                    f"{name} has stopped working, even on what it scored before: {failure.cause}"
                )
            warn(f"Even what {name} scored before now fails. Trying again in {pauses[0]} s")
            time.sleep(pauses.pop(0))
        self._failures_in_a_row = 0

    def _stop_if_blind(self, scores: Scores) -> None:
        self._blind_batches = self._blind_batches + 1 if len(scores.failures) == scores.rewards.size else 0
        if self._blind_batches >= _BLIND_BATCHES:
            cause = next(iter(scores.failures.values()))
            raise shoal.Error(f"{self._name()} failed on all of {_BLIND_BATCHES} batches in a row: {cause}")

    def _add_up(self, scores: Scores, parts: NDArray[np.float64]) -> None:
        """A part of NaN is of a failure, or of a reward that does not apply."""
        failed = np.isnan(parts).all(axis=2)
        scores.rewards = np.where(failed, np.nan, np.nansum(parts * self._options.reward_weights, axis=2))
        table = np.dstack([scores.rewards, parts]).reshape(failed.size, -1)
        self._lowest = np.fmin(self._lowest, np.fmin.reduce(table))
        table[failed.flatten()] = self._lowest
        scores.floor, scores.mean = float(self._lowest[0]), float(table[:, 0].mean())
        if len(names := self._options.reward_names) > 1:
            columns = zip(names, table[:, 1:].T, strict=True)
            scores.means = {name: float(np.nanmean(one)) for name, one in columns if not np.isnan(one).all()}

    def _name(self) -> str:
        return f"the reward {' + '.join(self._options.rewards)}"


def _completion(rollouts: Rollouts, row: int, copy: int) -> Completion:
    tokens = rollouts.tokens[row, copy, : rollouts.lengths[row, copy]].tolist()
    return Completion(rollouts.texts[row][copy], tokens, bool(rollouts.truncated[row, copy]))
