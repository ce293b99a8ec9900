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
        """Charge all that `phase` has to other phases instead."""
        seconds, total = self.seconds.pop(phase, 0.0), sum(weights.values())
        for other, weight in weights.items():
            self.seconds[other] += seconds * (weight / total if total else 1 / len(weights))
