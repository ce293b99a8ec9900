"""Where a run's time goes."""

import time
from collections import defaultdict
from collections.abc import Mapping


class Stopwatch:
    """Divides the run's wall time among its phases, leaving none out."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        started, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - started

    def divide(self, phase: str, weights: Mapping[str, float]) -> None:
        """Charge all that `phase` has to other phases, which take its place."""
        seconds, total = self.seconds[phase], sum(weights.values())
        order = [name for old in self.seconds for name in (weights if old == phase else [old])]
        self.seconds = defaultdict(float, {name: self.seconds[name] for name in order})
        for other, weight in weights.items():
            self.seconds[other] += seconds * (weight / total if total else 1 / len(weights))
