"""What the driver is told of a batch, in place of its tokens."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.recipes.grpo._episodes.group import Assignment
from shoal.recipes.grpo._rewards.scores import Place, Scores


class Shown(NamedTuple):
    """An episode without its tokens."""

    text: str
    is_truncated: bool
    ending: str
    messages: list[dict[str, Any]]
    versions: list[int]
    tokens: int
    counts: dict[str, int]
    seconds: float


@dataclass(frozen=True)
class Digest:
    episodes: int
    tokens: int  # that were sampled
    turns: int
    truncated: int
    counts: Counter[str]
    endings: Counter[str]
    oldest: list[int | None]  # for each group, the steps that its oldest weights had learnt
    sampling_seconds: list[float]  # of each episode
    other_seconds: list[float]
    texts_vary: bool
    has_advantages: bool
    shown: dict[Place, Shown]


class Summary(NamedTuple):
    """Of a step's groups, or an evaluation's."""

    assignments: list[Assignment]
    scores: Scores
    digest: Digest
    reward_seconds: list[float]
