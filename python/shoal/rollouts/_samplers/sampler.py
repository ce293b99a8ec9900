"""What every sampler takes and gives."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    seed: int | None = None  # None for the likeliest tokens
    copy: int = 0  # requests with one seed and different copies draw different numbers
    temperature: float = 1.0
    top_p: float = 1.0
    began: float = 0.0  # when its group did. Of requests that wait for room, the oldest should start first


class Completion(NamedTuple):
    """Its lists have one length, of at least 1."""

    tokens: list[int]  # with the stop token, if one was sampled
    log_probs: list[float]  # after the temperature and top-p
    versions: list[int]  # of the weights that sampled each
    is_truncated: bool  # whether `max_tokens` came before a stop token


class Sampler(ABC):
    """An actor for a pool. Pushes land between its decode steps, and its requests go on."""

    @abstractmethod
    async def generate(self, requests: list[Request], cohort: str | None = None) -> list[Completion]:
        """A completion for each. Cancelling the call frees what its requests hold.

        With a `cohort`, they share their batch with no other call, and their cache only with that
        cohort's earlier calls. Their rounding then does not depend on what else the sampler is asked.
        """

    async def plain_generate(
        self, requests: list[tuple[Any, ...]], cohort: str | None
    ) -> list[tuple[Any, ...]]:
        """What a `Policy` calls: `generate` in plain tuples, which travel several times as fast."""
        return list(map(tuple, await self.generate(list(map(Request._make, requests)), cohort)))

    async def rest(self) -> None:  # noqa: B027  (some hold nothing)
        """Frees what it can for a trainer on the same device, until the next request."""
