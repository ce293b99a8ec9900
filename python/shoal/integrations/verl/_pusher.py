"""A trainer rank's part in the pushes to one set of verl's vLLM servers."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import ray
import torch
import torch.distributed as dist

from shoal import weights
from shoal.integrations import vllm

from ._whole_tensors import Pairs


class Pusher:
    """All ranks push together.

    Args:
        trainer: verl's training engine.
        servers: The handles of those that this rank calls. Each gets weights from all ranks.
    """

    def __init__(self, trainer: Any, servers: Sequence[Any], timeout: float | None) -> None:
        self._trainer, self._servers, self._timeout = trainer, servers, timeout
        self._connection: vllm.Connection | None = None
        self._unread: Pairs | None = None

    async def push(self, pairs: Pairs, global_steps: int | None) -> weights.Report:
        """`pairs` gathers whole tensors as it is read. Under FSDP2 it is left unread."""
        self._unread = pairs
        if torch.accelerator.is_available():  # verl 0.9 may still be copying offloaded shards to the host
            torch.accelerator.synchronize()
        try:
            # On the loop's own thread, as verl sends: that is the one whose device it has set.
            self._connection = self._connection or self._connect()
            report = self._connection.push(timeout=self._timeout)
        finally:
            self._unread = None
        await asyncio.gather(*(server.clear_kv_cache.remote() for server in self._servers))
        if global_steps is not None:
            await asyncio.gather(*(server.set_global_steps.remote(global_steps) for server in self._servers))
        return report

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _connect(self) -> vllm.Connection:
        trainer = self._trainer
        has_shards = trainer.engine_config.strategy == "fsdp2" and not hasattr(trainer.module, "peft_config")
        engines = [functools.partial(_call_workers, server) for server in self._servers]
        return vllm.connect(trainer.module if has_shards else self._gather, *engines, group=dist.group.WORLD)

    def _gather(self) -> Iterator[tuple[str, torch.Tensor]]:
        pairs, self._unread = self._unread, None
        yield from pairs or self._trainer.get_per_tensor_param()[0]


def _call_workers(server: Any, method: str, args: tuple[Any, ...]) -> Any:
    return ray.get(server.collective_rpc.remote(method, args=args))
