"""AReaL's RL trainer, in the driver."""

from __future__ import annotations

import contextlib
import copy
import pkgutil
import threading
from typing import Any

from areal import PPOTrainer
from areal.api.cli_args import vLLMConfig
from areal.infra.scheduler import exceptions
from areal.utils.environ import is_single_controller

import shoal

from .. import vllm
from .._interface import require
from ._scheduler import ShoalScheduler

require(
    "AReaL",
    {
        "areal:PPOTrainer._init_scheduler": [],
        "areal:PPOTrainer._validate_cfg": [],
        "areal:PPOTrainer._create_train_engine": ["actor_config", "alloc"],
        "areal:PPOTrainer._init_rollout": ["rollout_config"],
        "areal:RolloutController._proxy_role": [],
        "areal.infra.workflow_executor:BatchTaskDispatcher._set_thread_exception": ["exc"],
    },
)

_ACTOR = {
    "areal.engine:FSDPPPOActor._init_weight_update_from_distributed": ["meta"],
    "areal.engine:FSDPPPOActor._update_weights_from_distributed": ["meta"],
    "areal.engine:FSDPPPOActor._offload_aware_context": [],
    "areal.trainer.ppo.actor:PPOActorController.connect_engine": ["rollout", "meta"],
}
_CHECK_SECONDS = 1.0


class ShoalPPOTrainer(PPOTrainer):  # type: ignore[misc]
    """`areal.PPOTrainer`, with its roles on meshes and its weights on Shoal.

    Args:
        cluster: By default it starts a run, on the engine that `scheduler.type` names, and ends it.
        shoal_weights: If false, they move by AReaL's own means, as `actor.weight_update_mode` says.
        options: More options for each role's `spawn`, such as `threads` or `preload`.
    """

    __module__ = "shoal.integrations.areal"

    def __init__(
        self,
        config: Any,
        train_dataset: Any = None,
        valid_dataset: Any = None,
        *,
        cluster: shoal.Cluster | None = None,
        shoal_weights: bool = True,
        **options: Any,
    ) -> None:
        if not is_single_controller():
            raise shoal.Error("ShoalPPOTrainer starts its own workers. Run it without AReaL's SPMD launcher.")
        self._shoal_weights, self._is_closing = shoal_weights, threading.Event()
        with contextlib.ExitStack() as undo:
            if cluster is None:
                cluster = undo.enter_context(shoal.start(config.scheduler.type or "auto"))
            self._scheduler = ShoalScheduler(cluster, config, **options)
            undo.callback(self._scheduler.delete_workers)
            config = copy.copy(config)
            config.scheduler, config.vllm = copy.copy(config.scheduler), copy.copy(config.vllm)
            config.scheduler.type = None  # at "ray", AReaL refuses agents, which its own scheduler cannot run
            super().__init__(config, train_dataset, valid_dataset)
            self._undo = undo.pop_all()
        for rollout in self.rollout, self.eval_rollout:
            if hasattr(rollout, "_proxy_role"):  # which a v2 controller has not
                threading.Thread(target=self._watch, args=[rollout], name="shoal-areal", daemon=True).start()

    def close(self) -> None:
        self._is_closing.set()
        with self._undo:
            super().close()

    def _init_scheduler(self) -> ShoalScheduler:
        return self._scheduler

    def _validate_cfg(self) -> None:
        super()._validate_cfg()
        if self._shoal_weights:
            self._refuse_unfit_settings()
            self.config.vllm.worker_extension_cls = _extension_for(self.config.vllm.worker_extension_cls)

    def _refuse_unfit_settings(self) -> None:
        actor = self.config.actor
        settings = {
            "actor.backend": (self.actor_alloc.backend, "fsdp"),
            "rollout.backend": (self.rollout_alloc.backend, "vllm"),
            "actor.weight_update_mode": (actor.weight_update_mode, "xccl"),
            "actor.use_lora": (actor.use_lora, False),
            "actor._version": (actor._version, "v1"),
            "vllm.enable_sleep_mode": (self.config.vllm.enable_sleep_mode, False),
        }
        if unfit := [f"{name} is {has}, not {fit}" for name, (has, fit) in settings.items() if has != fit]:
            raise shoal.Error(
                f"Shoal cannot move this job's weights: {'; '.join(unfit)}. "
                "Change that, or give shoal_weights=False to leave them to AReaL."
            )

    def _create_train_engine(self, actor_config: Any, alloc: Any) -> Any:
        if not self._shoal_weights or alloc is not self.actor_alloc:  # the reference and teacher send nothing
            return super()._create_train_engine(actor_config, alloc)
        require("AReaL", _ACTOR)
        from ._actor import Actor

        actor = Actor.as_controller(actor_config, self.scheduler)
        actor.create_process_group(parallel_strategy=alloc.parallel)
        return actor

    def _init_rollout(self, rollout_config: Any, *args: Any, **kwargs: Any) -> Any:
        if self._shoal_weights:
            rollout_config = copy.deepcopy(rollout_config)
            for spec in rollout_config.scheduling_spec:
                spec.env_vars["VLLM_SERVER_DEV_MODE"] = "1"  # for the route to its workers
        return super()._init_rollout(rollout_config, *args, **kwargs)

    def _watch(self, rollout: Any) -> None:
        """AReaL takes a worker's death for a failed rollout, and would go on waiting for a batch."""
        try:
            while not self._is_closing.wait(_CHECK_SECONDS):
                self._scheduler.raise_death(rollout._worker_role)
                self._scheduler.raise_death(rollout._proxy_role)
        except (exceptions.SchedulerError, shoal.Error) as error:
            if not self._is_closing.is_set():
                rollout.dispatcher._set_thread_exception(error)


def _extension_for(configured: str) -> str:
    """AReaL's own extension does nothing but update weights."""
    if configured in (vLLMConfig.worker_extension_cls, "", None):
        return vllm.EXTENSION
    if not issubclass(pkgutil.resolve_name(configured), vllm.WorkerExtension):
        raise shoal.Error(f"vllm.worker_extension_cls is {configured}, which must inherit {vllm.EXTENSION}")
    return configured
