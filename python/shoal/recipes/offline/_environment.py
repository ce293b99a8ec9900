"""Finds a Gymnasium environment, and checks that a policy can be trained for it."""

from dataclasses import dataclass

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete

from shoal.recipes import BadInput
from shoal.recipes.offline._spaces import Spaces


@dataclass(frozen=True)
class Environment:
    spec: EnvSpec  # workers make it from this, so an id that only the driver has registered works too
    spaces: Spaces
    time_limit: int


def find(name: str | EnvSpec, time_limit: int | None = None) -> Environment:
    title = name if isinstance(name, str) else name.id
    try:
        env = gymnasium.make(name, max_episode_steps=time_limit)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise BadInput(f"cannot make the environment {title}: {' '.join(str(error).split())}") from error
    env.close()
    if env.spec is None or env.spec.max_episode_steps is None:
        raise BadInput(f"{title} has no time limit, so an evaluation might never end. Give --time-limit")
    return Environment(env.spec, _spaces(title, env), env.spec.max_episode_steps)


def _spaces(title: str, env: gymnasium.Env[object, object]) -> Spaces:
    seen, done = env.observation_space, env.action_space
    keys = sorted(seen.keys()) if isinstance(seen, Dict) else []
    if not all(isinstance(part, Box) for part in (seen.values() if isinstance(seen, Dict) else [seen])):
        raise BadInput(f"{title}'s observations are {type(seen).__name__}, not a Box or a Dict of Boxes")
    size = gymnasium.spaces.flatdim(seen)
    if isinstance(done, Discrete):
        return Spaces(size, keys, True, [], [int(done.start)], [int(done.start + done.n) - 1])
    if isinstance(done, Box) and done.is_bounded() and np.all(done.low < done.high):
        low, high = done.low.ravel().tolist(), done.high.ravel().tolist()
        return Spaces(size, keys, False, list(done.shape), low, high)
    raise BadInput(f"{title}'s actions are {' '.join(str(done).split())}, not Discrete or a bounded Box")
