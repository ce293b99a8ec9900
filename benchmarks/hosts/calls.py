"""Calls from a driver whose own host has no worker."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from time import clock_gettime, perf_counter, process_time

import plain_engine
import psutil

from benchmarks.actor import Probe
from benchmarks.hosts.interface import counters
from benchmarks.hosts.workloads import VALUE_MIB, Size
from benchmarks.timing import median_seconds

COUNTED_SECONDS = 3.0  # so that what hosts report now and then counts in proportion

Bind = Callable[..., Callable[[], object]]
"""Takes a method's name and arguments, and gives what makes that call and waits for it."""


@contextlib.contextmanager
def of_shoal() -> Iterator[Bind]:
    with plain_engine.start() as cluster:
        mesh = cluster.spawn(Probe)()

        def bind(name: str, *args: object) -> Callable[[], object]:
            method = mesh.one(name)
            return lambda: method(*args).result()

        yield bind


@contextlib.contextmanager
def of_ray() -> Iterator[Bind]:
    """Tuned as on one machine. Only the other host has a CPU to give."""
    import ray

    ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False)
    actor = ray.remote(Probe).options(num_cpus=1, enable_task_events=False).remote()

    def bind(name: str, *args: object) -> Callable[[], object]:
        method = getattr(actor, name).remote
        return lambda: ray.get(method(*args))

    try:
        yield bind
    finally:
        ray.shutdown()


def time_empty(bind: Bind) -> float:
    return _microseconds(bind("empty"))


def time_value(bind: Bind) -> float:
    """In milliseconds."""
    import numpy as np

    array = np.random.default_rng(0).integers(0, 256, VALUE_MIB * 2**20, "uint8")
    call = bind("count", array)
    seconds, before = median_seconds(call), counters().bytes_sent
    call()
    if counters().bytes_sent - before < array.nbytes:
        raise ValueError("the argument did not leave the driver's host")
    return seconds * 1e3


def at_size(size: Size) -> list[float]:
    """The values of `OF_A_SIZE`, for a call to every rank. CPU time is of all the driver's threads."""
    began = perf_counter()
    with plain_engine.start() as cluster:
        mesh = cluster.spawn(Probe, size.ranks, hosts=size.hosts)()
        pids = mesh.all(Probe.pid)().result()
        start = perf_counter() - began
        networks = Counter(os.stat(f"/proc/{pid}/ns/net").st_ino for pid in pids)
        if list(networks.values()) != [size.each] * size.hosts:
            raise ValueError(f"the ranks fell on the hosts as {list(networks.values())}")

        empty = mesh.all(Probe.empty)
        latency = _microseconds(lambda: empty().result())
        costs = _costs_of(lambda: empty().result())
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        memory = sum(process.memory_full_info().pss for process in family)
        began = perf_counter()
    return [*costs, latency, start, perf_counter() - began, memory / 2**20]


def _costs_of(call: Callable[[], object]) -> list[float]:
    """The values of `PER_CALL`."""
    (agent,) = (child for child in psutil.Process().children() if child.name() == "shoal-agent")

    def totals() -> tuple[float, ...]:
        traffic = counters()
        return process_time() * 1e6, _cpu_seconds(agent.pid) * 1e6, traffic.bytes_sent, traffic.bytes_recv

    before, calls, end = totals(), 0, perf_counter() + COUNTED_SECONDS
    while perf_counter() < end:
        call()
        calls += 1
    return [(now - then) / calls for now, then in zip(totals(), before, strict=True)]


def _cpu_seconds(pid: int) -> float:
    """From the clock that clock_getcpuclockid() names, since /proc counts in steps of 10 ms."""
    return clock_gettime(~pid << 3 | 2)


def _microseconds(call: Callable[[], object]) -> float:
    seconds = median_seconds(call)
    before = counters().packets_sent
    for _ in range(10):
        call()
    if counters().packets_sent - before < 10:
        raise ValueError("the calls did not leave the driver's host")
    return seconds * 1e6
