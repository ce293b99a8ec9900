"""What the rewards made of a batch."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Place: TypeAlias = tuple[int, int]  # a prompt, and one of its completions


@dataclass
class Scores:
    rewards: NDArray[np.float64]  # [prompt, completion]; the weighted sum, and NaN where it failed
    floor: float = 0.0  # what a failure counts as in `mean`, so that failing on hard cases cannot raise it
    parts: dict[str, NDArray[np.float64]] = field(
        default_factory=dict
    )  # of each reward, if there are several
    failures: dict[Place, str] = field(default_factory=dict)  # their causes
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

    def __add__(self, later: "Scores") -> "Scores":
        def moved(places: dict[Place, T]) -> dict[Place, T]:
            return {(len(self.rewards) + row, copy): one for (row, copy), one in places.items()}

        return Scores(
            np.concatenate([self.rewards, later.rewards]),
            later.floor,
            {name: np.concatenate([one, later.parts[name]]) for name, one in self.parts.items()},
            self.failures | moved(later.failures),
            self.retried + later.retried,
            self.extras | moved(later.extras),
            self.logged + later.logged,
        )
