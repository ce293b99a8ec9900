"""Empty calls from a driver whose own host has no worker."""

import os
from collections import Counter
from collections.abc import Callable
from time import perf_counter, process_time

import plain_engine
import psutil

from benchmarks.actor import Probe
from benchmarks.hosts.interface import counters
from benchmarks.hosts.workloads import Size
from benchmarks.timing import median_seconds

COUNTED_CALLS = 300


def of_shoal() -> float:
    with plain_engine.start() as cluster:
        empty = cluster.spawn(Probe)().one(Probe.empty)
        return _microseconds(lambda: empty().result())


def of_ray() -> float:
    """Tuned as on one machine. Only the other host has a CPU to give."""
    import ray

    ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False)
    actor = ray.remote(Probe).options(num_cpus=1, enable_task_events=False).remote()
    empty = actor.empty.remote
    try:
        return _microseconds(lambda: ray.get(empty()))
    finally:
        ray.shutdown()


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
        before = _costs()
        for _ in range(COUNTED_CALLS):
            empty().result()
        costs = [(now - then) / COUNTED_CALLS for now, then in zip(_costs(), before, strict=True)]
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        memory = sum(process.memory_full_info().pss for process in family)
        began = perf_counter()
    return [*costs, latency, start, perf_counter() - began, memory / 2**20]


def _costs() -> tuple[float, int, int]:
    traffic = counters()
    return process_time() * 1e6, traffic.bytes_sent, traffic.bytes_recv


def _microseconds(call: Callable[[], object]) -> float:
    seconds = median_seconds(call)
    before = counters().packets_sent
    for _ in range(10):
        call()
    if counters().packets_sent - before < 10:
        raise ValueError("the calls did not leave the driver's host")
    return seconds * 1e6
