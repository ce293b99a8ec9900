"""RLlib's IQL with the recipe's networks and hyperparameters, and the settings that make it fastest."""

import math
import os
from collections.abc import Callable
from statistics import fmean
from time import perf_counter

import gymnasium
import numpy as np
import ray
import torch
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.models.base import Encoder
from ray.rllib.core.models.configs import MLPEncoderConfig
from ray.rllib.core.models.torch.encoder import TorchMLPEncoder
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec

from benchmarks.offline.workload import WARM_UP
from benchmarks.outcomes import Outcome
from benchmarks.systems import ray_actors
from shoal.recipes.offline import Options
from shoal.recipes.offline._loop import LEARNER_VARIABLES, episode_seeds

UPDATES_IN_A_CALL = 50
LOGICAL_CPUS = 8  # so that no learner, reader or mapper waits for a slot
MAX_TORQUE = 2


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


def configure(options: Options) -> IQLConfig:
    env = gymnasium.make(options.env)
    # RLlib counts one batch for each call, and moves the targets once in it. Its schedules are linear.
    end = options.steps // UPDATES_IN_A_CALL * options.batch
    cosine = [[end * part // 10, options.lr * (1 + math.cos(math.pi * part / 10)) / 2] for part in range(11)]
    model = DefaultModelConfig(fcnet_hiddens=options._hidden, fcnet_activation="relu", head_fcnet_hiddens=[])
    return (
        IQLConfig()
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .rl_module(rl_module_spec=RLModuleSpec(catalog_class=PaperCatalog), model_config=model)
        .learners(num_learners=options.learners)
        .offline_data(
            input_=[str(options.data)],
            input_compress_columns=[],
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


def mean_return(module: RLModule, options: Options, squash: Callable[[np.ndarray], np.ndarray]) -> float:
    envs = [gymnasium.make(options.env) for _ in range(options.final_episodes)]
    seeds = episode_seeds(options, len(envs))
    observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    total = 0.0
    for _ in range(envs[0].spec.max_episode_steps):
        outputs = module.forward_inference({"obs": torch.from_numpy(np.stack(observations))})
        actions = MAX_TORQUE * squash(outputs["action_dist_inputs"][:, :1].detach().numpy())
        observations, rewards, *_ = zip(
            *map(lambda env, action: env.step(action), envs, actions), strict=True
        )
        total += fmean(rewards)
    return total


def measure(options: Options) -> Outcome:
    os.environ.update(LEARNER_VARIABLES, RAY_worker_niceness="0")  # Ray's workers otherwise yield to others
    ray_actors.start(LOGICAL_CPUS)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        algorithm = configure(options).build_algo()
        algorithm.learner_group.foreach_learner(lambda _: torch.set_flush_denormal(True))
        for _ in range(WARM_UP // UPDATES_IN_A_CALL):
            algorithm.train()
        start = perf_counter()
        for _ in range((options.steps - WARM_UP) // UPDATES_IN_A_CALL):
            result = algorithm.train()
        rate = (options.steps - WARM_UP) / (perf_counter() - start)
        trained = result["learners"]["__all_modules__"]["num_module_steps_trained_lifetime"]
        assert 0.98 < trained / (options.steps * options.batch) <= 1, (
            trained
        )  # an epoch ends in a short batch
        modules = algorithm.learner_group.foreach_learner(
            lambda one: one.module["default_policy"].unwrapped()
        )
        module = next(iter(modules)).get()
    finally:
        ray.shutdown()
    # Its samples are squashed by tanh, but its greedy action is the mean, clipped. It gets the better.
    squashes = {"tanh": np.tanh, "clipped": lambda means: means.clip(-1, 1)}
    returns = {name: mean_return(module, options, squash) for name, squash in squashes.items()}
    best = max(returns, key=returns.get)
    return Outcome("ok", values=[rate, returns[best]], variant=best)
