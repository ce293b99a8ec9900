"""Times a system's pushes, with a change before each and a check after it."""

import functools
import itertools
from collections.abc import Callable
from statistics import median
from time import perf_counter

from benchmarks.outcomes import Outcome
from benchmarks.timing import fastest, median_of
from benchmarks.weights.systems import Link

SLOW_ROUNDS = 5
SLOW_SECONDS = 5.0

Rounds = dict[str, Callable[[], float]]


def time_pushes(link: Link) -> Outcome:
    """In milliseconds, for the fastest of its variants."""
    rounds = _rounds_of(link)
    best = fastest(rounds)
    return Outcome("ok", values=[median_of(rounds[best]) * 1e3], variant=best)


def time_slow_pushes(link: Link) -> Outcome:
    """The same in fewer rounds, for pushes that wait on a slow link, and so are long."""
    rounds = _rounds_of(link)
    next(iter(rounds.values()))()  # opens and warms the connections
    best = min(rounds, key=lambda name: rounds[name]())
    samples: list[float] = []
    while len(samples) < SLOW_ROUNDS or sum(samples) < SLOW_SECONDS:
        samples.append(rounds[best]())
    return Outcome("ok", values=[median(samples) * 1e3], variant=best)


def _rounds_of(link: Link) -> Rounds:
    steps = itertools.count()

    def one_round(push: Callable[[], object]) -> float:
        link.change(next(steps))
        began = perf_counter()
        push()
        seconds = perf_counter() - began
        link.check()
        return seconds

    return {name: functools.partial(one_round, push) for name, push in link.variants().items()}
