"""Where a run's time goes."""

import time
from collections import defaultdict


class Stopwatch:
    """Divides the run's wall time among its phases, leaving none out."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, phase: str, ending_in: tuple[str, float] | None = None) -> None:
        """Charge the time since the last lap to `phase`, but for its last seconds in another."""
        started, self._last = self._last, time.perf_counter()
        self.seconds[phase] += (seconds := self._last - started)
        if ending_in:
            other, last = ending_in[0], min(ending_in[1], seconds)
            self.seconds[phase] -= last
            self.seconds[other] += last
