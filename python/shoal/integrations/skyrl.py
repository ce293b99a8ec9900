"""A weight transfer strategy for SkyRL: `with_shoal` for its trainer, and `InferenceWorker` for vLLM."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shoal import Error

from ._channel import Card, End, Pair, drain
from ._versions import require

require("skyrl", "0.3.0", "0.4")

from skyrl.backends.skyrl_train import weight_sync  # noqa: E402
from skyrl.backends.skyrl_train.inference_servers import (  # noqa: E402
    new_inference_worker_wrap,
    spec_decode_utils,
)
from skyrl.env_vars import SKYRL_WORKER_NCCL_TIMEOUT_IN_S  # noqa: E402

__all__ = ["InferenceWorker", "with_shoal"]

_BUCKET_BYTES = 256 << 20


def with_shoal(policy_worker: type) -> type:
    """A subclass of `FSDPPolicyWorkerBase`, or of another policy worker, that syncs through Shoal."""
    from skyrl.backends.skyrl_train.workers.worker import Worker  # too heavy for vLLM's processes

    if not (isinstance(policy_worker, type) and issubclass(policy_worker, Worker)):
        raise TypeError(
            "with_shoal takes a worker class before ray.remote, such as FSDPPolicyWorkerBase; "
            f"not {policy_worker!r}"
        )

    class Selector(Worker):  # type: ignore[misc]
        async def init_weight_sync_state(
            self, inference_engine_client: Any, inference_engine_cfg: Any
        ) -> None:
            workers, _ = await inference_engine_client.get_world_size()
            info = Strategy.create_init_info(inference_engine_cfg, workers)
            self._transfer_strategy_cls = Strategy
            self._weight_transfer_sender = Strategy.create_sender(info, inference_engine_client)
            await self._weight_transfer_sender.connect()

    # In this order it replaces only Worker's method, and each backend still makes its weight extractor.
    return type(policy_worker.__name__, (policy_worker, Selector), {"__module__": __name__})


@dataclass
class InitInfo(weight_sync.WeightSyncInitInfo):  # type: ignore[misc]
    override_existing_receiver: bool
    inference_world_size: int


class Strategy(weight_sync.WeightTransferStrategy):  # type: ignore[misc]
    @staticmethod
    def create_init_info(ie_cfg: Any, inference_world_size: int) -> InitInfo:
        return InitInfo(override_existing_receiver=True, inference_world_size=inference_world_size)

    @staticmethod
    def create_sender(init_info: InitInfo, inference_client: Any) -> Sender:
        return Sender(init_info, inference_client)

    @staticmethod
    def get_vllm_transfer_engine() -> type:
        raise NotImplementedError("Shoal receives in InferenceWorker, and not in a transfer engine of vLLM's")


class Sender(weight_sync.WeightTransferSender):  # type: ignore[misc]
    """Every trainer rank has one, and calls it in step. Rank 0 sends."""

    def __init__(self, init_info: InitInfo, inference_client: Any) -> None:
        self._workers, self._client = init_info.inference_world_size, inference_client
        self._end: End | None = None

    async def connect(self) -> None:
        await self._on_every_rank(self._connect() if dist.get_rank() == 0 else None, iter(()))

    async def send_chunks(self, chunks: Iterable[Any], weight_metadata: Any = None) -> None:
        pairs = (pair for chunk in chunks for pair in zip(chunk.names, chunk.tensors, strict=True))
        await self._on_every_rank(self._send(pairs) if dist.get_rank() == 0 else None, pairs)

    def teardown(self) -> None:
        if self._end:
            self._end.close()
        self._end = None

    async def _on_every_rank(self, work: Awaitable[None] | None, pairs: Iterator[Pair]) -> None:
        """All ranks fail if rank 0 does, or they would wait for it in SkyRL's next collective."""
        failure = None
        try:
            if work:
                await work
        except Exception as error:
            failure = error
            self.teardown()
        await drain(pairs)
        told = [None if failure is None else str(failure) or repr(failure)]
        dist.broadcast_object_list(told, src=0)
        if told[0] is not None:
            raise failure or Error(f"on rank 0: {told[0]}")

    async def _connect(self) -> None:
        advice = (
            " Is generator.inference_engine.engine_init_kwargs.worker_extension_cls set to "
            f"{__name__}.{InferenceWorker.__name__}?"
        )
        cards = [Card.from_text(text) for text in await self._call("shoal_open", advice=advice)]
        if len(cards) != self._workers:
            raise Error(f"SkyRL counts {self._workers} inference workers, but {len(cards)} answered.")
        self._end = End(sends=True, bucket_bytes=_BUCKET_BYTES, timeout=SKYRL_WORKER_NCCL_TIMEOUT_IN_S)
        cards.append(self._end.card)
        self._end.connect(cards)
        await self._call("shoal_connect", cards=[card.to_text() for card in cards])

    async def _send(self, pairs: Iterator[Pair]) -> None:
        if self._end is None:
            raise Error("Shoal's weight channel is closed, by teardown() or by a sync that failed.")
        await _from_servers(self._client.start_weight_update(is_checkpoint_format=True))
        sent, received = await asyncio.gather(
            self._end.send(pairs), self._call("shoal_receive"), return_exceptions=True
        )
        # If a receiver fails, the sender learns only that it has gone.
        for outcome in (received, sent) if isinstance(sent, Error) else (sent, received):
            if isinstance(outcome, BaseException):
                raise outcome
        await _from_servers(self._client.finish_weight_update())

    async def _call(self, method: str, advice: str = "", **kwargs: Any) -> list[Any]:
        """One result for each inference worker. The client has no public way to an extension's methods."""
        request = self._client._call_all_servers("/collective_rpc", {"method": method, "kwargs": kwargs})
        replies = await _from_servers(request, advice)
        return [result for reply in replies.values() for result in (reply["body"] or {}).get("results", ())]


class InferenceWorker(new_inference_worker_wrap.NewInferenceWorkerWrap):  # type: ignore[misc]
    """SkyRL's extension of vLLM's workers, with the receiving end added."""

    def shoal_open(self) -> str:
        if earlier := getattr(self, "_shoal_end", None):
            earlier.close()
        self._shoal_end = End(
            sends=False,
            bucket_bytes=_BUCKET_BYTES,
            device=self.device,
            timeout=SKYRL_WORKER_NCCL_TIMEOUT_IN_S,
        )
        return self._shoal_end.card.to_text()

    def shoal_connect(self, cards: list[str]) -> None:
        self._shoal_end.connect([Card.from_text(text) for text in cards])

    def shoal_receive(self) -> None:
        try:
            asyncio.run(self._shoal_load())
        except BaseException:
            self._shoal_end.close()
            raise

    async def _shoal_load(self) -> None:
        from vllm.config import set_current_vllm_config

        async for batch in self._shoal_end.batches():
            # A layer is processed as its last weight loads, and may then read vLLM's configuration.
            with set_current_vllm_config(self.vllm_config), torch.device(self.device):
                self.model_runner.model.load_weights(weights=batch)
                spec_decode_utils._reload_spec_decode_drafter(self.model_runner, batch)
        if torch.device(self.device).type == "cuda":
            torch.cuda.synchronize(self.device)


async def _from_servers(request: Awaitable[Any], advice: str = "") -> Any:
    try:
        return await request
    except Exception as error:
        raise Error(f"an inference server failed during Shoal's weight sync: {error}.{advice}") from error
