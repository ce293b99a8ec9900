"""The trainer's rank 0 sends, as it does in OpenRLHF. The other ranks only take part in gathering."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import deepspeed
import ray
import torch
from openrlhf.trainer.ray import ppo_actor

from shoal import weights

from ..vllm import Engines
from ._tensors import as_in_checkpoint, gathered

_Stock: Any = ppo_actor.PolicyModelActor.__ray_actor_class__


def install() -> None:
    class PolicyModelActor(_Stock):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            _replace_sync()  # here, since the trainer is made in the actor's process
            super().__init__(*args, **kwargs)

    ppo_actor.PolicyModelActor = ray.remote(num_gpus=1)(PolicyModelActor)


def _replace_sync() -> None:
    ppo_actor.ActorPPOTrainer._init_vllm_sync_group = lambda trainer, backend: None
    ppo_actor.ActorPPOTrainer._shoal_sync = None
    ppo_actor.ActorPPOTrainer.broadcast_to_vllm = _broadcast


def _broadcast(trainer: Any) -> None:
    torch.cuda.empty_cache()  # a colocated engine needs room for each tensor
    trainer._shoal_sync = trainer._shoal_sync or _Sync(trainer)
    trainer._shoal_sync.push()
    torch.distributed.barrier()


class _Sync:
    """Made at the first push, when offloaded weights are back and the engines are awake."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._sender = weights.Sender(self._weights) if torch.distributed.get_rank() == 0 else None
        self._engines = Engines(*(functools.partial(_call, engine) for engine in trainer.vllm_engines))
        if self._sender:
            self._engines.connect(self._sender)
        else:
            self._help_gather()

    def push(self) -> None:
        if not self._sender:
            self._help_gather()
            return
        self._engines.push(self._sender)
        if self._trainer.args.vllm.enable_prefix_caching:
            ray.get([engine.reset_prefix_cache.remote() for engine in self._trainer.vllm_engines])

    def _help_gather(self) -> None:
        for _ in self._weights():
            pass

    def _weights(self) -> dict[str, Any] | Iterator[tuple[str, Any]]:
        actor, settings = self._trainer.actor, self._trainer.args.ds
        model = actor.model.module
        parameters = dict(model.named_parameters())
        if getattr(actor, "is_vlm", False):  # whose vision tower may be frozen
            parameters = {name: one for name, one in parameters.items() if one.requires_grad}
        if settings.tensor_parallel_size > 1:
            layers = deepspeed.module_inject.layers
            return gathered(model, parameters, lambda some: layers.GatherReplacedLayerParams(some, model))
        if settings.zero_stage == 3:
            return gathered(model, parameters, deepspeed.zero.GatheredParameters)
        return as_in_checkpoint(model, parameters)


def _call(engine: Any, method: str, args: tuple[Any, ...]) -> Any:
    return ray.get(engine.collective_rpc.remote(method, args))
