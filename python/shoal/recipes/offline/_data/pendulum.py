"""Records the built-in data: Pendulum-v1, a quarter played well, a quarter shakily and half at random."""

import math

import gymnasium
import numpy as np

from shoal.recipes.offline._data.table import Table
from shoal.recipes.offline._options import BUILT_IN_ENV
from shoal.recipes.offline._spaces import Array

_EPISODES = 200
_MAX_TORQUE = 2.0
# Players take turns: whether each knows the right torque, and the deviation of the noise that it adds.
_PLAYERS = [(True, 0.3), (True, 3.0), (False, 1.5), (False, 3.0)]
_ROLES = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"


def record() -> Table:
    """The same transitions every time."""
    random = np.random.default_rng(0)
    rows = []
    with gymnasium.make(BUILT_IN_ENV) as env:
        for episode in range(_EPISODES):
            knows, noise = _PLAYERS[episode % len(_PLAYERS)]
            observation, _ = env.reset(seed=episode)
            timed_out = False
            while not timed_out:
                torque = _clip(knows * _right_torque(observation) + random.normal(0, noise))
                action = np.array([torque], np.float32)
                following, reward, terminal, timed_out, _ = env.step(action)
                rows.append((observation, action, reward, following, terminal, timed_out))
                observation = following
    columns = map(np.array, zip(*rows, strict=True))
    return Table("Recorded play of mixed quality", dict(zip(_ROLES, columns, strict=True)))


def _right_torque(observation: Array) -> float:
    """Pumps in the energy that it takes to stand upright, and balances near the top."""
    cosine, sine, speed = observation.tolist()
    if cosine > 0.85:
        return _clip(-10 * math.atan2(sine, cosine) - 2 * speed)
    missing_energy = 15 * (1 - cosine) - speed**2 / 2
    return _clip(missing_energy * speed)


def _clip(torque: float) -> float:
    return max(-_MAX_TORQUE, min(_MAX_TORQUE, torque))
