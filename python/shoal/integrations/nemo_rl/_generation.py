"""A vLLM worker's part in a refit."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal import weights

from .._interface import require
from ..vllm import WorkerExtension, _worker_state
from ..vllm._targets import ModelTarget, Target
from . import _links

_EXTENSION = "nemo_rl.models.generation.vllm.vllm_backend:VllmInternalWorkerExtension"


class GenerationSide:
    def __init__(self, worker: Any, batch_bytes: int, device: torch.device | None) -> None:
        require(
            "NeMo-RL",
            {
                f"{_EXTENSION}._load_weights": ["weights"],
                f"{_EXTENSION}._weight_update_lifecycle": ["transport"],
                f"{_EXTENSION}._get_drafter_model": ["self"],
            },
        )
        if not isinstance(worker, WorkerExtension):  # NeMo-RL takes vLLM's one place for an extension
            type(worker).__bases__ += (WorkerExtension,)
        self._worker, self._batch_bytes = worker, batch_bytes
        # A plain "cuda" gets its index here, since other threads have another current GPU.
        self._device = worker.device if device is None else torch.empty(0, device=device).device
        self._wants_whole = device is not None or _needs_own_loader(worker)
        self._ticket = _links.new_ticket()
        self._link: _links.Link | None = None

    def metadata(self) -> dict[str, Any]:
        name = f"the vLLM worker on {socket.gethostname()} (pid {os.getpid()})"
        return {"name": name, "ticket": self._ticket, "whole": self._wants_whole}

    def connect(self, first_rank: dict[str, Any], workers: list[dict[str, Any]]) -> None:
        is_whole = any(worker["whole"] for worker in workers)
        target = (
            functools.partial(_LoaderTarget, self._batch_bytes, self._device) if is_whole else ModelTarget
        )
        self._worker._shoal_model_target = target
        self._link = _links.dial(first_rank["invitation"], self._ticket)
        self.serve()

    def serve(self) -> None:
        if self._link:
            _links.answer(self._link, self._worker)

    def close(self) -> None:
        if self._link:
            self._link.close()
        while self._worker._shoal_targets:
            self._worker._shoal_targets.popitem()[1].close()


def _needs_own_loader(worker: Any) -> bool:
    """NeMo-RL's quantizes, feeds a draft model, and renames Gemma 3's vision tower. vLLM's does none."""
    from nemo_rl.models.generation.vllm.vllm_backend import VllmInternalWorkerExtension

    return (
        worker.vllm_config.quant_config is not None
        or worker._get_drafter_model() is not None
        or "Gemma3ForConditionalGeneration" in worker.model_config.architectures
        or type(worker)._load_weights is not VllmInternalWorkerExtension._load_weights
    )


class _LoaderTarget(Target):
    """Gives whole tensors to NeMo-RL's loader, which takes long to start on each batch."""

    def __init__(
        self,
        batch_bytes: int,
        device: torch.device,
        worker: Any,
        senders: Sequence[weights.Description],
        **_: Any,
    ) -> None:
        super().__init__(worker)
        self._batch_bytes = batch_bytes
        self.whole, self.whole_names = weights.Receiver(device=device), list(senders[0].tensors())
        self.writes = _worker_state.Writes(dict.fromkeys(self.whole_names, frozenset()))

    def _receive(self, timeout: float | None) -> None:
        with contextlib.closing(self._whole_tensors(timeout)) as pairs:
            # A push that fails before its first tensor has changed nothing.
            arriving = itertools.chain(iter(list(itertools.islice(pairs, 1))), pairs)
            _worker_state.refuse_steps(self._worker, self.writes)
            # As in NeMo-RL's default refit. It rebuilds what vLLM derives from the weights, or repacks.
            with self._worker._weight_update_lifecycle("collective") as finalize:
                self._load(arriving)
                finalize()

    def _load(self, pairs: Iterator[tuple[str, Tensor]]) -> None:
        batch: list[tuple[str, Tensor]] = []
        loaded_bytes = 0
        for pair in pairs:
            batch.append(pair)
            if self.bytes_moved - loaded_bytes >= self._batch_bytes:
                self._worker._load_weights(batch)
                batch, loaded_bytes = [], self.bytes_moved
        if batch:
            self._worker._load_weights(batch)
