"""What passes between the driver, the episodes and the batcher."""

from typing import NamedTuple

from shoal import rollouts
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._rewards.scores import Scores


class Assignment(NamedTuple):
    problem: Problem
    position: int  # in the order of the prompts, or among the held-out ones
    copies: int
    seed: int | None  # None for greedy episodes
    cohort: rollouts.Cohort | None
    steps_done: int


class Group(NamedTuple):
    """An item of the queue."""

    ticket: int  # of this try at its assignment
    episodes: list[rollouts.Episode]
    texts: list[str]  # each episode's last reply


class Receipt(NamedTuple):
    """All that the driver hears of a group that is in the queue."""

    ticket: int
    scores: Scores
    reward_seconds: float
