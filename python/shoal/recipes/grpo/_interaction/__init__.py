"""What happens between a prompt and its reward: one reply, or turns with tools, an environment or an agent.

The episodes' workers play an `Interaction`. The user's code runs in the tool pool, in `worker.py`.
"""

import shoal
from shoal.recipes.grpo._interaction.agent import Agent
from shoal.recipes.grpo._interaction.environment import Environment
from shoal.recipes.grpo._interaction.interaction import Interaction, Outcome, SingleTurn
from shoal.recipes.grpo._interaction.open_files import allow_many_open_files
from shoal.recipes.grpo._interaction.tool_pool import ToolPool, sources, spawn_tools
from shoal.recipes.grpo._interaction.tools import Tools
from shoal.recipes.grpo._interaction.worker import ToolWorker
from shoal.recipes.grpo._options import Options

__all__ = ["Interaction", "Outcome", "ToolWorker", "interaction_of", "sources", "spawn_tools"]


def interaction_of(options: Options, pool: shoal.Pool[ToolWorker] | None) -> Interaction:
    """Make one in each worker that plays episodes. `pool` is what `spawn_tools` gave."""
    tools = ToolPool(pool, options) if pool is not None else None
    if options.server or options.agent:
        allow_many_open_files()
    if options.server:
        from shoal.recipes.grpo._interaction.open_env import OpenEnv

        return OpenEnv(tools, options)
    if tools is None:
        return SingleTurn()
    if options.agent:
        return Agent(tools, options)
    return Environment(tools, options) if options.environment else Tools(tools)
