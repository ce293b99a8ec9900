"""Updates a second, by the wall's clock and by the CPU's, which other programs disturb far less."""

import time

import psutil


class Clock:
    def __init__(self, with_workers: bool) -> None:
        """Without workers, the CPU time is that of this process alone."""
        self._with_workers = with_workers
        self._readings: list[tuple[int, float, dict[int, float]]] = []

    def read(self, step: int) -> None:
        process = psutil.Process()
        processes = [process, *(process.children(recursive=True) if self._with_workers else ())]
        times = (one.as_dict(["pid", "cpu_times"]) for one in processes)
        cpu = {one["pid"]: one["cpu_times"].user + one["cpu_times"].system for one in times}
        self._readings.append((step, time.perf_counter(), cpu))

    def rates(self) -> list[float]:
        (first, start, before), *_, (last, end, after) = self._readings
        cpu = sum(seconds - before.get(pid, 0) for pid, seconds in after.items())
        return [(last - first) / (end - start), (last - first) / cpu]
