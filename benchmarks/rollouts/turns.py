"""What Shoal and Ray share of the workload that measures a turn's CPU time."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

import psutil

from benchmarks.outcomes import Outcome
from shoal import rollouts

GROUPS, COPIES, TURNS = 250, 8, 5  # all open at once
MEMBERS = 2  # of each role
PROMPT, REPLY, TOOL_OUTPUT = list(range(1000, 1128)), list(range(2000, 2032)), list(range(3000, 3016))
SAMPLER_SECONDS, TOOL_SECONDS = (0.5, 1.5), (0.05, 0.15)  # each drawn evenly between these


async def sample(tokens: list[int], pace: float = 1) -> list[Any]:
    """The fields of a `Completion`. The sleeps are multiplied by `pace`."""
    await asyncio.sleep(pace * random.uniform(*SAMPLER_SECONDS))
    return [tokens, [-0.5] * len(tokens), [0] * len(tokens), False]


class Tool:
    def __init__(self, pace: float = 1) -> None:
        self._pace = pace

    async def run(self, argument: int) -> list[int]:
        await asyncio.sleep(self._pace * random.uniform(*TOOL_SECONDS))
        return TOOL_OUTPUT


def count_turns(groups: list[list[rollouts.Episode]]) -> int:
    episodes = [episode for group in groups for episode in group]
    if wrong := [one for one in episodes if one.error or len(one.traces) != 1]:
        raise ValueError(f"an episode has {len(wrong[0].traces)} traces, and the error {wrong[0].error}")
    return sum(one.turns for one in episodes)


def measure(play: Callable[[int], int]) -> Outcome:
    """`play` plays that many groups at once, and gives the turns that came out of the queue."""
    play(4 * MEMBERS)
    return Outcome("ok", values=timed(lambda: play(GROUPS), GROUPS * COPIES * TURNS))


def timed(play: Callable[[], int], expected: int) -> list[float]:
    """The microseconds of CPU time for each turn, in this process and all below it, and the seconds."""
    processes = [own := psutil.Process(), *own.children(recursive=True)]
    before, began = _cpu_seconds(processes), time.perf_counter()
    turns = play()
    used, seconds = _cpu_seconds(processes) - before, time.perf_counter() - began
    if turns != expected:
        raise ValueError(f"{turns} turns came out of the queue, not {expected}")
    return [used / turns * 1e6, seconds]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
