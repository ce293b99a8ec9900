"""An engine inside a Shoal actor, as the target of a channel."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shoal import Error

from . import _adapters, _checkpoint, _worker_state
from ._clients import LlmClient
from ._load_plan import plan_loads


class ChannelTarget:
    """Gives `weights.connect` a target's function and its `after` hook, under the trainer's own names.

    Args:
        llm: Whose worker is this process: its only one, or one rank under vLLM's "external_launcher".
        model: Like the trainer's. Only names and shapes count, so it may be on the meta device.
        adapter: For a PEFT model, the name under which the engine serves its LoRA adapter. Pushes then
            write only that, into the model's own adapter, which must not be on the meta device.

    Attributes:
        lora_request: What a request must carry to get the pushed weights. None without an adapter.
    """

    __module__ = "shoal.integrations.vllm"

    def __init__(self, llm: Any, model: torch.nn.Module, *, adapter: str | None = None) -> None:
        executor = getattr(llm.llm_engine, "model_executor", None)
        if not hasattr(executor, "driver_worker"):
            raise Error(
                "this LLM's workers are other processes. Use connect(), or give it one worker "
                "and set VLLM_ENABLE_V1_MULTIPROCESSING=0."
            )
        _checkpoint.check_adapter_name(model, adapter)
        self._worker = worker = executor.driver_worker  # type: ignore[union-attr]
        self._client = LlmClient("the vLLM engine", llm)
        self._part = _Model(worker, model) if adapter is None else _Adapter(worker, model, adapter)
        self.lora_request: Any = None if adapter is None else _adapters.request(adapter)

    def weights(self) -> dict[str, Any]:
        """Views of the live parameters, and on the same device a copy of each that vLLM has to reload."""
        _worker_state.require_awake(self._worker)
        return self._part.tensors

    def pushed(self, version: int) -> None:
        # A refused push ends here too. An equal version does not show one: a new channel starts at 1 again.
        if version and "weights" not in _worker_state.sleeping(self._worker):
            self._part.load()
            self._client.pushed(version)


class _Model:
    def __init__(self, worker: Any, model: torch.nn.Module) -> None:
        self._worker = worker
        self._convert = functools.partial(_checkpoint.as_in_checkpoint, model)
        specs = {name: (worker.model_config.dtype, one.shape) for name, one in model.named_parameters()}
        with _worker_state.configured(worker):
            self._plan = plan_loads(worker.get_model(), specs, self._convert)
        self._plan.require_whole()
        self._whole = {
            name: torch.empty(specs[name][1], dtype=specs[name][0], device=worker.device)
            for name in self._plan.reloaded
        }
        self.tensors: dict[str, Any] = self._plan.in_place | self._whole

    def load(self) -> None:
        worker = self._worker
        tensors = self._convert(self._whole).items() if self._whole else None
        _worker_state.refuse_steps(worker, self._plan.writes)
        with _worker_state.configured(worker):
            self._plan.finish(worker.get_model(), worker.model_config, tensors)
        _worker_state.allow_steps(worker, self._plan.writes)


class _Adapter:
    def __init__(self, worker: Any, model: torch.nn.Module, name: str) -> None:
        _adapters.require_enabled(worker)
        self._worker, self._model, self._name = worker, model, name
        self._config = _checkpoint.adapter_config(model)
        self.tensors = {name: one.detach() for name, one in model.named_parameters() if one.requires_grad}
        if not self.tensors or any(tensor.is_meta for tensor in self.tensors.values()):
            raise Error("pushes write into this model's adapter, so it must be trainable and have values")
        self.load()

    def load(self) -> None:
        tensors = _checkpoint.adapter_tensors(self._model)
        _adapters.of(self._worker.model_runner.lora_manager).replace(self._name, self._config, tensors)
        self._worker.add_lora(_adapters.request(self._name, load_inplace=True))
