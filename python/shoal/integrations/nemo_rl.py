"""A refit transport for NeMo-RL: `policy.generation.refit_transport=shoal.integrations.nemo_rl:Transport`."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from shoal import Error

from ._channel import End, Pair, drain

__all__ = ["Transport"]

_TOPOLOGY = ["train_world_size", "rollout_world_size", "metadata"]
_INTERFACE = {
    "prepare": ["self"],
    "init_policy_process_group": ["self", "worker_rank", *_TOPOLOGY],
    "init_rollout_process_group": ["self", "rollout_rank", *_TOPOLOGY],
    "send_weights": ["self", "weights"],
    "receive_weight_batches": ["self"],
}
_NEEDS = "Shoal's adapter needs NeMo-RL's checkpoint engines as of commit 7ea279abfbeb (August 2026), but"

try:
    from nemo_rl.utils.checkpoint_engines.base import CheckpointEngine
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("nemo_rl"):
        raise
    raise Error(f"{_NEEDS} there is no module {error.name}. Use NeMo-RL's source at that commit.") from None


def _require_interface() -> None:
    """Its version says nothing: the main branch calls itself 0.6.0, and release 0.7.0 has no such engines."""
    found = {
        name: list(inspect.signature(getattr(CheckpointEngine, name)).parameters)
        for name in CheckpointEngine.__abstractmethods__
    }
    if changed := sorted(name for name in found | _INTERFACE if found.get(name) != _INTERFACE.get(name)):
        raise Error(
            f"{_NEEDS} this one differs in {', '.join(changed)}. Use NeMo-RL's source at that commit."
        )


_require_interface()


class Transport(CheckpointEngine):  # type: ignore[misc]
    """Sends the policy's weights from its rank 0 to every generation worker, on one host.

    Args:
        bucket_size: The most bytes that move at a time. NeMo-RL works it out.
        device: Where tensors arrive. By default the current GPU, if there is one.
        timeout: Seconds to wait for other workers without progress. A dead one is noticed without it.
        release_after_refit: NeMo-RL acts on it, by calling `finalize` after each refit.
    """

    def __init__(
        self,
        bucket_size: int,
        device: str | None = None,
        timeout: float | None = None,
        release_after_refit: bool = False,
    ) -> None:
        self._options: dict[str, Any] = {"bucket_bytes": bucket_size, "device": device, "timeout": timeout}
        self._ends: dict[str, End] = {}

    def prepare(self) -> dict[str, Any]:
        """A worker learns its role only after this, so it offers both."""
        self.finalize()
        self._ends = {role: End(sends=role == "sender", **self._options) for role in ("sender", "receiver")}
        return {role: end.card for role, end in self._ends.items()}

    def init_policy_process_group(
        self, *, worker_rank: int, train_world_size: int, rollout_world_size: int, metadata: list[Any]
    ) -> None:
        self._connect(None if worker_rank else "sender", metadata, train_world_size)

    def init_rollout_process_group(
        self, *, rollout_rank: int, train_world_size: int, rollout_world_size: int, metadata: list[Any]
    ) -> None:
        self._connect("receiver", metadata, train_world_size)

    async def send_weights(self, weights: Iterator[Pair]) -> None:
        try:
            if sender := self._ends.get("sender"):
                await sender.send(weights)
        finally:
            await drain(weights)  # after a failure too, or the other ranks would wait in a collective

    def receive_weight_batches(self) -> AsyncGenerator[list[Pair], None]:
        if "receiver" not in self._ends:
            raise Error("this worker is not connected to the policy; call init_communicator() first")
        return self._ends["receiver"].batches()

    def finalize(self) -> None:
        while self._ends:
            self._ends.popitem()[1].close()

    def _connect(self, role: str | None, metadata: list[Any], train_world_size: int) -> None:
        for other in self._ends.keys() - {role}:
            self._ends.pop(other).close()
        if role:
            receivers = [offer["receiver"] for offer in metadata[train_world_size:]]
            self._ends[role].connect([metadata[0]["sender"], *receivers])
