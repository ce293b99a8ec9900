"""Every rank of the policy sends, in place of OpenRLHF's broadcast from rank 0."""

from __future__ import annotations

import functools
from typing import Any

import ray
import torch
from openrlhf.trainer.ray import ppo_actor

from shoal import Error

from .. import vllm
from ._tensors import source_of

_Stock: Any = ppo_actor.PolicyModelActor.__ray_actor_class__


def install() -> None:
    class PolicyModelActor(_Stock):  # type: ignore[misc]
        def init_model_from_pretrained(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
            _check(strategy.args)
            _replace_sync()  # here, since the trainer is made in the actor's process
            super().init_model_from_pretrained(strategy, *args, **kwargs)

    ppo_actor.PolicyModelActor = ray.remote(num_gpus=1)(PolicyModelActor)


def _check(args: Any) -> None:
    as_they_are = "vLLM is sent the policy's tensors as they are, and cannot load those"
    for setting, is_set, reason in [
        ("--vllm.sync_with_ray", args.vllm.sync_with_ray, "the weights do not go through Ray"),
        ("--ds.lora.rank", args.ds.lora.rank, as_they_are),
        ("--ds.load_in_4bit", args.ds.load_in_4bit, as_they_are),
    ]:
        if is_set:
            raise Error(f"Shoal's weight sync cannot honour {setting}: {reason}. Leave it out.")


def _replace_sync() -> None:
    ppo_actor.ActorPPOTrainer._init_vllm_sync_group = lambda trainer, backend: None
    ppo_actor.ActorPPOTrainer._shoal_engines = None
    ppo_actor.ActorPPOTrainer.broadcast_to_vllm = _push


def _push(trainer: Any) -> None:
    torch.cuda.empty_cache()  # a colocated engine may need room for a whole tensor
    engines = [] if torch.distributed.get_rank() else trainer.vllm_engines
    if trainer._shoal_engines is None:  # only now are offloaded weights back, and the engines awake
        trainer._shoal_engines = vllm.connect(
            source_of(trainer.actor, trainer.args.ds),
            *(functools.partial(_call, engine) for engine in engines),
            group=torch.distributed.group.WORLD,
        )
    trainer._shoal_engines.push()
    if trainer.args.vllm.enable_prefix_caching:
        ray.get([engine.reset_prefix_cache.remote() for engine in engines])
    torch.cuda.empty_cache()  # and its KV cache wakes next
    torch.distributed.barrier()


def _call(engine: Any, method: str, args: tuple[Any, ...]) -> Any:
    return ray.get(engine.collective_rpc.remote(method, args))
