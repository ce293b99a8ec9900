"""The workloads and Shoal's targets. To add one, write its function and list it in `WORKLOADS`."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean, median

import psutil

from benchmarks.outcomes import Metric
from benchmarks.systems import Group
from benchmarks.timing import median_of, median_seconds, samples_of, seconds_of

PIPELINE_DEPTH = 1000
BATCH_SHAPE = (8192, 1024)  # of int64: 64 MiB
CHATS = 100_000
RAGGED_ARRAYS = 20_000
BUSY_SECONDS = 0.0005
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


def crowded(trial: Trial) -> list[float]:
    """The mean too, since a median hides the rounds that lose a whole time slice."""
    call = trial.group.call_one()
    spin = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin) for _ in range(2 * len(os.sched_getaffinity(0)))]
    try:
        # They stand for busy workers, and Ray lowers its workers' priority.
        for spinner in spinners:
            psutil.Process(spinner.pid).nice(psutil.Process(trial.pids[0]).nice())
        rounds = samples_of(lambda: seconds_of(call))
        return [median(rounds) * 1e6, mean(rounds) * 1e6]
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def busy(trial: Trial) -> list[float]:
    return [median_seconds(trial.group.compute_all(BUSY_SECONDS)) * 1e6]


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


def relay(trial: Trial) -> list[float]:
    refill, hand_over = trial.group.relay((BATCH_SHAPE[0] // (len(trial.pids) // 2), BATCH_SHAPE[1]))

    def one_round() -> float:
        expected = refill()
        began = time.perf_counter()
        totals = hand_over()
        seconds = time.perf_counter() - began
        if totals != expected:
            raise ValueError(f"the ranks' totals are {totals}, not {expected}")
        return seconds

    return [median_of(one_round) * 1e3]


def _objects(trial: Trial, items: list[object]) -> list[float]:
    count, echo = trial.group.send("count"), trial.group.send("echo")
    tenth = items[: len(items) // 10]
    if (counted := count(items)) != len(items):
        raise ValueError(f"{counted} of {len(items)} items arrived")
    whole, part = median_seconds(lambda: count(items)), median_seconds(lambda: count(tenth))
    return [whole * 1e3, whole / part, median_seconds(lambda: echo(items)) * 1e3]


def chats(trial: Trial) -> list[float]:
    def chat(row: int) -> object:
        question, answer = f"What is {row} times {row + 1}? Think step by step.", f"It is {row * (row + 1)}."
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    return _objects(trial, [chat(row) for row in range(CHATS)])


def ragged(trial: Trial) -> list[float]:
    import numpy as np

    lengths = np.random.default_rng(0).integers(16, 512, RAGGED_ARRAYS)
    return _objects(trial, [np.arange(length, dtype=np.int32) for length in lengths])


def _of_objects(measure: Callable[[Trial], list[float]], title: str) -> Workload:
    metrics = [
        Metric(f"{title}, as an argument", "ms", {"ray": 1.5}),
        Metric("The same, against a tenth as many", "times", at_most=12),
        Metric(f"{title}, there and back", "ms", {"ray": 1.5}),
    ]
    return Workload(1, measure, metrics, without=("ray-graph", "monarch", "limit"))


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


_FANOUT = {"ray": 30, "monarch": 5, "limit": 1 / 2.5}
_ROWS = {"ray": 6, "limit": 1 / 1.5}

WORKLOADS = {
    "call": Workload(
        1, call_one, [Metric("Empty call, one actor", "µs", {"ray": 50, "ray-graph": 8, "monarch": 10})]
    ),
    "fanout": Workload(8, call_all, [Metric("Empty call, 8 ranks", "µs", _FANOUT)]),
    "wide": Workload(64, call_all, [Metric("Empty call, 64 ranks", "µs", _FANOUT)], without=("ray-graph",)),
    "pipeline": Workload(
        1, pipeline, [Metric("Pipelined calls, each", "µs", {"ray": 60})], without=("limit",)
    ),
    "crowded": Workload(
        1,
        crowded,
        [Metric("Empty call, on busy cores", "µs"), Metric("The same, in the mean", "µs")],
        without=("limit",),
    ),
    "busy": Workload(
        8, busy, [Metric("8 ranks that compute for 0.5 ms", "µs")], without=("ray-graph", "limit")
    ),
    "start": Workload(
        8,
        start,
        [
            Metric("Start to first call, 8 workers", "ms", {"ray": 10, "monarch": 1, "limit": 1 / 1.3}),
            Metric("Import in the driver", "ms"),
        ],
        without=("ray-graph",),
    ),
    "rows": Workload(8, rows, [Metric("64 MiB of rows over 8 ranks", "ms", _ROWS)]),
    "relay": Workload(
        16, relay, [Metric("64 MiB from 8 ranks to 8 others", "ms", _ROWS)], without=("ray-graph", "monarch")
    ),
    "chats": _of_objects(chats, "100,000 chats"),
    "ragged": _of_objects(ragged, "20,000 ragged arrays"),
    "idle": Workload(
        8,
        idle,
        [
            Metric("Threads per worker", "count", at_most=3),
            Metric("Idle CPU, 8 workers", "% of a core", at_most=0.2),
            Metric("Idle CPU, whole run", "% of a core"),
            Metric("Memory (PSS), whole run", "MB", {"ray": 4}),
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
