"""What Shoal and Ray share of the workload that measures a turn's CPU time."""

import asyncio
import random
import time
from collections.abc import Callable

import psutil

from benchmarks.outcomes import Outcome
from shoal import rollouts

GROUPS, COPIES, TURNS = 250, 8, 5  # all open at once
MEMBERS = 2  # of each role
PROMPT, REPLY, TOOL_OUTPUT = list(range(1000, 1128)), list(range(2000, 2032)), list(range(3000, 3016))
SAMPLER_SECONDS, TOOL_SECONDS = (0.5, 1.5), (0.05, 0.15)  # each drawn evenly between these


async def sample(tokens: list[int]) -> tuple[list[int], list[float], list[int], bool]:
    await asyncio.sleep(random.uniform(*SAMPLER_SECONDS))
    return tokens, [-0.5] * len(tokens), [0] * len(tokens), False


class Tool:
    async def run(self, argument: int) -> list[int]:
        await asyncio.sleep(random.uniform(*TOOL_SECONDS))
        return TOOL_OUTPUT


def count_turns(groups: list[list[rollouts.Episode]]) -> int:
    episodes = [episode for group in groups for episode in group]
    if wrong := [one for one in episodes if one.error or len(one.traces) != 1]:
        raise ValueError(f"an episode has {len(wrong[0].traces)} traces, and the error {wrong[0].error}")
    return sum(one.turns for one in episodes)


def measure(play: Callable[[int], int]) -> Outcome:
    """`play` plays that many groups at once, and gives the turns that came out of the queue."""
    play(4 * MEMBERS)
    processes = [own := psutil.Process(), *own.children(recursive=True)]
    before, began = _cpu_seconds(processes), time.perf_counter()
    turns = play(GROUPS)
    used, seconds = _cpu_seconds(processes) - before, time.perf_counter() - began
    if turns != GROUPS * COPIES * TURNS:
        raise ValueError(f"{turns} turns came out of the queue")
    return Outcome("ok", values=[used / turns * 1e6, seconds])


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
