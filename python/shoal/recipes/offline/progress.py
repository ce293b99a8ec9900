"""Writes and prints figures in the order of their steps, although evaluations end late."""

import statistics
from collections import deque
from typing import Any

import shoal
from shoal.recipes.metrics import Metrics
from shoal.recipes.preemption import uninterrupted


def say(line: str) -> None:
    print(line, flush=True)


class Progress:
    def __init__(self, metrics: Metrics, steps: int, data_return: float) -> None:
        self._metrics, self._steps, self._data_return = metrics, steps, data_return
        self._waiting: deque[tuple[int, str | None, shoal.Future[Any]]] = deque()
        self._latest: dict[str, float] = {}

    def trained(self, step: int, figures: shoal.Future[list[dict[str, float]]]) -> None:
        """Waits for the learners, but not for an evaluation."""
        self._waiting.append((step, None, figures))
        figures.result()
        while self._waiting and self._waiting[0][2].done():
            self._write_next()

    def evaluating(self, step: int, returns: shoal.Future[list[float]], name: str = "return") -> None:
        self._waiting.append((step, name, returns))

    def catch_up(self, *, wait: bool = True) -> None:
        """Without `wait`, it gives up on an evaluation that has not ended."""
        while self._waiting:
            if wait or self._waiting[0][2].done():
                self._write_next()
            else:
                self._waiting.popleft()

    def _write_next(self) -> None:
        step, name, future = self._waiting[0]
        result = future.result()
        with uninterrupted():
            self._waiting.popleft()
            if name is None:
                self._latest = result[0]
                self._metrics.add(step, self._latest)
                return
            mean, deviation = statistics.fmean(result), statistics.pstdev(result)
            self._metrics.add(step, {name: mean, f"{name}_std": deviation, "data_return": self._data_return})
        figures = "".join(f"  {key.replace('_', ' ')} {value:.4g}" for key, value in self._latest.items())
        if name == "return":
            say(f"step {step:>{len(str(self._steps))}}/{self._steps}  return {mean:7.1f}{figures}")
