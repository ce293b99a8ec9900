"""OpenRLHF's weight sync over Shoal's channel. See docs/openrlhf.md."""

from .._interface import require

__all__ = ["install"]

_INTERFACE = {
    "openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer._init_vllm_sync_group": ["backend"],
    "openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer.broadcast_to_vllm": ["self"],
    "openrlhf.trainer.ray.ppo_actor:PolicyModelActor.init_model_from_pretrained": ["strategy", "pretrain"],
    "openrlhf.trainer.ray.vllm_engine:RolloutRayActor.reset_prefix_cache": [],
    "openrlhf.trainer.ray.launcher:RayActorGroup.async_run_method_batch": [],
    "openrlhf.utils.config:hierarchize": [],  # since which settings are grouped, as in `args.ds.zero_stage`
}


def install() -> None:
    """Replaces OpenRLHF's rollout and policy actors. Call it before importing its training script."""
    require("OpenRLHF", _INTERFACE)
    from . import _policy, _rollout, _wildcard

    _rollout.install()
    _policy.install()
    _wildcard.install()
