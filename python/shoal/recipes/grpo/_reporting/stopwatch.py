"""Where a run's time goes."""

import time
from collections import defaultdict


class Stopwatch:
    """Divides the run's wall time among its phases, leaving none out."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        started, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - started
