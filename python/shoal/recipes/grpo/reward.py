"""The reward mesh's actor."""

import dataclasses

import numpy as np

from shoal.recipes.grpo.answers import is_correct
from shoal.recipes.grpo.rollouts import Rollouts


class Reward:
    def score(self, rollouts: Rollouts) -> Rollouts:
        """1 for a completion that gives the answer, else 0."""
        rewards = np.zeros_like(rollouts.rewards)
        for row, (texts, answer) in enumerate(zip(rollouts.texts, rollouts.answers, strict=True)):
            rewards[row] = [is_correct(text, answer) for text in texts]
        return dataclasses.replace(rollouts, rewards=rewards)
