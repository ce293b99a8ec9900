"""`--tools`: functions that keep nothing between calls."""

import asyncio
import functools
from collections.abc import Sequence

import shoal
from shoal import rollouts
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._interaction.conversation import Call, converse, in_order
from shoal.recipes.grpo._interaction.interaction import Interaction, Outcome
from shoal.recipes.grpo._interaction.result import Failure, Text
from shoal.recipes.grpo._interaction.tool_pool import ToolPool
from shoal.recipes.grpo._interaction.worker import ToolWorker


class Tools(Interaction):
    def __init__(self, pool: ToolPool) -> None:
        super().__init__(pool)
        self._pool = pool
        self.is_async = pool.functions()  # by name

    async def _play(self, chat: rollouts.Chat, problem: Problem) -> Outcome:
        return Outcome(messages=await converse(chat, problem, functools.partial(self._run_all, chat)))

    async def _run_all(self, chat: rollouts.Chat, calls: list[Call]) -> Sequence[Text | Failure]:
        run = functools.partial(self.run, chat)
        if len(calls) > 1 and all(self.is_async.get(call.name) for call in calls):
            return await asyncio.gather(*map(run, calls))
        return await in_order(run)(calls)

    async def run(self, chat: rollouts.Chat, call: Call) -> Text | Failure:
        if call.name not in self.is_async:
            return Failure.unknown(call.name)
        pool = self._pool
        try:
            if self.is_async[call.name]:
                return await pool.placed(chat, lambda key: pool.timed(ToolWorker.call_async, key, key, *call))
            if any(self.is_async.values()):  # a plain call would stop those, and its kill would end them
                return await pool.placed(chat, lambda key: pool.timed(ToolWorker.call, key, *call), crowd=1)
            return await self._run_plain(chat, call)
        except shoal.WorkerDied as death:
            return pool.failure_of(death)

    async def _run_plain(self, chat: rollouts.Chat, call: Call) -> Text | Failure:
        """It has a worker to itself, so a death there is its own."""
        while True:
            try:
                with chat.waiting():
                    return await self._pool.timed(ToolWorker.call, None, *call)
            except shoal.WorkerDied as death:
                if death.started and not isinstance(death, shoal.HostLost):
                    raise
