"""What is measured of a pool."""

import asyncio
import heapq
import random
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

from benchmarks.outcomes import Outcome
from benchmarks.serving.workloads import FEW, MANY
from benchmarks.timing import briefly, seconds_of

MEMBERS = 4
CALLS = 500  # in a round
PAIRED_ROUNDS = 9

Ways = Mapping[str, Callable[[str, Sequence[Any]], list[Any]]]  # to call a method once with each value


class Member:
    def echo(self, value: Any) -> Any:
        return value

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class Gate:
    """Apart from `Member`, since one async method makes Ray run all of a class's on a loop."""

    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[None]] = []

    async def wait_for(self, count: int) -> None:
        """Returns once that many calls are in here."""
        self._waiting.append(own := asyncio.get_running_loop().create_future())
        if len(self._waiting) == count:
            for future in self._waiting:
                future.set_result(None)
            self._waiting.clear()
        await own


def calls(ways: Ways) -> Outcome:
    def one_round(way: str) -> float:
        began = time.perf_counter()
        results = ways[way]("echo", range(CALLS))
        seconds = time.perf_counter() - began
        if sorted(results) != list(range(CALLS)):
            raise ValueError("the results are not those of the calls")
        return seconds

    best, seconds = briefly({way: partial(one_round, way) for way in ways})
    chance = random.Random(0)
    sleeps = [min(0.01 * chance.paretovariate(1.2), 1.0) for _ in range(200)]
    late = (
        min(seconds_of(partial(way, "sleep", sleeps)) for way in ways.values()) / _list_schedule(sleeps) - 1
    )
    return Outcome("ok", values=[seconds / CALLS * 1e6, late * 100], variant=best if len(ways) > 1 else "")


def _list_schedule(durations: list[float]) -> float:
    """When the last one ends, if each in turn goes to the first member that is free, at no cost."""
    ends = [0.0] * MEMBERS
    for duration in durations:
        heapq.heapreplace(ends, ends[0] + duration)
    return max(ends)


def one_hang(cluster: Any) -> Outcome:
    import shoal

    sleep = cluster.spawn(Member, MEMBERS)().pool().call(Member.sleep, deadline=1)
    failures = 0
    for future in [sleep(3600 if index == 2 else 0.01) for index in range(20)]:
        try:
            future.result()
        except shoal.Error:
            failures += 1
    return Outcome("ok", values=[failures])


def open_calls(cluster: Any) -> Outcome:
    running = cluster.spawn(Gate)().pool().call(Gate.wait_for)
    waiting = cluster.spawn(Member, MEMBERS)().pool().call(Member.echo)
    return Outcome("ok", values=[*_few_and_many(running), *_few_and_many(waiting)])


def _few_and_many(call: Callable[[int], Any]) -> list[float]:
    """The two take turns, with the same number of calls, so that the machine's drift falls on both."""

    def each_of(count: int) -> float:
        began = time.perf_counter()
        for _ in range(MANY // count):
            for future in [call(count) for _ in range(count)]:
                future.result()
        return (time.perf_counter() - began) / MANY * 1e6

    each_of(MANY)
    pairs = [(each_of(FEW), each_of(MANY)) for _ in range(PAIRED_ROUNDS)]
    return [*map(median, zip(*pairs, strict=True)), median(many / few for few, many in pairs)]
