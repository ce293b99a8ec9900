"""`--agent`: the user's function runs in the tool pool, and calls back to an endpoint in this worker."""

import asyncio
import functools
import itertools
import os
import socket

import shoal
from shoal import rollouts
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._interaction.interaction import EpisodeFailed, Interaction, Outcome
from shoal.recipes.grpo._interaction.result import Failure
from shoal.recipes.grpo._interaction.tool_pool import ToolPool
from shoal.recipes.grpo._interaction.worker import ToolWorker
from shoal.recipes.grpo._options import Options


class Agent(Interaction):
    def __init__(self, pool: ToolPool, options: Options) -> None:
        super().__init__(pool)
        self._pool, self._name = pool, options.agent
        self._needs_reward = not (options.rewards or options.teacher)
        self._endpoint = rollouts.Endpoint(_own_address())
        self._started: asyncio.Task[object] | None = None

    async def _play(self, chat: rollouts.Chat, problem: Problem) -> Outcome:
        await self._start()
        try:
            reward = await self._pool.placed(chat, functools.partial(self._run, chat, problem), restarts=True)
        except shoal.WorkerDied as death:
            raise EpisodeFailed(f"{self._name} ended or froze its process: {death}") from None
        except rollouts.OutOfTokens:
            if self._needs_reward or not chat.episode.turns:
                raise
            reward = None  # `--reward` scores what there is, as it does an episode with tools
        episode = chat.episode
        if not episode.turns:
            raise EpisodeFailed(
                f"{self._name} had no reply from the policy. Give base_url and api_key to a client of its "
                "own, and not to a global one or os.environ, which other episodes share"
            )
        if reward is None and self._needs_reward:
            raise EpisodeFailed(f"{self._name} returned None. Return the reward, or give --reward")
        # Only the policy's own replies have versions, and not the example turns of a prompt.
        after_prompt = itertools.dropwhile(lambda one: "versions" not in one, episode.messages)
        return Outcome(reward, messages=list(after_prompt))

    async def _start(self) -> None:
        """On the loop of the episodes, which does not run yet when this is made."""
        self._started = self._started or asyncio.create_task(self._endpoint.start())
        try:
            await asyncio.shield(self._started)
        except OSError as error:
            self._pool.failure = shoal.Error(f"cannot serve the agent's endpoint: {error}")
            raise

    async def _run(self, chat: rollouts.Chat, problem: Problem, key: str) -> float | None:
        with self._endpoint.admit(chat) as api_key:  # which makes `OutOfTokens` of what follows its refusal
            url = self._endpoint.base_url
            reward: float | Failure | None = await self._pool.call(
                ToolWorker.run_agent, key, key, problem.row, url, api_key
            )
            if isinstance(reward, Failure):
                raise EpisodeFailed(f"{self._name} failed: {reward.cause}")
        return reward


def _own_address() -> str:
    """The one on this worker's route to its mesh's first host. A run on one machine has loopback there."""
    first = os.environ.get("MASTER_ADDR", "127.0.0.1")
    with socket.socket(socket.AF_INET6 if ":" in first else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((first, 9))  # which sends nothing
        return str(probe.getsockname()[0])
