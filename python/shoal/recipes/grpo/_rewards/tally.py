"""The driver's account of the rewards, from batch to batch."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import shoal
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.scores import Scores, broken_from_the_start, title

_BLIND_BATCHES = 5  # in a row, with no reward at all


class Tally:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._floor = 0.0
        self._floors: dict[str, float] = defaultdict(float)  # of each part
        self._has_worked = False
        self._has_own = False  # whether episodes have given rewards of their own
        self._blind_batches = 0

    def join(self, groups: Sequence[Scores]) -> Scores:
        """Of a step or an evaluation, from `RewardPool.score`. It raises if the reward seems broken."""
        scores = Scores(np.concatenate([group.rewards for group in groups]))
        for row, group in enumerate(groups):
            scores.failures |= {(row, copy): one for (_, copy), one in group.failures.items()}
            scores.episode_failures |= {(row, copy): one for (_, copy), one in group.episode_failures.items()}
            scores.extras |= {(row, copy): one for (_, copy), one in group.extras.items()}
            scores.retried += group.retried
            scores.logged += group.logged
        self._stop_if_blind(scores)

        scores.floor = self._floor = float(np.fmin.reduce(scores.rewards, None, initial=self._floor))
        parts = {name: np.concatenate([group.parts[name] for group in groups]) for name in groups[0].parts}
        *_, own = parts
        self._has_own = self._has_own or not np.isnan(parts[own]).all()
        if not self._has_own:
            del parts[own]
        for name, part in parts.items():
            self._floors[name] = float(np.fmin.reduce(part, None, initial=self._floors[name]))
            part[np.isnan(scores.rewards)] = self._floors[name]
        scores.parts = parts if len(parts) > 1 else {}
        return scores

    def _stop_if_blind(self, scores: Scores) -> None:
        causes = list(scores.failures.values())
        if not np.isnan(scores.rewards).all():
            self._has_worked, self._blind_batches = True, 0
        elif len(causes) >= len(scores.episode_failures):  # or else it is the episodes that are broken
            if not self._has_worked:
                raise broken_from_the_start(causes, self._options)
            self._blind_batches += 1
            if self._blind_batches >= _BLIND_BATCHES:
                what = f"{title(self._options)} failed on all of {_BLIND_BATCHES} batches in a row"
                raise shoal.Error(f"{what}: {causes[0]}")
