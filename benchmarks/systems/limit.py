"""The machine's limit: the same work with no runtime at all."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.actor import Probe
from benchmarks.timing import MEASURE_SECONDS, WARM_UP_SECONDS, SelfTimed

if TYPE_CHECKING:
    from benchmarks.actor import Rows
    from benchmarks.systems import Relay

INTERPRETER = "import cloudpickle, os; os.write(1, b'.'); os.read(0, 1)"


class Group:
    def __init__(self, size: int) -> None:
        command = [sys.executable, "-c", INTERPRETER]
        self._workers = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(size)
        ]
        for worker in self._workers:
            if not (worker.stdout and worker.stdout.read(1)):
                raise RuntimeError("a bare interpreter could not import cloudpickle")

    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def call_one(self) -> Callable[[], object]:
        return self.call_all()

    def call_all(self) -> Callable[[], object]:
        return SelfTimed(self._futex_round_trip)

    def scatter(self, like: Rows) -> Callable[[Rows], list[int]]:
        reused = like.copy()
        parts = reused.reshape(len(self._workers), -1)

        def run(batch: Rows) -> list[int]:
            reused[:] = batch
            return [int(part.sum()) for part in parts]

        return run

    def relay(self, shape: tuple[int, int]) -> Relay:
        sources = [Probe() for _ in range(len(self._workers) // 2)]
        for source in sources:
            source.refill(shape)
        reused = [source.rows.copy() for source in sources]

        def hand_over() -> list[int]:
            for source, rows in zip(sources, reused, strict=True):
                rows[:] = source.rows
            return [int(rows.sum()) for rows in reused]

        return lambda: [source.refill(shape) for source in sources], hand_over

    def stop(self) -> None:
        for worker in self._workers:
            worker.communicate()

    def _futex_round_trip(self) -> float:
        with tempfile.TemporaryDirectory() as folder:
            program, source = Path(folder, "futex"), Path(__file__).with_name("futex.cc")
            compiler = os.environ.get("CXX", "c++").split()
            subprocess.run([*compiler, "-std=c++20", "-O2", source, "-o", program], check=True)
            arguments = map(str, (len(self._workers), WARM_UP_SECONDS, MEASURE_SECONDS))
            return float(subprocess.check_output([program, *arguments]))
