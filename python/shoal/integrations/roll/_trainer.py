"""A trainer rank's part of an update. ROLL loads, offloads and times around it, as around its own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch
import torch.distributed as dist

from .. import vllm
from .._interface import require
from . import _settings

_ADAPTER = "policy"
_FSDP2 = "roll.distributed.strategy.fsdp2_strategy:FSDP2TrainStrategy"
_MEGATRON = "roll.distributed.strategy.megatron_strategy:MegatronTrainStrategy"
_GATHERING = "roll.third_party.megatron.model_update"


class SendsWeights:
    """Goes first among the bases of a class for `actor_train.worker_cls`."""

    _shoal_sends_weights = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        first = next(base for base in cls.__mro__ if "setup_model_update" in vars(base))
        if not issubclass(first, SendsWeights):
            raise TypeError(
                f"{cls.__name__} would keep ROLL's own update. Put SendsWeights first among its bases."
            )

    def setup_model_update(self: Any, infer_cluster: Any, model_update_name: str) -> None:
        _settings.check(self.pipeline_config)
        is_fsdp2 = self.worker_config.strategy_args.strategy_name == "fsdp2_train"
        self.strategy.weight_updaters[model_update_name] = _Updater(
            _fsdp2_model(self) if is_fsdp2 else _megatron_tensors(self),
            infer_cluster.workers[self.rank :: self.world_size],  # each engine is called by one rank
            adapter=_ADAPTER if _settings.has_lora(self.worker_config) else None,
            timeout=self.worker_config.backend_timeout * 60,
        )


class _Updater:
    def __init__(self, source: Any, engines: list[Any], adapter: str | None, timeout: float) -> None:
        self._source, self._engines, self._adapter, self._timeout = source, engines, adapter, timeout
        self._connection: vllm.Connection | None = None

    def model_update(self) -> dict[str, float]:
        """Returns times for ROLL's log."""
        # An engine that shares its devices sleeps. This wakes only its weights, and keeps ROLL's record.
        ray.get([engine.shoal_call.remote("reload_model") for engine in self._engines])
        if self._connection is None:  # no sooner, since only now are both sides' weights on their devices
            calls = [functools.partial(_call, engine) for engine in self._engines]
            self._connection = vllm.connect(
                self._source, *calls, adapter=self._adapter, group=dist.group.WORLD
            )
        report = self._connection.push(timeout=self._timeout)
        if self._adapter:
            ray.get([engine.shoal_serve_adapter.remote(self._adapter) for engine in self._engines])
        return {"push": report.seconds}


def _call(engine: Any, method: str, args: tuple[Any, ...]) -> Any:
    return ray.get(engine.shoal_call.remote(method, args))


def _fsdp2_model(worker: Any) -> Any:
    require("ROLL", {f"{_FSDP2}.model_update": ["model_update_name"], f"{_FSDP2}.unwrap_model": []})
    return worker.strategy.unwrap_model()


def _megatron_tensors(worker: Any) -> Callable[[], Iterator[tuple[str, torch.Tensor]]]:
    """Only ROLL's converter knows the checkpoint's names and layouts, and it works on whole tensors."""
    interface = {
        f"{_MEGATRON}.model_update": ["model_update_name"],
        f"{_GATHERING}:gather_weights_meta_cross_pp": ["models"],
        f"{_GATHERING}:gather_all_hf_weights": ["models", "buffer_size", "weights_meta"],
    }
    require("ROLL", interface)
    from roll.third_party.megatron import model_update

    models = worker.strategy.models_unwrapped
    size = worker.pipeline_config.model_update_buffer_size_mb * 2**20
    stages = model_update.gather_weights_meta_cross_pp(models)

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        # The last pipeline stage can have a copy of the embedding, which only some ranks leave out.
        seen = {"lm_head.weight"} if models[0].config.tie_embeddings_and_output_weights else set()
        for batch in model_update.gather_all_hf_weights(models, size, stages):
            for name, tensor in batch:
                if name not in seen:
                    seen.add(name)
                    yield name, tensor

    return tensors
