"""Plays episodes against a pool of samplers."""

import asyncio
import functools
import math
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import shoal
from shoal.rollouts._chat import Chat, OutOfTokens, Settings
from shoal.rollouts._cohort import Cohort, Rounds
from shoal.rollouts._episode import Episode
from shoal.rollouts._samplers.sampler import Sampler
from shoal.rollouts._session import Session

EpisodeFunction: TypeAlias = Callable[[Chat], Awaitable[float | None]]

_LONGEST_ERROR = 2000  # characters; it may quote a tool's whole output


class Policy:
    """Make one in each process that plays episodes.

    Args:
        tokenizer: The model's, from transformers. Episodes that only pass tokens need none.
        max_new_tokens: For a whole episode: what the policy writes, and what is added between its turns.
        max_context: The longest prompt with its reply that the model takes.
        timeout: Seconds that an episode may spend on other things than waiting for the policy.
        template_arguments: For the chat template, such as `{"enable_thinking": False}`.
    """

    __module__ = "shoal.rollouts"

    def __init__(
        self,
        samplers: shoal.Pool[Sampler],
        tokenizer: Any = None,
        *,
        max_new_tokens: int = 1024,
        max_context: int | None = None,
        max_turns: int | None = None,
        timeout: float | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(samplers, shoal.Pool):
            raise TypeError(f"a policy needs a pool of samplers, from mesh.pool(), not {samplers!r}")
        limits = {"max_new_tokens": max_new_tokens, "max_context": max_context, "max_turns": max_turns}
        for name, value in (
            limits | {"timeout": timeout, "temperature": temperature, "top_p": top_p}
        ).items():
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}")
        if top_p > 1:
            raise ValueError(f"top_p is at most 1, not {top_p!r}")
        self._samplers, self._timeout = samplers, timeout
        arguments = dict(template_arguments or {})
        self._settings = Settings(
            tokenizer, max_new_tokens, max_context, max_turns, temperature, top_p, arguments
        )
        self._cohorts: dict[Cohort, Rounds] = {}

    async def play(
        self, episode: EpisodeFunction, copies: int = 1, *, seed: int | None, cohort: Cohort | None = None
    ) -> list[Episode]:
        """A group: that many episodes at once, on one sampler. With no seed they take the likeliest tokens.

        What an episode's function raises ends that episode alone. Only the samplers' failure is raised.
        """
        if copies < 1:
            raise ValueError(f"a group has at least one episode, not {copies!r}")
        if cohort is None:
            session = Session(self._samplers)
            try:
                return await self._group(episode, session, [session.complete] * copies, seed, time.time())
            finally:
                session.close()

        if (rounds := self._cohorts.get(cohort)) is None:
            rounds = self._cohorts[cohort] = Rounds(cohort, Session(self._samplers))
        places = [rounds.join() for _ in range(copies)]

        async def then_leave(chat: Chat) -> float | None:
            try:
                return await episode(chat)
            finally:
                rounds.leave(place := places[chat.copy])
                held = rounds.held.pop(place, 0)  # by other episodes' tools, and not by the sampler
                chat.episode.sampling_seconds = max(0, chat.episode.sampling_seconds - held)

        try:
            asks = [functools.partial(rounds.ask, place) for place in places]
            return await self._group(
                then_leave, rounds.session, asks, seed, began=0
            )  # no clock may order them
        finally:
            for place in places:  # of those that were cancelled before they began
                rounds.leave(place)
            if rounds.is_empty and self._cohorts.get(cohort) is rounds:
                del self._cohorts[cohort]
                rounds.session.close()

    async def _group(
        self, episode: EpisodeFunction, session: Session, asks: list[Any], seed: int | None, began: float
    ) -> list[Episode]:
        chats = [Chat(ask, self._settings, seed, copy, began) for copy, ask in enumerate(asks)]
        try:
            async with asyncio.TaskGroup() as tasks:
                for chat in chats:
                    tasks.create_task(self._run(episode, chat, session))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [chat.episode for chat in chats]

    async def _run(self, function: EpisodeFunction, chat: Chat, session: Session) -> None:
        episode, began = chat.episode, time.perf_counter()
        try:
            async with chat._time_limit(self._timeout) as limit:
                episode.reward = _checked(await function(chat))
        except OutOfTokens as error:
            episode.error = str(error)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
                raise
            if limit.expired():
                episode.ending, episode.error = "timeout", f"it ran for {self._timeout:g} s"
            else:
                episode.ending, episode.error = "error", _describe(error)
        finally:
            chat._end()
        episode.seconds = time.perf_counter() - began
        if session.failure:  # even if the function caught it
            raise session.failure


def _is_being_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())


def _checked(reward: Any) -> float | None:
    if reward is None:
        return None
    if isinstance(reward, str | bytes) or not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise ValueError(f"it returned {reward!r:.80}, not a finite number or None")
    return float(reward)


def _describe(error: BaseException) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if last.filename == __file__ else f", at {last.filename}:{last.lineno}"
    return f"{type(error).__name__}: {str(error)[:_LONGEST_ERROR]}{where}"
