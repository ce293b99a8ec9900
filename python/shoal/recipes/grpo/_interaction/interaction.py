"""What every way of playing an episode has, and the simplest: one reply."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal import rollouts
from shoal.recipes.grpo._data.problem import Message, Problem
from shoal.recipes.grpo._interaction.tool_pool import ToolPool


class Outcome(NamedTuple):
    reward: float | None = None  # the environment's or the agent's own
    environment: Callable[[], Any] | None = None  # makes a copy of it, where the user's files may be loaded
    messages: list[Message] | None = None  # all after the prompt; None for a reply to tokens
    observation: str = ""  # what the environment added to the prompt


class EpisodeFailed(Exception):
    """The user's code left this episode without an outcome."""


class Interaction(abc.ABC):
    def __init__(self, pool: ToolPool | None = None) -> None:
        self._tool_pool = pool

    async def play(self, chat: rollouts.Chat, problem: Problem) -> Outcome:
        try:
            return await self._play(chat, problem)
        except EpisodeFailed as failure:  # a policy would add this package's line to the user's
            chat.episode.ending, chat.episode.error = "error", str(failure)
            return Outcome()

    @abc.abstractmethod
    async def _play(self, chat: rollouts.Chat, problem: Problem) -> Outcome: ...

    def raise_if_broken(self) -> None:
        """A policy takes all that `play` raises for one episode's error, and the pool's failure is not."""
        if self._tool_pool and self._tool_pool.failure:
            raise self._tool_pool.failure


class SingleTurn(Interaction):
    async def _play(self, chat: rollouts.Chat, problem: Problem) -> Outcome:
        await chat.complete(list(problem.tokens))
        return Outcome()
