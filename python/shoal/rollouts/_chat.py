"""An episode's side of the policy. It records what passes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from shoal.rollouts._episode import Episode, Trace
from shoal.rollouts._samplers.sampler import Completion, Request

_SEEDS = 2**62
_TURN_STRIDE = 0x2545F4914F6CDD1D  # odd, so that no two turns of an episode share a seed


class OutOfTokens(Exception):
    """The episode has no room for another turn. Catch it to give a reward all the same."""

    __module__ = "shoal.rollouts"


@dataclass(frozen=True)
class Settings:
    tokenizer: Any
    max_new_tokens: int
    max_context: int | None
    max_turns: int | None
    temperature: float
    top_p: float
    template_arguments: dict[str, Any]


class Chat:
    """What `Policy.play` gives an episode's function."""

    __module__ = "shoal.rollouts"

    def __init__(
        self, ask: Callable[[Request], Awaitable[Completion]], settings: Settings, seed: int | None, copy: int
    ) -> None:
        self.episode = Episode()  # so far
        self.copy = copy  # its place in its group
        self._ask, self._settings, self._seed = ask, settings, seed
        self._left = settings.max_new_tokens
        self._asked = self._open = 0  # turns so far, and now
        self._paused_at = 0.0
        self._limit = asyncio.timeout(None)
        self._deadline: float | None = None
        self._is_over = False

    async def complete(self, prompt: list[int], max_tokens: int | None = None) -> Completion:
        """One turn, in tokens. A prompt that goes on from an earlier turn's tokens extends that trace."""
        completion = await self._sample(prompt, max_tokens)
        self._record(prompt, completion)
        return completion

    def _time_limit(self, seconds: float | None) -> asyncio.Timeout:
        """Its clock stands while a turn is open, so that busy samplers time no episode out."""
        self._limit = asyncio.timeout(seconds)
        self._deadline = self._limit.when()
        return self._limit

    def _end(self) -> None:
        """A turn that its function left open is then not recorded."""
        self._is_over, self._deadline = True, None

    async def _sample(self, prompt: list[int], max_tokens: int | None) -> Completion:
        if not prompt or (max_tokens is not None and max_tokens < 1):
            raise ValueError(
                f"a turn needs a prompt and room for a token, not {len(prompt)} and {max_tokens}"
            )
        if self._is_over:
            raise RuntimeError("this episode has ended")
        settings, room = self._settings, self._room_after(prompt)
        seed = None if self._seed is None else (self._seed + self._asked * _TURN_STRIDE) % _SEEDS
        self._asked += 1
        limit = min(room, max_tokens or room)
        self._pause()
        try:
            return await self._ask(
                Request(prompt, limit, seed, self.copy, settings.temperature, settings.top_p)
            )
        finally:
            self._resume()

    def _pause(self) -> None:
        self._open += 1
        if self._open == 1:
            self._paused_at = time.monotonic()
            self._reschedule(None)

    def _resume(self) -> None:
        self._open -= 1
        if not self._open:
            waited = time.monotonic() - self._paused_at
            self.episode.sampling_seconds += waited
            if self._deadline is not None:
                self._deadline += waited
                self._reschedule(self._deadline)

    def _reschedule(self, when: float | None) -> None:
        if self._deadline is not None and not self._limit.expired():
            self._limit.reschedule(when)

    def _room_after(self, prompt: list[int]) -> int:
        settings, episode = self._settings, self.episode
        if self._asked == settings.max_turns:
            episode.ending = "turns"
            raise OutOfTokens(f"the episode has had its {settings.max_turns} turns")
        given = self._given(self._trace_before(prompt), prompt)
        room = self._left - given
        if settings.max_context:
            room = min(room, settings.max_context - len(prompt))
        if room > 0:
            return room
        if episode.ending != "length":
            episode.ending = "overflow"
        raise OutOfTokens(
            f"a prompt of {len(prompt):,} tokens, {given:,} of them new, leaves no room for a reply: the "
            f"episode has {max(self._left, 0):,} of its {settings.max_new_tokens:,} new tokens left"
            + (f", and a context of {settings.max_context:,}" if settings.max_context else "")
        )

    def _record(self, prompt: list[int], completion: Completion) -> None:
        if self._is_over:
            return
        trace = self._trace_before(prompt)  # anew, since a turn beside this one may have extended it
        self._left -= self._given(trace, prompt) + len(completion.tokens)
        if trace is None:
            self.episode.traces.append(trace := Trace())
        trace.extend(prompt, completion)
        self.episode.turns += 1
        self.episode.ending = "length" if completion.is_truncated else "stop"

    def _trace_before(self, prompt: list[int]) -> Trace | None:
        for trace in reversed(self.episode.traces):
            if trace.leads_to(prompt):
                return trace
        return None

    @staticmethod
    def _given(trace: Trace | None, prompt: list[int]) -> int:
        """As in TRL, what a tool or a user adds counts as new tokens. A trace's first prompt does not."""
        return len(prompt) - len(trace.tokens) if trace else 0
