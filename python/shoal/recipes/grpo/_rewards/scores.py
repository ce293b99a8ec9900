"""What the rewards made of a group or a batch."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shoal.recipes import BadInput
from shoal.recipes.grpo._options import Options

Place: TypeAlias = tuple[int, int]  # a prompt, and one of its completions


@dataclass
class Scores:
    rewards: NDArray[np.float64]  # [prompt, completion]; the weighted sum, and NaN where it failed
    floor: float = 0.0  # what a failure counts as in `mean`, so that failing on hard cases cannot raise it
    # Of each reward. A `Tally` keeps them only if there are several.
    parts: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    failures: dict[Place, str] = field(default_factory=dict)  # of rewards, with their causes
    episode_failures: dict[Place, str] = field(default_factory=dict)  # those were not scored
    retried: list[str] = field(default_factory=list)  # why groups were scored again, one completion at a time
    extras: dict[Place, dict[str, Any]] = field(default_factory=dict)  # what the rewards told of each
    logged: list[tuple[str, float]] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return float(np.nan_to_num(self.rewards, nan=self.floor).mean())

    @property
    def deviation(self) -> float:
        scored = self.rewards[~np.isnan(self.rewards)]
        return float(scored.std(ddof=1)) if len(scored) > 1 else 0.0

    @property
    def means(self) -> dict[str, float]:
        """Of each reward, over the completions that it applies to."""
        return {name: float(np.nanmean(one)) for name, one in self.parts.items() if not np.isnan(one).all()}

    @property
    def logged_means(self) -> dict[str, float]:
        values = defaultdict(list)
        for name, value in self.logged:
            values[name].append(value)
        return {name: statistics.fmean(each) for name, each in values.items()}


def part_names(options: Options) -> list[str]:
    """Of each `--reward`, and last of the episode's own."""
    names = options.reward_names
    return [*names, f"episode-{len(names) + 1}" if "episode" in names else "episode"]


def title(options: Options) -> str:
    return f"the reward {' + '.join(options.rewards)}"


def broken_from_the_start(causes: list[str], options: Options) -> BadInput:
    cause = " ".join(causes[0].split())
    return BadInput(f"{title(options)} failed on each of the first {len(causes)} completions: {cause}")
