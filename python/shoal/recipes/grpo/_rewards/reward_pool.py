"""The driver's side of the reward pool: a hang or a crash there costs one completion, and is reported."""

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import shoal
from shoal.recipes import BadInput
from shoal.recipes._console import warn
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.reward import Failure, Reward, Taker, Verdict
from shoal.recipes.grpo._rewards.reward_function import Completion, Group
from shoal.recipes.grpo._rewards.scores import Scores
from shoal.recipes.grpo._rollouts import Rollouts

_TIME_TO_START = 10  # time-outs that a worker's first call gets, in which it may load a model
_OPEN_CALLS = 64  # of async rewards, for each worker
_FAILURES_IN_A_ROW = 16  # after which the reward is suspected of being broken
_TIMEOUTS_FROM_THE_START = 3
_BLIND_BATCHES = 5  # in a row, with no reward at all
_PAUSES = 1, 4  # seconds between the tries of a suspected reward


class RewardPool:
    def __init__(self, mesh: shoal.Mesh[Reward], options: Options) -> None:
        self._options, self._name = options, f"the reward {' + '.join(options.rewards)}"
        pool = mesh.with_deadline(options.reward_timeout * _TIME_TO_START).pool()
        self.sources = mesh[0].one(Reward.sources)().result()
        methods = mesh[0].one(Reward.methods)().result()
        self._callers = [_Caller(pool, method, self._name, options) for method in methods]
        self._blind_batches = 0
        self._lowest = np.zeros(1 + len(options.rewards))  # of the sum and of each reward so far, at most 0

    def score(self, problems: list[Problem], rollouts: Rollouts, steps_done: int) -> Scores:
        groups = [Group(one, _completions(rollouts, row), steps_done) for row, one in enumerate(problems)]
        return self.score_groups(groups)

    def score_groups(self, groups: list[Group]) -> Scores:
        """They are of one size. With no reward, as under a teacher, every completion gets 0."""
        scores = Scores(np.zeros((len(groups), len(groups[0].completions))))
        if self._callers:
            parts = np.full((*scores.rewards.shape, len(self._options.rewards)), np.nan)
            for caller in self._callers:
                caller.fill(groups, scores, parts)
            self._add_up(scores, parts)
            self._stop_if_blind(scores)
        return scores

    def _add_up(self, scores: Scores, parts: NDArray[np.float64]) -> None:
        """A part of NaN is of a failure, or of a reward that does not apply."""
        for place in scores.failures:
            parts[place] = np.nan
        failed = np.isnan(parts).all(axis=2)
        for row, copy in np.argwhere(failed).tolist():
            scores.failures.setdefault((row, copy), "it returned None")
        scores.rewards = np.where(failed, np.nan, np.nansum(parts * self._options.reward_weights, axis=2))
        table = np.dstack([scores.rewards, parts]).reshape(failed.size, -1)
        self._lowest = np.fmin(self._lowest, np.fmin.reduce(table))
        scores.floor, parts[failed] = float(self._lowest[0]), self._lowest[1:]
        if len(names := self._options.reward_names) > 1:
            scores.parts = dict(zip(names, parts.transpose(2, 0, 1), strict=True))

    def _stop_if_blind(self, scores: Scores) -> None:
        self._blind_batches = self._blind_batches + 1 if len(scores.failures) == scores.rewards.size else 0
        if self._blind_batches >= _BLIND_BATCHES:
            cause = next(iter(scores.failures.values()))
            raise shoal.Error(f"{self._name} failed on all of {_BLIND_BATCHES} batches in a row: {cause}")


@dataclass(frozen=True)
class _Ended(Failure):
    """By a death or a deadline, which another call on the same worker may have caused."""


class _Job(NamedTuple):
    row: int
    copies: list[int]
    is_alone: bool = False  # whether no other call is open beside it
    is_patient: bool = False  # whether it has the time to start a worker

    def part_of(self, groups: list[Group]) -> Group:
        group = groups[self.row]
        return group._replace(completions=[group.completions[copy] for copy in self.copies])


class _Caller:
    """Of one of the actor's methods. A call that fails is narrowed down to the completions at fault."""

    def __init__(self, pool: shoal.Pool[Reward], method: str, name: str, options: Options) -> None:
        self._pool, self._method, self._name, self._options = pool, method, name, options
        self._is_async = method == Reward.score_async.__name__
        self._scored: Group | None = None  # the last completion that the reward took
        self._failures_in_a_row = self._timeouts = 0

    def fill(self, groups: list[Group], scores: Scores, parts: NDArray[np.float64]) -> None:
        waiting = deque(_Job(row, list(range(len(one.completions)))) for row, one in enumerate(groups))
        running: dict[shoal.Future[Verdict | Failure | None], _Job] = {}
        can_start = True  # a start that fails may take long, and is not tried again in this batch
        try:
            while waiting or running:
                while waiting and self._has_room(waiting[0], list(running.values())):
                    job = waiting.popleft()
                    running[self._call(job.part_of(groups), job.is_patient or not self._scored)] = job
                call = next(shoal.as_completed(list(running)))
                job, result = running.pop(call), self._result_of(call)
                if result is None:  # from a new worker
                    can_start = can_start and self._start_workers()
                    waiting.appendleft(job._replace(is_patient=not can_start))
                elif isinstance(result, Failure) and len(job.copies) > 1:
                    scores.retried.append(result.cause)
                    waiting.extendleft(_Job(job.row, [copy]) for copy in job.copies)
                elif isinstance(result, _Ended) and self._is_async and self._scored and not job.is_alone:
                    waiting.append(_Job(job.row, job.copies, is_alone=True))
                else:
                    self._note(job, result, groups, scores, parts)
                    self._stop_if_broken(scores)
        finally:
            for call in running:
                call.cancel()

    def _has_room(self, job: _Job, running: list[_Job]) -> bool:
        """No more wait in the pool than it can start, so that a broken reward is noticed early."""
        if running and (job.is_alone or running[0].is_alone):
            return False
        each = _OPEN_CALLS if self._is_async and self._scored else 1
        return len(running) < each * self._options.reward_workers

    def _call(self, group: Group, is_patient: bool) -> shoal.Future[Verdict | Failure | None]:
        taker: Taker = "any" if is_patient else "started"
        deadline = None if is_patient else self._options.reward_timeout
        return self._pool.call(self._method, deadline=deadline)(group, taker)

    def _result_of(self, call: shoal.Future[Verdict | Failure | None]) -> Verdict | Failure | None:
        try:
            return call.result()
        except shoal.DeadlineExceeded as error:
            self._timeouts += 1
            return _Ended(f"{error}\nIf it is only slow, raise --reward-timeout")
        except shoal.WorkerDied as death:
            return _Ended(str(death))

    def _start_workers(self) -> bool:
        """On a completion that is known to end, or one that hangs would get the time to start."""
        try:
            self._pool.all(self._method)(self._scored, "unstarted").result()
        except (shoal.DeadlineExceeded, shoal.WorkerDied):
            return False
        return True

    def _note(
        self,
        job: _Job,
        result: Verdict | Failure,
        groups: list[Group],
        scores: Scores,
        parts: NDArray[np.float64],
    ) -> None:
        places = [(job.row, copy) for copy in job.copies]
        if isinstance(result, Verdict):
            scores.logged += result.log.metrics
            for place, extras in zip(places, result.log.extras, strict=True):
                scores.extras.setdefault(place, {}).update(extras)
        for place, value in zip(
            places, result.values if isinstance(result, Verdict) else [result], strict=True
        ):
            if isinstance(value, Failure):
                scores.failures.setdefault(place, value.cause)
                self._failures_in_a_row += 1
            else:
                parts[place] = np.fmax(parts[place], value)  # of which one is NaN
                self._failures_in_a_row, self._scored = 0, _Job(job.row, [place[1]]).part_of(groups)

    def _stop_if_broken(self, scores: Scores) -> None:
        is_suspect = self._failures_in_a_row >= min(_FAILURES_IN_A_ROW, scores.rewards.size)
        if not self._scored:
            if scores.failures and (is_suspect or self._timeouts >= _TIMEOUTS_FROM_THE_START):
                count, cause = len(scores.failures), " ".join(next(iter(scores.failures.values())).split())
                raise BadInput(f"{self._name} failed on each of the first {count} completions: {cause}")
        elif is_suspect:  # is it these completions, or has it stopped working?
            pauses = list(_PAUSES)
            while failure := self._failure_on(self._scored):
                if not pauses:
                    raise shoal.Error(
                        f"{self._name} has stopped working, even on what it scored before: {failure.cause}"
                    )
                warn(f"Even what {self._name} scored before now fails. Trying again in {pauses[0]} s")
                time.sleep(pauses.pop(0))
            self._failures_in_a_row = 0

    def _failure_on(self, group: Group) -> Failure | None:
        result = self._result_of(self._call(group, is_patient=False))
        result = result or self._result_of(self._call(group, is_patient=True))
        value = result.values[0] if isinstance(result, Verdict) else result
        return value if isinstance(value, Failure) else None


def _completions(rollouts: Rollouts, row: int) -> list[Completion]:
    columns = rollouts.texts[row], rollouts.tokens[row], rollouts.lengths[row], rollouts.truncated[row]
    return [
        Completion(text, tokens[:length].tolist(), bool(truncated))
        for text, tokens, length, truncated in zip(*columns, strict=True)
    ]
