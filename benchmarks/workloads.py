"""The workloads and Shoal's targets. To add one, write its function and list it in `WORKLOADS`."""

import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import psutil

from benchmarks.outcomes import Metric
from benchmarks.systems import Group
from benchmarks.timing import median_of, median_seconds

PIPELINE_DEPTH = 1000
BATCH_SHAPE = (8192, 1024)  # of int64: 64 MiB
SETTLE_SECONDS = 3.0
IDLE_SECONDS = 5.0
FAULT_ROUNDS = 5


@dataclass(frozen=True)
class Trial:
    """A system that has just started and answered its first call."""

    group: Group
    pids: list[int]
    import_seconds: float
    start_seconds: float


@dataclass(frozen=True)
class Workload:
    workers: int
    measure: Callable[[Trial], list[float]]  # one value for each metric
    metrics: list[Metric]
    without: tuple[str, ...] = ()  # systems that have no counterpart of it


def call_one(trial: Trial) -> list[float]:
    return [median_seconds(trial.group.call_one()) * 1e6]


def call_all(trial: Trial) -> list[float]:
    return [median_seconds(trial.group.call_all()) * 1e6]


def pipeline(trial: Trial) -> list[float]:
    return [median_seconds(trial.group.pipeline(PIPELINE_DEPTH)) / PIPELINE_DEPTH * 1e6]


def start(trial: Trial) -> list[float]:
    return [trial.start_seconds * 1e3, trial.import_seconds * 1e3]


def rows(trial: Trial) -> list[float]:
    import numpy as np  # here, so that the other workloads' drivers hold only what their system imports

    random = np.random.default_rng(0)
    base = random.integers(1 << 20, size=BATCH_SHAPE, dtype=np.int64)
    scatter = trial.group.scatter(base)

    def one_round() -> float:
        offset = int(random.integers(1 << 20))
        batch = base + offset
        began = time.perf_counter()
        totals = scatter(batch)
        seconds = time.perf_counter() - began
        expected = batch.reshape(len(trial.pids), -1).sum(axis=1).tolist()
        if totals != expected:
            raise ValueError(f"the ranks' totals are {totals}, not {expected}")
        return seconds

    return [median_of(one_round) * 1e3]


def idle(trial: Trial) -> list[float]:
    time.sleep(SETTLE_SECONDS)
    # The harness adopts orphans, so its descendants are the whole run, daemons included.
    everyone = psutil.Process(os.getppid()).children(recursive=True)
    run = [process for process in everyone if process.status() != psutil.STATUS_ZOMBIE]
    before = {process.pid: _cpu_seconds(process.pid) for process in run}
    time.sleep(IDLE_SECONDS)
    percent = {pid: (_cpu_seconds(pid) - used) / IDLE_SECONDS * 100 for pid, used in before.items()}
    return [
        max(psutil.Process(pid).num_threads() for pid in trial.pids),
        sum(percent[pid] for pid in trial.pids),
        sum(percent.values()),
        sum(process.memory_full_info().pss for process in run) / 1e6,
    ]


def death(trial: Trial) -> list[float]:
    deaths, restarts = [], []
    for _ in range(FAULT_ROUNDS):
        old = trial.group.pids()
        began = time.perf_counter()
        trial.group.kill_one()
        told = time.perf_counter()
        trial.group.restart()
        new = trial.group.pids()
        restarts.append(time.perf_counter() - told)
        deaths.append(told - began)
        if set(old) & set(new):
            raise ValueError("a worker was not replaced")
    return [median(deaths) * 1e3, median(restarts) * 1e3]


def doctor(trial: Trial) -> list[float]:
    command = trial.group.hang()
    time.sleep(SETTLE_SECONDS)
    seconds = []
    for _ in range(FAULT_ROUNDS):
        began = time.perf_counter()
        report = subprocess.check_output(command, text=True).splitlines()
        seconds.append(time.perf_counter() - began)
        if "[0] is computing" not in report[0]:
            raise ValueError(f"the spinning rank is not the verdict: {report[0]}")
    return [median(seconds) * 1e3, len(report)]


def _cpu_seconds(pid: int) -> float:
    # The id that clock_getcpuclockid(3) gives. That clock counts nanoseconds, and threads that have ended.
    return time.clock_gettime((~pid << 3) | 2)


WORKLOADS = {
    "call": Workload(1, call_one, [Metric("Empty call, one actor", "µs", times_ray=25)]),
    "fanout": Workload(8, call_all, [Metric("Empty call, 8 ranks", "µs", times_ray=20)]),
    "pipeline": Workload(
        1, pipeline, [Metric("Pipelined calls, each", "µs", times_ray=30)], without=("limit",)
    ),
    "start": Workload(
        8,
        start,
        [Metric("Start to first call, 8 workers", "ms", times_ray=8), Metric("Import in the driver", "ms")],
        without=("ray-graph",),
    ),
    "rows": Workload(8, rows, [Metric("64 MiB of rows over 8 ranks", "ms", times_ray=4)]),
    "idle": Workload(
        8,
        idle,
        [
            Metric("Threads per worker", "count", at_most=3),
            Metric("Idle CPU, 8 workers", "% of a core", at_most=0.2),
            Metric("Idle CPU, whole run", "% of a core"),
            Metric("Memory (PSS), whole run", "MB"),
        ],
        without=("ray-graph",),
    ),
    "death": Workload(
        8,
        death,
        [
            Metric("A death, until its error", "ms", at_most=100),
            Metric("Restart, 8 workers", "ms", at_most=1000),
        ],
        without=("ray-graph", "monarch", "limit"),
    ),
    "doctor": Workload(
        64,
        doctor,
        [
            Metric("Hang report, 64 workers", "ms", at_most=3000),
            Metric("Hang report's length", "lines", at_most=24),
        ],
        without=("ray", "ray-graph", "monarch", "limit"),
    ),
}
