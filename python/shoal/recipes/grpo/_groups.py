"""The driver's side of the episodes: which groups start when, and which ones each step gets."""

import functools
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import shoal
from shoal import rollouts
from shoal.recipes._console import warn
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._data.prompt_order import PromptOrder
from shoal.recipes.grpo._deaths import raise_if_dead
from shoal.recipes.grpo._episodes.actor import Episodes
from shoal.recipes.grpo._episodes.batcher import Batcher
from shoal.recipes.grpo._episodes.failures import EpisodeFailures
from shoal.recipes.grpo._episodes.group import Assignment, Receipt
from shoal.recipes.grpo._episodes.summary import Summary
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.scores import Scores
from shoal.recipes.grpo._rewards.tally import Tally
from shoal.recipes.grpo._roles import Roles
from shoal.recipes.grpo._training.batch import Batch
from shoal.recipes.grpo._training.reference import Reference


class Played(NamedTuple):
    assignment: Assignment
    receipt: Receipt


class Groups:
    """A context manager. Leaving it abandons the groups that are still open."""

    order: PromptOrder

    def __init__(self, roles: Roles, options: Options) -> None:
        self.done = 0  # the last step whose weights the samplers have
        self._roles, self._options = roles, options
        self._check = functools.partial(raise_if_dead, roles.trainer)
        self._schedule = rollouts.Schedule[Receipt](options.prompts, options.staleness, check=self._check)
        self._tally, self._failures = Tally(options), EpisodeFailures()
        self._drawn = self._attempt = 0  # the last step that prompts were drawn for, and its further draws
        self._tickets = itertools.count()
        self._assignments: dict[int, Assignment] = {}  # of the tries that count, by ticket
        self._cohorts: list[str] = []
        self._counts = Counter(replayed_groups=0, abandoned_groups=0, rollbacks=0)

    def begin(self, order: PromptOrder, done: int) -> None:
        self.order, self.done, self._drawn, self._attempt = order, done, done, 0

    def go_back(self, order: PromptOrder, done: int) -> None:
        """Every group that has started since that step, trained on or not, will be played again."""
        self._abandon()
        self._counts.update(abandoned_groups=self.order.drawn - order.drawn, rollbacks=1)
        self.begin(order, done)

    def take(self) -> list[Played]:
        """The next step's. First it starts as many as the samplers' weights allow."""
        options = self._options
        while self._drawn < options.steps and self._schedule.room >= options.prompts:
            self._drawn += 1
            self._start(self._schedule, self._draw(options.prompts, str(self._drawn)))
        return self._collect(self._schedule)

    def take_more(self, count: int) -> list[Played]:
        """For the same step."""
        self._attempt += 1
        self._start(self._schedule, self._draw(count, f"{self.done + 1}.{self._attempt}"))
        return self._collect(self._schedule, count)

    def batch(self, played: list[Played]) -> tuple[shoal.Future[Batch], Summary]:
        """Leave the batch unread, so that it goes from worker to worker."""
        scores = self._scores(played)
        batch = self._roles.batcher.one(Batcher.batch)(_tickets(played), scores.rewards)
        return batch, self._summary(played, scores)

    def advance(self) -> None:
        """The samplers have the weights of the step that was taken."""
        self._schedule.advance()
        self.done, self._attempt = self.done + 1, 0

    def examine(self, problems: list[Problem]) -> Summary:
        """One greedy episode for each. The samplers play them, so only what was pushed counts."""
        played = self._play_now(
            [Assignment(problem, at, 1, None, None, self.done) for at, problem in enumerate(problems)]
        )
        scores = self._scores(played)
        if self._roles.teacher and not self._options.has_reward:
            batch = self._roles.batcher.one(Batcher.batch_to_score)(_tickets(played))
            score = self._roles.teacher.map(Reference.mean_log_probs)
            scores.rewards = score(shoal.rows(batch, cost="cost")).result()
        return self._summary(played, scores)

    def figures(self) -> dict[str, float]:
        return {
            "queued_groups": self._schedule.finished,
            "running_groups": self._schedule.running,
            "restarts": self._roles.samplers.pool.replaced,
            **self._counts,
            "replayed_groups": self._counts["replayed_groups"] + self._schedule.replayed,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._abandon()
        self._roles.queue.lost  # noqa: B018  (any that counted were played again)

    def _abandon(self) -> None:
        self._schedule.cancel()
        self._assignments.clear()
        self._release_cohorts()

    def _draw(self, count: int, label: str) -> list[Assignment]:
        # A group's random numbers depend neither on timing nor on the number of workers.
        rng = random.Random(f"{self._options.seed} {label}")
        return [
            Assignment(problem, position, self._options.group, rng.getrandbits(62), None, self.done)
            for position, problem in self.order.draw(count).items()
        ]

    def _play_now(self, assignments: list[Assignment]) -> list[Played]:
        schedule = rollouts.Schedule[Receipt](len(assignments), check=self._check)
        try:
            self._start(schedule, assignments)
            return self._collect(schedule)
        finally:
            self._counts["replayed_groups"] += schedule.replayed
            schedule.cancel()

    def _start(self, schedule: rollouts.Schedule[Receipt], assignments: list[Assignment]) -> None:
        for assignment in self._in_cohorts(assignments) if self._options.is_exact else assignments:
            schedule.start(self._player(assignment))

    def _in_cohorts(self, assignments: list[Assignment]) -> Iterator[Assignment]:
        """One for each sampler."""
        count = min(len(assignments), len(self._roles.samplers.pool))
        ends = [-(-len(assignments) * index // count) for index in range(count + 1)]
        for start, end in itertools.pairwise(ends):
            members = assignments[start:end]
            cohort = rollouts.Cohort(f"cohort {next(self._tickets)}", sum(one.copies for one in members))
            if not self._options.plays_rows:  # only an agent or an environment can wait for another's turn
                cohort = cohort._replace(patience=math.inf)
            self._cohorts.append(cohort.name)
            yield from (one._replace(cohort=cohort) for one in members)

    def _player(self, assignment: Assignment) -> Callable[[], shoal.Future[Receipt]]:
        """Each try has a ticket of its own, since one whose worker died may have reached the queue."""
        call = self._roles.episodes.call(Episodes.play, key=assignment.cohort and assignment.cohort.name)
        ticket = None

        def play() -> shoal.Future[Receipt]:
            nonlocal ticket
            if ticket is not None:
                del self._assignments[ticket]
            ticket = next(self._tickets)
            self._assignments[ticket] = assignment
            return call(ticket, assignment)

        return play

    def _collect(self, schedule: rollouts.Schedule[Receipt], count: int | None = None) -> list[Played]:
        played = {one.ticket: Played(self._assignments[one.ticket], one) for one in schedule.take(count)}
        self._release_cohorts()
        lost = self._roles.batcher.one(Batcher.fetch)(list(played), min(self._assignments)).result()
        self._counts["replayed_groups"] += len(lost)
        if lost:
            warn(f"{len(lost)} finished groups were lost with their host. Playing them again.")
            again = [self._assignments.pop(ticket)._replace(cohort=None) for ticket in lost]
            played.update(zip(lost, self._play_now(again), strict=True))
        return list(played.values())

    def _scores(self, played: list[Played]) -> Scores:
        scores = self._tally.join([one.receipt.scores for one in played])
        self._failures.stop_if_most(scores)
        return scores

    def _summary(self, played: list[Played], scores: Scores) -> Summary:
        """With the first group's episodes and all that failed. The batcher then forgets these groups."""
        shown = {(0, copy) for copy in range(played[0].assignment.copies)}
        shown |= scores.failures.keys() | scores.episode_failures.keys()
        for ticket in (tickets := _tickets(played)):
            del self._assignments[ticket]
        digest = self._roles.batcher.one(Batcher.digest)(tickets, shown).result()
        seconds = [one.receipt.reward_seconds for one in played]
        return Summary([one.assignment for one in played], scores, digest, seconds)

    def _release_cohorts(self) -> None:
        while self._cohorts:
            self._roles.episodes.release(self._cohorts.pop())


def _tickets(played: list[Played]) -> list[int]:
    return [one.receipt.ticket for one in played]
