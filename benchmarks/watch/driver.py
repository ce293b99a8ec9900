"""The child process of one trial: `python -m benchmarks.watch.driver SYSTEM WORKLOAD RESULT_FILE`.

A plain job and a watched one, each with a Ray of its own, take turns at short rounds of calls.
"""

import contextlib
import os
import subprocess
import sys
import time
from statistics import median

import psutil

from benchmarks.outcomes import Outcome, saving_failure
from benchmarks.runner import adopt_orphans

CALLS = 200
WARM_UP_SECONDS = 2.0
MEASURE_SECONDS = 15.0


class Job:
    def __init__(self, *prefix: str) -> None:
        """Its processes are all that appear while it starts, so the watch's own are counted."""
        before = set(psutil.Process().children())
        self._driver = subprocess.Popen(
            [*prefix, sys.executable, "-m", "benchmarks.watch.job"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.parent = psutil.Process(int(self._answer())).parent()
        roots = set(psutil.Process().children()) - before
        self._pids = [one.pid for root in roots for one in [root, *root.children(recursive=True)]]

    def cpu_per_call(self) -> float:
        before = self._cpu_seconds()
        print(CALLS, file=self._driver.stdin, flush=True)
        self._answer()
        return sum(seconds - before[pid] for pid, seconds in self._cpu_seconds().items()) / CALLS

    def _answer(self) -> str:
        assert self._driver.stdout is not None
        if not (line := self._driver.stdout.readline()):
            raise RuntimeError("the job ended")
        return str(line)

    def _cpu_seconds(self) -> dict[int, float]:
        seconds = {}
        for pid in self._pids:
            with contextlib.suppress(OSError):
                seconds[pid] = time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid() names it
        return seconds


def measure() -> list[float]:
    plain, watched = Job(), Job(sys.executable, "-m", "shoal", "watch", "--")
    if "shoal.integrations.watch" not in watched.parent.cmdline():
        raise RuntimeError("the actor is not watched")
    _take_turns(plain, watched, WARM_UP_SECONDS)
    pairs = _take_turns(plain, watched, MEASURE_SECONDS)
    return [
        *(median(seconds) * 1e6 for seconds in zip(*pairs, strict=True)),
        median(100 * (with_watch / without - 1) for without, with_watch in pairs),
        watched.parent.memory_full_info().pss / 2**20,
    ]


def _take_turns(plain: Job, watched: Job, seconds: float) -> list[tuple[float, float]]:
    pairs: list[tuple[float, float]] = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        cpu = {job: job.cpu_per_call() for job in ([watched, plain] if len(pairs) % 2 else [plain, watched])}
        pairs.append((cpu[plain], cpu[watched]))
    return pairs


def main(result_file: str) -> None:
    adopt_orphans()  # the watch's hub leaves its parent
    os.environ.pop("SHOAL_RUNS_DIR", None)
    with saving_failure(result_file):
        Outcome("ok", values=measure()).save(result_file)


if __name__ == "__main__":
    main(sys.argv[3])
