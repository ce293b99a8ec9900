"""An engine inside a Shoal actor, as the target of a channel."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shoal import Error

from . import _checkpoint, _worker_state
from ._clients import LlmClient
from ._load_plan import plan_loads


class ChannelTarget:
    """Gives `weights.connect` a target's function and its `after` hook, under the trainer's own names.

    Args:
        llm: With one worker, in this process, as VLLM_ENABLE_V1_MULTIPROCESSING=0 makes it.
        model: Like the trainer's. Only names and shapes count, so it may be on the meta device.
    """

    __module__ = "shoal.integrations.vllm"

    def __init__(self, llm: Any, model: torch.nn.Module) -> None:
        from vllm.config import set_current_vllm_config

        executor = getattr(llm.llm_engine, "model_executor", None)
        if not hasattr(executor, "driver_worker"):
            raise Error(
                "this LLM's workers are other processes. Use connect(), or give it one worker "
                "and set VLLM_ENABLE_V1_MULTIPROCESSING=0."
            )
        self._worker = worker = executor.driver_worker  # type: ignore[union-attr]
        self._client = LlmClient("the vLLM engine", llm)
        self._convert = functools.partial(_checkpoint.as_in_checkpoint, model)
        specs = {name: (worker.model_config.dtype, one.shape) for name, one in model.named_parameters()}
        self._configured = functools.partial(set_current_vllm_config, worker.vllm_config)
        with self._configured():
            self._plan = plan_loads(worker.get_model(), specs, self._convert)
        self._plan.require_whole()
        self._whole = {
            name: torch.empty(specs[name][1], dtype=specs[name][0], device=worker.device)
            for name in self._plan.reloaded
        }

    def weights(self) -> dict[str, Any]:
        """Views of the live parameters, and on the same device a copy of each that vLLM has to reload."""
        _worker_state.require_awake(self._worker)
        return self._plan.in_place | self._whole

    def pushed(self, version: int) -> None:
        worker = self._worker
        # A refused push ends here too. An equal version does not show one: a new channel starts at 1 again.
        if not version or "weights" in _worker_state.sleeping(worker):
            return
        tensors = self._convert(self._whole).items() if self._whole else None
        _worker_state.refuse_steps(worker, self._plan.writes)
        with self._configured():
            self._plan.finish(worker.get_model(), worker.model_config, tensors)
        _worker_state.allow_steps(worker, self._plan.writes)
        self._client.pushed(version)
