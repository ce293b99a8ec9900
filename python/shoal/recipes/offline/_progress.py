"""Writes and prints figures in the order of their steps, although evaluations end late."""

import statistics
from collections import deque
from typing import Any, NamedTuple

import shoal
from shoal.recipes._console import say
from shoal.recipes._metrics import Metrics
from shoal.recipes.offline._result import printed


class _Awaited(NamedTuple):
    step: int
    future: shoal.Future[Any]
    evaluation: str | None = None  # the name of its metric


class Progress:
    def __init__(self, metrics: Metrics, steps: int, data_return: float) -> None:
        self._metrics, self._steps, self._data_return = metrics, steps, data_return
        self._awaited: deque[_Awaited] = deque()
        self._losses: dict[str, float] = {}

    def training(self, step: int, figures: shoal.Future[list[dict[str, float]]]) -> None:
        self._awaited.append(_Awaited(step, figures))

    def evaluating(self, step: int, returns: shoal.Future[list[float]], name: str = "return") -> None:
        self._awaited.append(_Awaited(step, returns, name))

    def wait_for_learners(self) -> None:
        """An evaluation may still be under way afterwards."""
        self._awaited[-1].future.result()
        while self._awaited and self._awaited[0].future.done():
            self._write_next()

    def wait_for_all(self) -> None:
        while self._awaited:
            self._write_next()

    def abandon(self) -> None:
        """Writes what has ended, and gives up on the rest."""
        ended = deque(awaited for awaited in self._awaited if awaited.future.done())
        for awaited in self._awaited:
            if awaited not in ended:
                awaited.future.cancel()
        self._awaited = ended
        self.wait_for_all()

    def _write_next(self) -> None:
        step, future, evaluation = self._awaited[0]
        result = future.result()
        if evaluation is None:
            figures = self._losses = result[0]
        else:
            figures = {evaluation: statistics.fmean(result), f"{evaluation}_std": statistics.pstdev(result)}
            figures["data_return"] = self._data_return
        with shoal.uninterrupted():
            self._awaited.popleft()
            self._metrics.add(step, figures)
        if evaluation == "return":
            losses = "".join(f"  {name} {value:.4g}" for name, value in self._losses.items())
            mean = printed(figures["return"])
            say(f"step {step:>{len(str(self._steps))}}/{self._steps}  return {mean:>7}{losses}")
