"""Subclasses of SkyRL's experiments and policy workers."""

from __future__ import annotations

from typing import Any

from shoal import Error

from .._interface import require
from . import _settings


def with_shoal(policy_worker: type) -> type:
    """A subclass that syncs weights through Shoal.

    Args:
        policy_worker: A class like `FSDPPolicyWorkerBase`. Or an experiment's class, like `BasePPOExp`,
            whose subclass does the same for its policy worker, and gives vLLM `InferenceWorker`.
    """
    # These are too heavy for vLLM's workers, which import this module.
    from skyrl.backends.skyrl_train.workers.worker import Worker

    from ._worker import ShoalWorker

    added: type
    bases: tuple[type, ...]
    if isinstance(policy_worker, type) and issubclass(policy_worker, Worker):
        # In this order it replaces only Worker's method, which each training backend calls from its own.
        added, bases = ShoalWorker, (policy_worker, ShoalWorker)
    elif isinstance(policy_worker, type) and hasattr(policy_worker, "get_trainer"):
        workers = ["PolicyWorker", "CriticWorker", "RefWorker"]
        require("SkyRL", {"skyrl.train.trainer:RayPPOTrainer.build_models": workers})
        added, bases = _Experiment, (_Experiment, policy_worker)
    else:
        raise TypeError(
            "with_shoal takes an experiment's class, such as BasePPOExp, or a worker's class before "
            f"ray.remote, such as FSDPPolicyWorkerBase; not {policy_worker!r}"
        )
    if issubclass(policy_worker, added):
        return policy_worker
    return type(policy_worker.__name__, bases, {"__module__": __name__})


class _Experiment:
    def __init__(self, cfg: Any, *args: Any, **kwargs: Any) -> None:
        _settings.check(cfg.trainer, cfg.generator.inference_engine)
        _settings.add_extension(cfg.generator.inference_engine)
        super().__init__(cfg, *args, **kwargs)  # type: ignore[call-arg]

    def get_trainer(self, *args: Any, **kwargs: Any) -> Any:
        """The experiment chooses its trainer's class, so the change is made to the instance."""
        import ray

        from ._worker import ShoalWorker

        trainer = super().get_trainer(*args, **kwargs)  # type: ignore[misc]
        build_stock = trainer.build_models

        def build_models(PolicyWorker: Any, *others: Any, **named: Any) -> None:
            options = {"num_gpus": 1, **PolicyWorker._default_options}
            policy: Any = ray.remote(**options)(with_shoal(PolicyWorker.__ray_actor_class__))
            build_stock(policy, *others, **named)
            built = trainer.policy_model.ray_actor_type.__ray_actor_class__
            if not issubclass(built, ShoalWorker):
                raise Error(
                    f"{type(trainer).__name__}.build_models() chose a policy worker of its own, which would "
                    f"not use Shoal. Have it take with_shoal({built.__name__})."
                )

        trainer.build_models = build_models
        return trainer
