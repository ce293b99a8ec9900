"""The child process of one trial: `python -m benchmarks.offline.driver SYSTEM OPTIONS RESULT_FILE`."""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.offline.pointmaze import evaluation_maze
from benchmarks.offline.workload import DATASET, PERIOD, SETTINGS
from benchmarks.outcomes import Outcome, saving_failure
from shoal.recipes.offline import Options
from shoal.recipes.offline._loop import episode_seeds


def play(act: Callable[[np.ndarray], np.ndarray], options: Options) -> list[float]:
    """The mean return and the mean length, in the same episodes for every system."""
    env = gymnasium.wrappers.FlattenObservation(evaluation_maze())
    rewards = []
    for seed in episode_seeds(options, options.final_episodes):
        observation, terminal, timed_out = env.reset(seed=seed)[0], False, False
        while not (terminal or timed_out):
            [action] = act(observation[None].astype(np.float32))
            observation, reward, terminal, timed_out, _ = env.step(action)
            rewards.append(reward)
    return [sum(rewards) / options.final_episodes, len(rewards) / options.final_episodes]


def measure(system: str, options: Options) -> Outcome:
    if system == "d3rlpy" and options.learners > 1:
        return Outcome("n/a", "it is run with one learner only")
    module = importlib.import_module(f"benchmarks.offline.{'shoal' if system == 'cloning' else system}_iql")
    clock, policies = module.train(options)
    played = {variant: play(act, options) for variant, act in policies.items()}
    best = max(played, key=lambda variant: (played[variant][0], -played[variant][1]))
    return Outcome("ok", values=[*clock.rates(), *played[best]], variant=best)


def main(system: str, workload: str, result_file: str) -> None:
    options = Options(
        algo="bc" if system == "cloning" else "iql",
        baseline=False,
        data=Path(DATASET),
        out=Path(result_file).with_name("out"),
        log_every=PERIOD,
        eval_every=0,
        checkpoint_every=0,
        **SETTINGS,
        **json.loads(workload),
    )
    with saving_failure(result_file):
        measure(system, options).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
