"""The simulated run, and the least time that it could take. These numbers were set before any measurement."""

import itertools
import math
import random
from collections.abc import Callable
from statistics import fmean

STEPS, GROUPS, COPIES = 40, 8, 8
STALENESS = 8  # the default of verl and of prime-rl
SAMPLERS = 4
SLOTS = GROUPS * COPIES // SAMPLERS  # of each, so that a synchronous step's episodes all run at once
SECONDS_A_TOKEN = 0.00025
TURN_TOKENS = 200  # at most; a tool call follows each turn but the last
TOOL_SECONDS = 0.005
SAMPLERS_LOAD = 0.8  # while the trainers never wait, which sets the trainers' speed
MEDIAN, LONGEST = 400, 4096  # tokens
SLOW = 5  # times as long for every sleep, in the slow workloads, which were added after measuring
LONG = 2 * MEDIAN  # from this mean of its episodes on, a group counts as long

# A prompt's length, over the median. Each of its episodes has from half to 1.5 times that.
TAILS: dict[str, Callable[[random.Random], float]] = {
    "lognormal": lambda chance: chance.lognormvariate(0, 1),
    "pareto": lambda chance: chance.paretovariate(1.5) / 2 ** (1 / 1.5),
}


class Plan:
    def __init__(self, tail: str) -> None:
        chance = random.Random(0)
        scales = [MEDIAN * TAILS[tail](chance) for _ in range(STEPS * GROUPS)]
        self.groups = [
            [min(LONGEST, math.ceil(scale * chance.uniform(0.5, 1.5))) for _ in range(COPIES)]
            for scale in scales
        ]
        self.training_seconds_a_token = SECONDS_A_TOKEN / (SAMPLERS * SLOTS * SAMPLERS_LOAD)
        self.training_seconds = sum(map(sum, self.groups)) * self.training_seconds_a_token

    def least_seconds(self, staleness: int) -> float:
        """With calls, pushes and slots for free. It is exact at staleness 0.

        Otherwise the trainers wait for the quickest groups that may start at once and never again, which no
        schedule can beat.
        """
        seconds = [max(map(_episode_seconds, group)) for group in self.groups]
        if staleness:
            return self.training_seconds + sorted(seconds[: GROUPS * (staleness + 1)])[GROUPS - 1]
        steps = itertools.pairwise(range(0, len(seconds) + 1, GROUPS))
        return self.training_seconds + sum(max(seconds[start:end]) for start, end in steps)


def long_share(groups: list[list[int]]) -> float:
    return fmean(fmean(lengths) >= LONG for lengths in groups)


def _episode_seconds(tokens: int) -> float:
    return tokens * SECONDS_A_TOKEN + (math.ceil(tokens / TURN_TOKENS) - 1) * TOOL_SECONDS
