"""`python -m shoal.integrations.verl ...` is verl's `main_ppo`, with Shoal's worker groups."""

from __future__ import annotations

import inspect
import os
from typing import Any

from .._interface import require


def main() -> None:
    require(
        "verl",
        {"verl.trainer.main_ppo:main": [], "verl.trainer.main_ppo:run_ppo": ["config", "task_runner_class"]},
    )
    from verl.trainer import main_ppo

    stock = main_ppo.run_ppo
    main_ppo.run_ppo = lambda config, task_runner_class: stock(config, _on_shoal(task_runner_class))
    # Or Hydra would take a relative --config-path for a package's.
    inspect.unwrap(main_ppo.main).__module__ = "__main__"
    main_ppo.main()


def _on_shoal(runner: Any) -> Any:
    """verl's trainer runs in this Ray actor, which so becomes the driver of Shoal's run."""
    import ray  # after verl, which sets a variable that Ray reads on import

    stock = runner.__ray_actor_class__

    def start(self: Any) -> None:
        # The runner raises its own count of threads, which its workers would inherit.
        if threads := os.environ.get("OMP_NUM_THREADS"):
            os.environ.setdefault("VERL_TRAINING_WORKER_OMP_NUM_THREADS", threads)
        stock.__init__(self)

    def run(self: Any, config: Any) -> Any:
        from shoal.integrations.verl._clusters import stop_cluster_on_ray
        from shoal.integrations.verl._group import replace_ray_groups

        replace_ray_groups()
        try:
            return stock.run(self, config)
        finally:
            stop_cluster_on_ray()  # Ray kills the actor, and so runs no exit handler

    on_shoal = type(stock.__name__, (stock,), {"__init__": start, "run": run})
    options = runner._default_options
    return ray.remote(**options)(on_shoal) if options else ray.remote(on_shoal)


if __name__ == "__main__":
    main()
