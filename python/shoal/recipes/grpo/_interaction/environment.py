"""`--environment FILE.py:NAME`: an instance for each episode, which lives in the tool pool."""

import functools

import shoal
from shoal import rollouts
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._interaction.conversation import converse, in_order
from shoal.recipes.grpo._interaction.interaction import EpisodeFailed, Interaction, Outcome
from shoal.recipes.grpo._interaction.result import Failure
from shoal.recipes.grpo._interaction.tool_pool import ToolPool
from shoal.recipes.grpo._interaction.worker import ToolWorker
from shoal.recipes.grpo._options import Options


class Environment(Interaction):
    def __init__(self, pool: ToolPool, options: Options) -> None:
        super().__init__(pool)
        self._pool, self._is_copied = pool, bool(options.reward_functions)

    async def _play(self, chat: rollouts.Chat, problem: Problem) -> Outcome:
        try:
            return await self._pool.placed(
                chat, functools.partial(self._play_in, chat, problem), restarts=True
            )
        except shoal.WorkerDied as death:
            chat.episode.counts[f"tool_{self._pool.failure_of(death).kind}"] += 1
            raise EpisodeFailed(f"its environment was lost: {death}") from None

    async def _play_in(self, chat: rollouts.Chat, problem: Problem, key: str) -> Outcome:
        pool = self._pool
        observation = await pool.call(ToolWorker.reset, key, key, problem.row)
        if isinstance(observation, Failure):
            raise EpisodeFailed(f"its environment did not start: {observation.cause}")
        run = in_order(lambda call: pool.timed(ToolWorker.call_async, key, key, *call))
        messages = await converse(chat, problem, run, observation)
        end = await pool.call(ToolWorker.finish, key, key, self._is_copied)
        if isinstance(end, Failure):
            raise EpisodeFailed(f"get_reward failed: {end.cause}")
        reward, copy = end
        return Outcome(reward, copy, messages, observation)
