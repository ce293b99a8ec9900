"""verl's checkpoint engine "shoal"."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from shoal import Error

from .._interface import require
from . import plugin
from ._whole_tensors import Pairs, Receiving, Sending

if TYPE_CHECKING:
    from ._pusher import Pusher

_BASE = "verl.checkpoint_engine.base:CheckpointEngine"
_SERVER = "verl.workers.rollout.vllm_rollout.vllm_async_server:vLLMHttpServer"
_ENGINES = {
    f"{_BASE}.build_topology": ["actor_wg_world_size", "rollout_world_size", "metadata"],
    f"{_BASE}.send_weights": ["weights", "global_steps"],
    f"{_BASE}.receive_weights": ["global_steps"],
}
_ROLLOUTS = {
    "verl.workers.rollout.vllm_rollout:ServerAdapter._ensure_server_handle": [],
    "verl.workers.rollout.vllm_rollout:ServerAdapter.update_weights": ["weights", "global_steps"],
    "verl.workers.rollout.vllm_rollout.utils:vLLMColocateWorkerExtension": [],
    f"{_SERVER}._get_worker_extension_cls": [],
    f"{_SERVER}.collective_rpc": ["method", "args"],
    f"{_SERVER}.clear_kv_cache": [],
    f"{_SERVER}.set_global_steps": ["global_steps"],
}


class ShoalCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """Every trainer rank pushes into vLLM's workers, or else to verl's loader. verl's workers make it.

    Args:
        bucket_size: verl gives this to every engine. There is no bucket.
        is_master: Likewise.
        device: Use verl's loader in any case, and have tensors arrive there for it.
        timeout: Seconds to wait for other ends without progress.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        device: Any = None,
        timeout: float | None = None,
        **others: Any,
    ) -> None:
        require("verl", _ENGINES)
        if others:
            raise Error(f"engine_kwargs.shoal takes only device and timeout, not {', '.join(others)}")
        self._worker, self._timeout = plugin.worker_being_built.get(), timeout
        if self._worker is None:
            raise Error(
                "Shoal's checkpoint engine must be made by verl's ActorRolloutRefWorker.init_model or "
                "CheckpointEngineWorker, and its plugin loaded before those start. Install Shoal on every "
                f"node, or set VERL_USE_EXTERNAL_MODULES={plugin.__name__} there."
            )
        self._separate: Pusher | None = None
        self._colocated: Pusher | None = None
        self._servers: list[Any] = []  # the separate ones
        self._is_trainer = hasattr(self._worker, "actor")
        self._whole: Any = None  # this rank's end, if verl's loader is or may be needed
        if not self._is_trainer:
            self._whole = Receiving(device, timeout)
            return
        from ._settings import needs_verls_loader

        if needs_verls_loader(self._worker, device):
            self._whole = Sending(self._worker.actor.engine, timeout)
        elif self._worker.rollout is not None:
            # For colocated servers, verl passes by the checkpoint engine and hands its weights to this.
            require("verl", _ROLLOUTS)
            self._worker.rollout.update_weights = self._push_colocated

    def prepare(self) -> dict[str, Any]:
        """A server's worker does not know the trainer's settings, so it offers both ways."""
        adapter = getattr(self._worker, "server_adapter", None)
        has_server = hasattr(adapter, "_ensure_server_handle")
        return {
            "servers": _servers_led_by(adapter) if has_server else [],
            "end": self._whole and self._whole.describe(),
        }

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        if metadata[0]["end"]:
            name, value = "ends", [one["end"] for one in metadata]
        else:
            require("verl", _ROLLOUTS)  # here in the driver, which has imported those modules already
            name, value = "servers", [server for one in metadata for server in one["servers"]]
        return {name: [value] * actor_wg_world_size}, {name: [value] * rollout_world_size}

    def init_process_group(self, servers: list[Any] | None = None, ends: list[Any] | None = None) -> None:
        """A connection to servers lasts until replicas come or go."""
        if ends:
            self._whole.connect(ends)
        elif not self._is_trainer:
            self._worker.server_adapter.update_weights = _stand_by
        elif servers is not None and servers != self._servers:
            if self._separate:
                self._separate.close()
            self._separate = self._pusher(servers[dist.get_rank() :: dist.get_world_size()])
            self._servers = servers

    async def send_weights(self, weights: Pairs, global_steps: int | None = None) -> dict[str, float]:
        """Returns metrics, which verl logs."""
        if self._whole:
            return {"shoal/push_seconds": self._whole.send(weights).seconds}
        if self._separate is None:
            raise Error("the checkpoint engine knows of no server; update through CheckpointEngineManager")
        report = await self._separate.push(weights, global_steps)
        return {"shoal/bytes_moved": report.bytes_moved, "shoal/push_seconds": report.seconds}

    def receive_weights(self, global_steps: int | None = None) -> Any:
        """Only verl's loader reads it."""
        return self._whole.tensors()

    def finalize(self) -> None:
        if self._whole:
            self._whole.close()

    async def _push_colocated(self, weights: Pairs, global_steps: int | None = None, **lora: Any) -> None:
        self._colocated = self._colocated or self._pusher(_servers_led_by(self._worker.rollout))
        await self._colocated.push(weights, global_steps)

    def _pusher(self, servers: list[Any]) -> Pusher:
        from ._pusher import Pusher  # this module is imported whichever backend is chosen

        return Pusher(self._worker.actor.engine, servers, self._timeout)


def _servers_led_by(adapter: Any) -> list[Any]:
    """Of a server's ranks, verl has only the first call it."""
    return [adapter.server_handle] if adapter._ensure_server_handle() else []


async def _stand_by(*args: Any, **kwargs: Any) -> None:
    """The trainer's ranks load the server."""


CheckpointEngineRegistry.register("shoal")(ShoalCheckpointEngine)
