"""Has RLlib write the files in this folder: `python record.py`, with the layer `rllib` and no network.

Beside each recording goes what its environment really saw, which owes nothing to RLlib.
"""

import shutil
from pathlib import Path

import gymnasium
import msgpack
import msgpack_numpy
import numpy as np
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
from ray.tune import register_env

HERE = Path(__file__).parent
NAMES = "observations", "actions", "rewards", "next_observations", "terminals"


class Witness(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        self.seen, info = self.env.reset(**options)
        return self.seen, info

    def step(self, action):
        seen, reward, terminal, timed_out, info = self.env.step(action)
        self.steps.append((self.seen, action, reward, seen, terminal))
        self.seen = seen
        return seen, reward, terminal, timed_out, info


def with_the_recorder(name, env_id, limit, samples, **settings):
    register_env("env", lambda _: Witness(gymnasium.make(env_id, max_episode_steps=limit)))
    config = (
        PPOConfig()
        .environment("env", disable_env_checking=True)
        .env_runners(num_env_runners=0, **settings)
        .offline_data(
            output=str(HERE / name),
            output_write_episodes=True,
            output_write_method_kwargs={"min_rows_per_file": 100},
        )
        .debugging(seed=0)
    )
    runner = OfflineSingleAgentEnvRunner(config=config)
    for amount in samples:
        runner.sample(**amount)
    [steps] = runner.env.unwrapped.get_attr("steps")
    np.savez(HERE / f"{name}.npz", **dict(zip(NAMES, zip(*steps, strict=True), strict=True)))


def by_hand(name):
    """Dict observations, as RLlib's guide has one save episodes. The second is turned into arrays first."""
    seen = np.arange(21, dtype="float32").reshape(7, 3) / 100
    keyed = [{"z": row[2:], "a": row[:2]} for row in seen]
    actions = list(np.linspace(-2, 2, 5, dtype="float32")[:, None])
    episodes = [
        SingleAgentEpisode(
            observations=keyed[:4],
            actions=actions[:3],
            rewards=[0, 1, 2],
            truncated=True,
            len_lookback_buffer=0,
        ),
        SingleAgentEpisode(
            observations=keyed[4:],
            actions=actions[3:],
            rewards=[3, 4],
            terminated=True,
            len_lookback_buffer=0,
        ).to_numpy(),
    ]
    cells = [msgpack.packb(episode.get_state(), default=msgpack_numpy.encode) for episode in episodes]
    ray.data.from_items(cells, override_num_blocks=1).write_parquet(str(HERE / name))
    rows = np.array([0, 1, 2, 4, 5])
    steps = seen[rows], actions, np.arange(5), seen[rows + 1], rows == 5
    np.savez(HERE / f"{name}.npz", **dict(zip(NAMES, steps, strict=True)))


if __name__ == "__main__":
    for folder in HERE.glob("*/"):
        shutil.rmtree(folder)
    ray.init(address="local", num_cpus=1, include_dashboard=False)
    with_the_recorder("whole", "Pendulum-v1", 4, [{"num_episodes": 3}], batch_mode="complete_episodes")
    with_the_recorder("pieces", "CartPole-v1", 20, [{"num_timesteps": 25}] * 3, episode_lookback_horizon=2)
    by_hand("keyed")
