"""Times a system's pushes, with a change before each and a check after it."""

import functools
import itertools
from collections.abc import Callable
from time import perf_counter

from benchmarks.outcomes import Outcome
from benchmarks.timing import fastest, median_of
from benchmarks.weights.systems import Link


def time_pushes(link: Link) -> Outcome:
    """In milliseconds, for the fastest of its variants."""
    steps = itertools.count()

    def one_round(push: Callable[[], object]) -> float:
        link.change(next(steps))
        began = perf_counter()
        push()
        seconds = perf_counter() - began
        link.check()
        return seconds

    rounds = {name: functools.partial(one_round, push) for name, push in link.variants().items()}
    best = fastest(rounds)
    return Outcome("ok", values=[median_of(rounds[best]) * 1e3], variant=best)
