"""RLlib's IQL with the recipe's networks and hyperparameters, and the settings that make it fastest."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import ray
import torch
from gymnasium.spaces import Box
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.models.base import Encoder
from ray.rllib.core.models.configs import MLPEncoderConfig
from ray.rllib.core.models.torch.encoder import TorchMLPEncoder
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from benchmarks.offline.clock import Clock
from benchmarks.offline.workload import PERIOD
from benchmarks.systems import ray_actors
from shoal.recipes.offline import Options
from shoal.recipes.offline._data import load
from shoal.recipes.offline._spaces import Spaces

UPDATES_IN_A_CALL = 20  # more would leave its targets too few moves to carry values through the maze
LOGICAL_CPUS = 4  # so that no learner, reader or mapper waits for a slot
NAMES = {"observations": "obs", "next_observations": "new_obs", "terminals": "terminateds"}


class PairEncoder(TorchMLPEncoder):
    def _forward(self, inputs: dict, **kwargs: object) -> dict:
        return super()._forward({"obs": torch.cat([inputs["obs"], inputs["actions"]], -1)})


class PaperCatalog(SACCatalog):
    """RLlib's own Q-function has a network for the state, one for the action and one that fuses them."""

    def build_qf_encoder(self, framework: str) -> Encoder:
        *hidden, last = self._model_config_dict["fcnet_hiddens"]
        inputs = self.observation_space.shape[0] + self.action_space.shape[0]
        sizes = {"input_dims": [inputs], "hidden_layer_dims": hidden, "output_layer_dim": last}
        return PairEncoder(
            MLPEncoderConfig(**sizes, hidden_layer_activation="relu", output_layer_activation="relu")
        )


def write(transitions: dict[str, np.ndarray], path: Path, seed: int) -> None:
    """Shuffled, because RLlib reads rows in order."""
    order = np.random.default_rng(seed).permutation(len(transitions["rewards"]))
    columns = {NAMES.get(name, name): values[order] for name, values in transitions.items()}
    columns["truncateds"] = np.zeros(len(order), bool)
    cells = {name: list(values) if values.ndim > 1 else values for name, values in columns.items()}
    pyarrow.parquet.write_table(pyarrow.table(cells), path)


def configure(options: Options, spaces: Spaces, data: Path) -> IQLConfig:
    seen, done = Box(-np.inf, np.inf, [spaces.observation_size]), Box(-1, 1, [spaces.action_size])
    # RLlib counts one batch for each call, and moves the targets once in it. Its schedules are linear.
    end = options.steps // UPDATES_IN_A_CALL * options.batch
    cosine = [[end * part // 10, options.lr * (1 + math.cos(math.pi * part / 10)) / 2] for part in range(11)]
    model = DefaultModelConfig(fcnet_hiddens=options._hidden, fcnet_activation="relu", head_fcnet_hiddens=[])
    return (
        IQLConfig()
        .environment(observation_space=seen, action_space=done)
        .rl_module(rl_module_spec=RLModuleSpec(catalog_class=PaperCatalog), model_config=model)
        .learners(num_learners=options.learners if options.learners > 1 else 0)  # 0 is one, in this process
        .offline_data(
            input_=[str(data)],
            input_compress_columns=[],
            map_batches_kwargs={"concurrency": 1},
            materialize_data=True,
            materialize_mapped_data=True,
            dataset_num_iters_per_learner=UPDATES_IN_A_CALL,
        )
        .training(
            train_batch_size_per_learner=options.batch // options.learners,
            actor_lr=cosine,
            critic_lr=options.lr,
            value_lr=options.lr,
            expectile=options.expectile,
            beta=options.beta,
            gamma=options.discount,
            tau=1 - (1 - options.target_rate) ** UPDATES_IN_A_CALL,
        )
        .experimental(_validate_config=False)  # a check inherited from MARWIL refuses a beta above 1
        .debugging(seed=options.seed, log_sys_usage=False)
    )


def train(options: Options) -> tuple[Clock, dict[str, Callable[[np.ndarray], np.ndarray]]]:
    dataset, data = load(options), options.out.with_name("data.parquet")
    write(dataset.transitions, data, options.seed)
    os.environ.update(RAY_worker_niceness="0")  # Ray's workers otherwise yield to others
    ray_actors.start(LOGICAL_CPUS + options.learners)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        algorithm = configure(options, dataset.env.spaces, data).build_algo()
        algorithm.learner_group.foreach_learner(lambda _: torch.set_flush_denormal(True))
        clock = Clock(with_workers=options.learners > 1)
        for step in range(PERIOD, options.steps + 1, PERIOD):
            for _ in range(PERIOD // UPDATES_IN_A_CALL):
                result = algorithm.train()
            clock.read(step)
        trained = result["learners"]["__all_modules__"]["num_module_steps_trained_lifetime"]
        assert 0.98 < trained / (options.steps * options.batch) <= 1, trained  # epochs end in short batches
        modules = algorithm.learner_group.foreach_learner(
            lambda one: one.module["default_policy"].unwrapped()
        )
        module = next(iter(modules)).get()
    finally:
        ray.shutdown()

    def means(observations: np.ndarray) -> np.ndarray:
        outputs = module.forward_inference({"obs": torch.from_numpy(observations)})
        return outputs["action_dist_inputs"].chunk(2, 1)[0].detach().numpy()

    # Its samples are squashed by tanh, but its greedy action is the mean, clipped. It gets the better.
    return clock, {"tanh": lambda seen: np.tanh(means(seen)), "clipped": lambda seen: means(seen).clip(-1, 1)}
