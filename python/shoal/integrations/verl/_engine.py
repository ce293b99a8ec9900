"""verl's checkpoint engine "shoal"."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from shoal import Error

from .._channel import Card, End, Pair, check, drain


class ShoalCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """The trainer's master rank sends to every rollout worker. Each update has a channel of its own.

    Args:
        bucket_size: The most bytes that the sender stages at a time.
        device: Of the bucket and the received tensors. By default the current GPU, if there is one.
        timeout: Seconds to wait for other ends without progress.
    """

    def __init__(
        self, bucket_size: int, is_master: bool = False, device: Any = None, timeout: float | None = None
    ) -> None:
        self.bucket_size, self.is_master = bucket_size, is_master
        self._device, self._timeout = device, timeout
        self._end: End | None = None

    def prepare(self) -> dict[str, Any]:
        self.finalize()  # the manager does not, after an update that failed
        self._end = End(
            sends=self.is_master, bucket_bytes=self.bucket_size, device=self._device, timeout=self._timeout
        )
        return {"card": self._end.card}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        every = [one["card"] for one in metadata]
        trainers, rollouts = every[:actor_wg_world_size], every[actor_wg_world_size:]
        cards = [card for card in trainers if card.sends] + rollouts
        check(cards)
        of_trainers = [cards if card.sends else None for card in trainers]
        return {"cards": of_trainers}, {"cards": [cards] * rollout_world_size}

    def init_process_group(self, cards: list[Card] | None) -> None:
        if cards is None:
            self.finalize()
        else:
            self._prepared().connect(cards)

    def finalize(self) -> None:
        if self._end:
            self._end.close()
        self._end = None

    async def send_weights(self, weights: Iterable[Pair], global_steps: int | None = None) -> None:
        try:
            if self.is_master:
                await self._prepared().send(weights)
        finally:
            await drain(weights)  # after a failure too, or the other ranks would wait in a collective

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Pair]:
        async with contextlib.aclosing(self._prepared().batches()) as batches:
            async for batch in batches:
                for pair in batch:
                    yield pair

    def _prepared(self) -> End:
        if self._end is None:
            raise Error("the checkpoint engine has no channel; call prepare() before each update")
        return self._end


CheckpointEngineRegistry.register("shoal")(ShoalCheckpointEngine)
