"""Records a PointMaze data set with Minari, in which no episode goes from the start to the goal.

Episodes begin anywhere in the U-shaped maze, and go a short way with no regard for the goal. Evaluation
begins at the far end, so a policy has to join pieces of several episodes.
"""

import argparse
import warnings

import gymnasium
import gymnasium_robotics
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

from benchmarks.offline.workload import DATASET

CORRIDOR = [(3, 1), (3, 2), (3, 3), (2, 3), (1, 3), (1, 2), (1, 1)]  # cells, from the start to the goal
EPISODES = 2000
RECORDED_TICKS, EVALUATED_TICKS = 60, 300  # of the simulator's 10 ms. The second is PointMaze's own limit.
HOLD = 5  # ticks for which an action lasts, so that values have fewer steps to travel
REACH = 2  # cells that an episode may travel, of the six to the goal
NOISE = 0.5  # of an action

gymnasium.register_envs(gymnasium_robotics)


def maze(starts: list[tuple[int, int]], ticks: int) -> gymnasium.Env:
    cells = [[1] * 5 for _ in range(5)]
    for row, column in CORRIDOR:
        cells[row][column] = "g" if (row, column) == CORRIDOR[-1] else "r" if (row, column) in starts else 0
    env = gymnasium.make("PointMaze_UMaze-v3", maze_map=cells, continuing_task=False, max_episode_steps=ticks)
    return gymnasium.wrappers.RepeatAction(env, HOLD)


def evaluation_maze() -> gymnasium.Env:
    return maze(CORRIDOR[:1], EVALUATED_TICKS)


def errand(env: gymnasium.Env, random: np.random.Generator) -> EpisodeBuffer:
    """Starts in a random cell, steers along the corridor to a random one near it, and stays there."""
    centres = [env.unwrapped.maze.cell_rowcol_to_xy(np.array(cell)) for cell in CORRIDOR]
    seed, target = int(random.integers(2**31)), int(random.integers(len(CORRIDOR) - 1))
    last = random.choice([cell for cell in range(len(CORRIDOR)) if abs(cell - target) <= REACH])
    seen = [env.reset(seed=seed, options={"reset_cell": np.array(CORRIDOR[target])})[0]]
    steps, terminal, timed_out = [], False, False
    while not (terminal or timed_out):
        position, velocity = np.split(seen[-1]["observation"], 2)
        if np.linalg.norm(centres[target] - position) < 0.4:
            target += np.sign(last - target)
        push = 10 * (centres[target] - position) - velocity
        action = (push.clip(-1, 1) + random.normal(0, NOISE, 2)).clip(-1, 1).astype(np.float32)
        observation, reward, terminal, timed_out, _ = env.step(action)
        seen.append(observation)
        steps.append((action, reward, terminal, timed_out))
    actions, rewards, terminations, truncations = map(np.array, zip(*steps, strict=True))
    return EpisodeBuffer(
        seed=seed,
        observations={key: np.array([one[key] for one in seen]) for key in seen[0]},
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


def record(seed: int = 0) -> minari.MinariDataset:
    """Into Minari's folder, which MINARI_DATASETS_PATH sets."""
    env, random = maze(CORRIDOR, RECORDED_TICKS), np.random.default_rng(seed)
    episodes = [errand(env, random) for _ in range(EPISODES)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it has no author or link
        return minari.create_dataset_from_buffers(
            DATASET, episodes, env, eval_env=evaluation_maze(), description=__doc__
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline.pointmaze", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    dataset = record(parser.parse_args().seed)
    print(f"Recorded {dataset.id}: {dataset.total_steps:,} steps in {dataset.storage.data_path}")
