"""What `train` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    score_before: float  # the mean reward of greedy answers to the held-out prompts, as this run began
    score_after: float
    reward_failures: int  # completions that were left out
    model: Path  # the saved model's folder
    seconds: dict[str, float]  # by phase
    learnt: bool  # False if this run made steps, and none of them had a gradient
