"""The sending end, in each of the policy's workers.

SkyRL's own code calls it, and goes on pausing, waking and offloading around it.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from shoal import Error

from .. import vllm
from .._interface import require
from ..vllm._clients import ServerClient
from . import _settings

_TRAIN = "skyrl.backends.skyrl_train"
_WORKER = f"{_TRAIN}.workers.worker:Worker"

require("SkyRL", {f"{_WORKER}.init_weight_sync_state": ["inference_engine_client", "inference_engine_cfg"]})

# A worker calls a trainer engine, or in older releases the sender of a transfer strategy.
_HAS_ENGINES = importlib.util.find_spec(f"{_TRAIN}.weight_sync.transfer_strategy") is None
if _HAS_ENGINES:
    require(
        "SkyRL",
        {
            f"{_TRAIN}.weight_sync.weight_senders:SkyrlTrainerCapabilities": [],
            f"{_WORKER}._sync_weights_to_inference_engines": [],
            f"{_WORKER}._build_weight_source": ["dtype", "backend"],
        },
    )
    from skyrl.backends.skyrl_train.weight_sync.weight_senders import SkyrlTrainerCapabilities as StockSender
else:
    require("SkyRL", {f"{_TRAIN}.weight_sync:WeightTransferSender.send_chunks": []})
    from skyrl.backends.skyrl_train.weight_sync import WeightTransferSender as StockSender

from skyrl.backends.skyrl_train.workers.worker import Worker  # noqa: E402
from skyrl.env_vars import SKYRL_WORKER_NCCL_TIMEOUT_IN_S  # noqa: E402


class ShoalWorker(Worker):  # type: ignore[misc]
    async def init_weight_sync_state(self, inference_engine_client: Any, inference_engine_cfg: Any) -> None:
        _settings.check(self.cfg, inference_engine_cfg)
        name = "_weight_sync_engine" if _HAS_ENGINES else "_weight_transfer_sender"
        if earlier := getattr(self, name, None):
            earlier.teardown()
        dtype = getattr(torch, inference_engine_cfg.model_dtype)
        setattr(self, name, _Sender(self, inference_engine_client.server_urls, dtype))
        self._weight_sync_inference_client = inference_engine_client


class _Sender(StockSender):  # type: ignore[misc]
    """It connects at its first sync. Until then a colocated model is offloaded, and the engines sleep."""

    def __init__(self, worker: Any, urls: list[str], dtype: torch.dtype) -> None:
        self._worker, self._urls, self._dtype = worker, urls, dtype
        self._connection: vllm.Connection | None = None

    def send_weights(self) -> None:
        if self._connection is None:
            # Given a URL, Shoal would empty the server's caches, which SkyRL has a setting to keep.
            engines = [functools.partial(_call_workers, url) for url in self._urls if dist.get_rank() == 0]
            self._connection = vllm.connect(self._source(), *engines, group=dist.group.WORLD)
        self._connection.push(timeout=SKYRL_WORKER_NCCL_TIMEOUT_IN_S)

    async def send_chunks(self, chunks: Any, weight_metadata: Any = None, **_: Any) -> None:
        """`chunks` would gather whole tensors, but only if it were read."""
        self.send_weights()

    def teardown(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    shutdown = teardown

    def _source(self) -> Any:
        if self._worker.cfg.strategy != "fsdp":
            return self._gathered
        # With the names and the order of SkyRL's own sync. The order decides what a tied tensor gets.
        prefix = "language_model." if self._worker._is_multimodal_lm_only else ""
        return functools.partial(self._worker.model.model.state_dict, prefix=prefix)

    def _gathered(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Only Megatron's bridge knows a checkpoint's names, and it yields whole tensors."""
        if _HAS_ENGINES:
            source = self._worker._build_weight_source(self._dtype, "nccl")
            yield from source.iter_full() if hasattr(source, "iter_full") else source
        else:
            for chunk in self._worker.weight_extractor.extract_weights(self._dtype):
                yield from zip(chunk.names, chunk.tensors, strict=True)


def _call_workers(url: str, method: str, args: tuple[Any, ...]) -> Any:
    try:
        return ServerClient(url).call(method, *args)
    except Exception as error:
        problem = f"its server at {url}: {str(error) or repr(error)}"
        if "shoal_describe" in problem:
            problem += (
                f"\n{_settings.ENGINE}.engine_init_kwargs.worker_extension_cls has to be "
                f"{_settings.EXTENSION}, or a subclass."
            )
        raise Error(problem) from error
