"""Warm-up and medians, the same for every system."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from time import perf_counter

WARM_UP_SECONDS = 1.0
MEASURE_SECONDS = 2.0
WARM_UP_ROUNDS = 5
MEASURE_ROUNDS = 15
AUDITION_ROUNDS = 5


@dataclass(frozen=True)
class SelfTimed:
    """An operation that is repeated and timed outside Python. Calling it gives its median seconds."""

    measure: Callable[[], float]

    def __call__(self) -> float:
        return self.measure()


def median_seconds(operation: Callable[[], object]) -> float:
    if isinstance(operation, SelfTimed):
        return operation()
    return median_of(lambda: seconds_of(operation))


def seconds_of(operation: Callable[[], object]) -> float:
    start = perf_counter()
    operation()
    return perf_counter() - start


def median_of(one_round: Callable[[], float]) -> float:
    """For a round that times itself, to leave out its preparation and checks."""
    return median(samples_of(one_round))


def samples_of(one_round: Callable[[], float]) -> list[float]:
    _sample(one_round, WARM_UP_SECONDS, WARM_UP_ROUNDS)
    return _sample(one_round, MEASURE_SECONDS, MEASURE_ROUNDS)


def fastest(variants: Mapping[str, Callable[[], float]]) -> str:
    """Names the best of several self-timed rounds. They take turns, and each is judged by its best time,
    which leaves out its first, cold round and most noise."""
    if len(variants) == 1:
        return next(iter(variants))
    times = [(one_round(), name) for _ in range(AUDITION_ROUNDS) for name, one_round in variants.items()]
    return min(times)[1]


def briefly(variants: Mapping[str, Callable[[], float]]) -> tuple[str, float]:
    """For rounds that may take a second each: the fastest variant of two rounds, and its median seconds."""
    _, best = min((one_round(), name) for _ in range(2) for name, one_round in variants.items())
    return best, median(_sample(variants[best], MEASURE_SECONDS, WARM_UP_ROUNDS))


def _sample(one_round: Callable[[], float], seconds: float, rounds: int) -> list[float]:
    samples: list[float] = []
    end = perf_counter() + seconds
    while len(samples) < rounds or perf_counter() < end:
        samples.append(one_round())
    return samples
