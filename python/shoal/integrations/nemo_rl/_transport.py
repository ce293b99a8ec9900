"""NeMo-RL's checkpoint engine, of which each policy rank and each vLLM worker has one."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import torch

from shoal import Error

from .._interface import require
from ._generation import GenerationSide
from ._policy import PolicySide

_ENGINE = "nemo_rl.utils.checkpoint_engines.base:CheckpointEngine"
_TOPOLOGY = ["train_world_size", "rollout_world_size", "metadata"]
require(
    "NeMo-RL",
    {
        f"{_ENGINE}.prepare": ["self"],
        f"{_ENGINE}.init_policy_process_group": ["worker_rank", *_TOPOLOGY],
        f"{_ENGINE}.init_rollout_process_group": ["rollout_rank", *_TOPOLOGY],
        f"{_ENGINE}.send_weights": ["weights"],
        f"{_ENGINE}.receive_weight_batches": ["self"],
    },
)

from nemo_rl.utils.checkpoint_engines.base import CheckpointEngine  # noqa: E402


class Transport(CheckpointEngine):  # type: ignore[misc]
    """Moves the policy's weights from all its ranks into every vLLM worker, on any hosts.

    Args:
        bucket_size: NeMo-RL works it out. It bounds the bytes that NeMo-RL's own loader is given at a time.
        timeout: Seconds to wait for other workers without progress. A dead one is noticed without it.
        device: Use NeMo-RL's own loader in any case, and have whole tensors arrive there for it.
        release_after_refit: NeMo-RL acts on it, by calling `finalize` after each refit.
    """

    __module__ = "shoal.integrations.nemo_rl"

    def __init__(
        self,
        bucket_size: int,
        *,
        timeout: float | None = None,
        device: str | None = None,
        release_after_refit: bool = False,
    ) -> None:
        if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
            raise ValueError(f"timeout in refit_cfg must be seconds above 0, or null; not {timeout!r}")
        try:
            self._device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError):
            raise ValueError(
                f"device in refit_cfg must be one of torch's, such as cuda; not {device!r}"
            ) from None
        self._bucket_size, self._timeout = bucket_size, timeout
        self._side: Any = None

    def prepare(self) -> dict[str, Any]:
        self.finalize()
        worker = self._worker()
        side = (
            GenerationSide(worker, self._bucket_size, self._device)
            if hasattr(worker, "vllm_config")
            else PolicySide(worker, self._timeout)
        )
        self._side = side
        return side.metadata()

    def init_policy_process_group(
        self, *, worker_rank: int, train_world_size: int, rollout_world_size: int, metadata: list[Any]
    ) -> None:
        self._prepared().connect(metadata[train_world_size:])

    def init_rollout_process_group(
        self, *, rollout_rank: int, train_world_size: int, rollout_world_size: int, metadata: list[Any]
    ) -> None:
        self._prepared().connect(metadata[0], metadata[train_world_size:])

    async def send_weights(self, weights: Iterator[tuple[str, Any]]) -> None:
        """It holds the actor's loop, as NeMo-RL's plain methods do, so that no other call sees half of it."""
        self._prepared().send(weights)

    async def receive_weight_batches(self) -> AsyncGenerator[list[tuple[str, Any]], None]:
        """Yields none: the weights are in place when it ends."""
        self._prepared().serve()
        return
        yield

    def finalize(self) -> None:
        if self._side:
            self._side.close()
        self._side = None

    def _prepared(self) -> Any:
        if not self._side:
            raise Error("this worker's transport is not prepared; call init_communicator() first")
        return self._side

    def _worker(self) -> Any:
        """NeMo-RL does not say whose engine this is, and shards can be had only from the worker's model."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if getattr(caller := frame.f_locals.get("self"), "checkpoint_engine", None) is self:
                return caller
        raise Error("Shoal's transport must be prepared by the NeMo-RL worker whose checkpoint_engine it is")
