"""An entry point that gives `with_shoal` a worker's class, and leaves vLLM's extension to a setting."""

import sys

import ray
from skyrl.backends.skyrl_train.workers.fsdp.fsdp_worker import FSDPPolicyWorkerBase
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils.utils import initialize_ray, validate_cfg

from shoal.integrations.skyrl import with_shoal


class Trainer(RayPPOTrainer):
    def build_models(self, PolicyWorker, CriticWorker, RefWorker):
        policy = ray.remote(num_gpus=1)(with_shoal(FSDPPolicyWorkerBase))
        super().build_models(policy, CriticWorker, RefWorker)


class Experiment(BasePPOExp):
    def get_trainer(self, **parts):
        return Trainer(**parts)


if __name__ == "__main__":
    cfg = SkyRLTrainConfig.from_cli_overrides(sys.argv[1:])
    validate_cfg(cfg)
    initialize_ray(cfg)
    Experiment(cfg).run()
