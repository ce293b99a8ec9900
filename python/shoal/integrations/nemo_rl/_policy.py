"""A policy rank's part in a refit. Rank 0 also calls vLLM's workers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from shoal import Error

from .._interface import require
from ..vllm import Connection, connect
from ..vllm._checkpoint import Checkpoint
from ..vllm._engine_group import TIMEOUT
from ..vllm._ranks import Ranks
from . import _links

Pairs = Iterator[tuple[str, torch.Tensor]]

_MIXINS = "nemo_rl.models.policy.workers.checkpoint_engine"


class PolicySide:
    def __init__(self, worker: Any, timeout: float | None) -> None:
        require(
            "NeMo-RL",
            {
                f"{_MIXINS}:PolicyCheckpointEngineMixin._checkpoint_engine_weight_iterator": ["self"],
                f"{_MIXINS}:PolicyCheckpointEngineMixin._prepare_checkpoint_engine_weight_send": ["self"],
                f"{_MIXINS}:PolicyCheckpointEngineMixin._finalize_checkpoint_engine_weight_send": ["self"],
                f"{_MIXINS}:DTensorCheckpointEngineSendMixin": [],
            },
        )
        self._worker, self._timeout = worker, timeout
        self._listener = None if dist.get_rank() else _links.Listener(os.environ["MASTER_ADDR"])
        self._links: list[_links.Link] = []
        self._connection: Connection | None = None
        self._given: Pairs | None = None
        self._way = ""

    def metadata(self) -> dict[str, Any]:
        return {"invitation": self._listener and self._listener.invitation}

    def connect(self, workers: list[dict[str, Any]]) -> None:
        engines: list[Callable[..., Any]] = []

        def accept() -> None:
            if self._listener:
                names = {worker["ticket"]: worker["name"] for worker in workers}
                self._links = self._listener.accept(names, self._timeout or TIMEOUT)
                engines.extend(_engines(self._links, workers))

        with self._served():
            Ranks(dist.group.WORLD).on_each(accept)
            self._worker._prepare_checkpoint_engine_weight_send()  # which brings back an offloaded model
            try:
                shards = None if any(worker["whole"] for worker in workers) else shards_of(self._worker)
                self._way = "each rank's shards" if shards else "gathered tensors"
                self._connection = connect(shards or self._gathered, *engines, group=dist.group.WORLD)
            finally:
                self._worker._finalize_checkpoint_engine_weight_send()

    def send(self, given: Pairs) -> None:
        if not self._connection:
            raise Error("an earlier refit failed; call the weight synchronizer's shutdown() before the next")
        self._given = given
        with self._served():
            report = self._connection.push(timeout=self._timeout)
        if self._links:  # NeMo-RL's own line counts only the batches that a transport yields
            print(
                f"[Shoal refit] {report.bytes_moved} bytes in {report.seconds:.3f}s, from {self._way}",
                flush=True,
            )

    def close(self) -> None:
        for part in self._connection, self._listener, *self._links:
            if part:
                part.close()
        self._connection, self._links = None, []

    def _gathered(self) -> Pairs:
        """Only the generator that NeMo-RL gives has this refit's scales for an FP8 cache."""
        given, self._given = self._given, None
        return given or self._worker._checkpoint_engine_weight_iterator()

    @contextlib.contextmanager
    def _served(self) -> Iterator[None]:
        """vLLM's workers answer calls until this block ends."""
        try:
            with torch.no_grad():
                yield
            for link in self._links:
                link.send(None)
        except BaseException:
            self.close()
            raise
        finally:
            self._given = None


def shards_of(worker: Any) -> Checkpoint | None:
    """None where only NeMo-RL's gathering gives the checkpoint's tensors: Megatron's, or with LoRA merged."""
    from nemo_rl.models.policy.workers.checkpoint_engine import DTensorCheckpointEngineSendMixin

    if not isinstance(worker, DTensorCheckpointEngineSendMixin) or getattr(worker, "lora_enabled", False):
        return None
    if adapter := getattr(worker.model, "state_dict_adapter", None):
        checkpoint = Checkpoint(worker.model, functools.partial(_adapted, adapter))
        return None if checkpoint.gathered else checkpoint  # it would hold all those at once
    return Checkpoint(worker.model)


def _adapted(adapter: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Automodel's own models have other names than the checkpoint, and stack their experts."""
    options = {"exclude_key_regex": r".*_extra_state.*", "quantization": False}
    parts = (adapter.convert_single_tensor_to_hf(name, one, **options) for name, one in tensors.items())
    return dict(itertools.chain.from_iterable(parts))


def _engines(links: list[_links.Link], workers: list[dict[str, Any]]) -> Iterator[Callable[..., Any]]:
    """NeMo-RL lists the workers engine by engine, each with its rank there."""
    firsts = [index for index, worker in enumerate(workers) if worker["rank"] == 0]
    for start, end in itertools.pairwise([*firsts, len(workers)]):
        yield _links.collective_rpc(links[start:end], [worker["name"] for worker in workers[start:end]])
