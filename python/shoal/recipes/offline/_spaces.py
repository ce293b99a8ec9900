"""What a policy sees and does, in terms that can be saved as JSON and need no Gymnasium."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Spaces:
    """Networks take flat observations, and give actions in [-1, 1] or counted from 0."""

    observation_size: int
    observation_keys: list[str]  # of a dict of arrays, which are joined in sorted order
    discrete: bool
    action_shape: list[int]
    low: list[float]  # for discrete actions, the first
    high: list[float]  # and the last

    @property
    def action_size(self) -> int:
        """How many actions there are to choose from, or how many numbers make one."""
        return int(self.high[0] - self.low[0]) + 1 if self.discrete else math.prod(self.action_shape)

    def flatten(self, observation: Any) -> Array:
        keyed = isinstance(observation, Mapping)
        parts = [observation[key] for key in self.observation_keys] if keyed else [observation]
        flat = np.concatenate([np.ravel(part) for part in parts], dtype=np.float32)
        if len(flat) != self.observation_size:
            raise ValueError(f"an observation has {self.observation_size} numbers, not {len(flat)}")
        return flat

    def from_env(self, actions: Array) -> Array:
        """Rows of the environment's actions, as the networks take them."""
        low, high = np.array(self.low), np.array(self.high)
        if self.discrete:
            return np.asarray(actions[:, 0] - low, np.int64)
        return np.asarray(2 * (actions - low) / (high - low) - 1, np.float32)

    def to_env(self, actions: Array) -> Array:
        """Rows of the networks' actions, as the environment takes them."""
        low, high = np.array(self.low), np.array(self.high)
        if self.discrete:
            return np.asarray(actions + low, np.int64)
        return np.asarray(low + (actions + 1) / 2 * (high - low), np.float32).reshape(-1, *self.action_shape)
