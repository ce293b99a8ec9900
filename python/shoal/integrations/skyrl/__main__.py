"""Takes the place of `python -m skyrl.train.entrypoints.main_base`, and its arguments."""

from __future__ import annotations

import sys
from typing import Any

import ray
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.utils.utils import initialize_ray, validate_cfg

from . import _settings, with_shoal


def skyrl_entrypoint(cfg: Any) -> None:
    with_shoal(BasePPOExp)(cfg).run()


def main() -> None:
    cfg = SkyRLTrainConfig.from_cli_overrides(sys.argv[1:])
    validate_cfg(cfg)
    _settings.check(cfg.trainer, cfg.generator.inference_engine)
    initialize_ray(cfg)
    ray.get(ray.remote(num_cpus=1)(skyrl_entrypoint).remote(cfg))


if __name__ == "__main__":
    main()
