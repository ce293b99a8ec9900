"""An episode's side of the policy. It records what passes."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import Any

from shoal.rollouts._episode import Ending, Episode, Message, Trace
from shoal.rollouts._messages import replies
from shoal.rollouts._messages.forms import BadChat, Tool, normal_tools
from shoal.rollouts._messages.history import History, Turn
from shoal.rollouts._messages.prompts import Prompts
from shoal.rollouts._samplers.sampler import Completion, Request
from shoal.rollouts._time_limit import TimeLimit

_SEEDS = 2**62
_TURN_STRIDE = 0x2545F4914F6CDD1D  # odd, so that no two turns of an episode share a seed
_LONG_TEXT = 20_000  # characters, which take milliseconds to tokenise
# One thread, so that a group's copies find the first one's result.
_tokenising = ThreadPoolExecutor(1, "shoal-tokenise")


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

    @functools.cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.tokenizer, self.template_arguments)


class Chat:
    """What `Policy.play` gives an episode's function."""

    __module__ = "shoal.rollouts"

    def __init__(
        self,
        ask: Callable[[Request], Awaitable[Completion]],
        settings: Settings,
        seed: int | None,
        copy: int,
        began: float,
    ) -> None:
        self.episode = Episode()  # so far
        self.copy = copy  # its place in its group
        self._ask, self._settings, self._seed, self._began = ask, settings, seed, began
        self._limit = TimeLimit()
        self._is_over = False
        self._begin()

    def _begin(self) -> None:
        self._left = self._settings.max_new_tokens
        self._asked = self._open = 0  # turns so far, and now
        self._opened_at = 0.0
        self._history = History()  # also tells this attempt's turns from those before a restart

    async def reply(
        self,
        messages: Sequence[Any],
        tools: Sequence[Tool] | None = None,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Message:
        """One turn, in messages. Those that go on from an earlier turn and its reply extend that trace.

        Args:
            messages: In transformers' form or OpenAI's. They are not changed.
            tools: Typed functions with docstrings, or their JSON schemas.
            stop: Strings that end the reply. Its content is what came before.

        Returns:
            The assistant's message. It has "tool_calls" if it made any, and "malformed_calls", a reason for
            each, if any could not be read and so stayed in its content.
        """
        return (await self._reply(messages, tools, max_tokens, stop))[0]

    async def complete(self, prompt: list[int], max_tokens: int | None = None) -> Completion:
        """One turn, in tokens. A prompt that goes on from an earlier turn's tokens extends that trace."""
        completion, trace = await self._sample(prompt, max_tokens, self._history)
        self._record(trace, prompt, completion)
        return completion

    def waiting(self) -> AbstractContextManager[None]:
        """Within this block the episode's time limit stands, as while it queues for a tool's worker."""
        return self._limit.paused()

    def restart(self) -> None:
        """Forgets every turn, and starts the limits afresh, as when the episode's environment was lost.

        A turn that is still open raises `RuntimeError`.
        """
        self._check_wanted(self._history)
        blank = Episode(sampling_seconds=self.episode.sampling_seconds)
        for field in fields(blank):
            setattr(self.episode, field.name, getattr(blank, field.name))
        self._begin()
        self._limit.restart()

    async def _reply(
        self,
        messages: Sequence[Any],
        tools: Sequence[Tool] | None,
        max_tokens: int | None,
        stop: str | Sequence[str],
        most_calls: int | None = None,
    ) -> tuple[Message, list[int], Completion]:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, list | tuple) or not all(isinstance(one, str) and one for one in stops):
            raise BadChat(f"stop is a text or a list of texts, none of them empty, not {stop!r:.80}")
        prompts, schemas, history = self._settings.prompts, normal_tools(tools), self._history
        asked = history.read(messages, schemas)
        before, added = asked.before, asked.added
        given = await self._tokens_of(
            added, schemas, before, asked.messages[-len(added) - 1] if before else {}
        )
        prompt = before.followed_by(given) if before else given

        completion, trace = await self._sample(prompt, max_tokens, history)
        written = replies.cut(completion, stops, prompts.codec)
        reply = replies.read(written, given, schemas, prompts.template, most_calls)
        trace = self._record(trace, prompt, written.completion)
        self.episode.messages = history.add(asked, schemas, reply, written, trace)
        if faults := reply.get("malformed_calls"):
            self.episode.counts["malformed_calls"] += len(faults)
        return reply, prompt, written.completion

    async def _tokens_of(
        self, added: list[Message], tools: str, before: Turn | None, echo: Message
    ) -> list[int]:
        """Of the messages after the turn `before`, whose reply the caller gave back as `echo`."""
        self._check_turns()
        prompts, room = self._settings.prompts, self._settings.max_context
        if before:
            room = min(self._left, room - before.end) if room else self._left
            encode = functools.partial(prompts.between, echo, before.stop, added, tools, room)
        else:
            encode = functools.partial(prompts.first, added, tools, room)
        size = sum(len(message["content"]) for message in added)
        if size > _LONG_TEXT:
            with self.waiting():
                tokens = await asyncio.get_running_loop().run_in_executor(_tokenising, encode)
        else:
            tokens = encode()
        if tokens is None:
            raise self._overflow(f"{size:,} characters of new messages leave")
        return tokens

    def _time_limit(self, seconds: float | None) -> asyncio.Timeout:
        """Its clock stands while a turn is open, so that busy samplers time no episode out."""
        return self._limit.start(seconds)

    def _end(self) -> None:
        """A turn that its function left open is then not recorded."""
        self._is_over = True
        self._limit.end()

    async def _sample(
        self, prompt: list[int], max_tokens: int | None, history: History
    ) -> tuple[Completion, Trace | None]:
        """With the trace that the prompt goes on from."""
        if not prompt or (max_tokens is not None and max_tokens < 1):
            raise ValueError(
                f"a turn needs a prompt and room for a token, not {len(prompt)} and {max_tokens}"
            )
        self._check_wanted(history)
        trace, turns = self._trace_before(prompt), self.episode.turns
        settings, room = self._settings, self._room_after(trace, prompt)
        seed = None if self._seed is None else (self._seed + self._asked * _TURN_STRIDE) % _SEEDS
        limit = min(room, max_tokens or room)
        self._asked += 1
        if not self._open:
            self._opened_at = time.monotonic()
        self._open += 1
        self._limit.pause()
        try:
            completion = await self._ask(
                Request(prompt, limit, seed, self.copy, settings.temperature, settings.top_p, self._began)
            )
        finally:
            self._limit.resume()
            if history is self._history:
                self._open -= 1
                if not self._open:
                    self.episode.sampling_seconds += time.monotonic() - self._opened_at
        self._check_wanted(history)
        # A turn beside this one may have extended it.
        return completion, trace if self.episode.turns == turns else self._trace_before(prompt)

    def _check_wanted(self, history: History) -> None:
        if self._is_over or history is not self._history:
            raise RuntimeError(f"this episode has {'ended' if self._is_over else 'been restarted'}")

    def _check_turns(self) -> None:
        """A turn that was abandoned does not count."""
        if (most := self._settings.max_turns) and self.episode.turns + self._open >= most:
            self._mark("turns")
            raise OutOfTokens(f"the episode has had its {most} turns")

    def _room_after(self, trace: Trace | None, prompt: list[int]) -> int:
        self._check_turns()
        given = self._given(trace, prompt)
        room = self._left - given
        if context := self._settings.max_context:
            room = min(room, context - len(prompt))
        if room <= 0:
            raise self._overflow(f"a prompt of {len(prompt):,} tokens, {given:,} of them new, leaves")
        return room

    def _overflow(self, cause: str) -> OutOfTokens:
        settings = self._settings
        if self.episode.ending != "length":
            self._mark("overflow")
        return OutOfTokens(
            f"{cause} no room for a reply: the episode has {max(self._left, 0):,} of its "
            f"{settings.max_new_tokens:,} new tokens left"
            + (f", and a context of {settings.max_context:,}" if settings.max_context else "")
        )

    def _mark(self, ending: Ending) -> None:
        if not self._is_over:
            self.episode.ending = ending

    def _record(self, trace: Trace | None, prompt: list[int], completion: Completion) -> Trace:
        self._left -= self._given(trace, prompt) + len(completion.tokens)
        if trace is None:
            self.episode.traces.append(trace := Trace())
        trace.extend(prompt, completion)
        self.episode.turns += 1
        self.episode.ending = "length" if completion.is_truncated else "stop"
        return trace

    def _trace_before(self, prompt: list[int]) -> Trace | None:
        for trace in reversed(self.episode.traces):
            if trace.leads_to(prompt):
                return trace
        return None

    @staticmethod
    def _given(trace: Trace | None, prompt: list[int]) -> int:
        """As in TRL, what a tool or a user adds counts as new tokens. A trace's first prompt does not."""
        return len(prompt) - len(trace.tokens) if trace else 0
