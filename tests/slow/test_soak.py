"""Memory, descriptors and threads stay flat through ten million calls, and a thousand spawns and stops."""

import collections
import contextlib
import gc
import os
import time
from typing import NamedTuple

import numpy as np
import psutil
import pytest

import shoal
from shoal import weights

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

KIB = 1024
ENDED_WORKERS_KEPT = 1024  # by the agent
FORKED = {"preload": ["numpy", "cloudpickle", "shoal._client.mesh", "shoal._worker.server"], "threads": 1}


class Use(NamedTuple):
    kib: int
    descriptors: int
    threads: int
    mappings: int


def use_of(process):
    """Shared pages count too, since a pool that only grows is a leak."""
    with open(f"/proc/{process.pid}/maps") as maps:
        mappings = sum(1 for _ in maps)
    return Use(process.memory_info().rss // KIB, process.num_fds(), process.num_threads(), mappings)


class Gauge:
    def __init__(self, **processes):
        self._processes = processes
        self._samples = collections.defaultdict(list)

    def sample(self):
        gc.collect()
        for name, process in self._processes.items():
            self._samples[name].append(use_of(process))

    def check_flat(self, kib):
        """Compares the least of the first and last thirds, since a sample may catch something in passing."""
        faults = []
        for name, samples in self._samples.items():
            third = len(samples) // 3
            first, last = (
                Use(*np.min(part, axis=0).tolist()) for part in (samples[:third], samples[-third:])
            )
            print(f"{name:8} {first} -> {last}")
            if any(np.subtract(last, first) > Use(kib, descriptors=0, threads=0, mappings=8)):
                faults.append(f"{name} grew from {first} to {last}")
        assert not faults


def actor_class():
    """Local, so that it travels by value, and workers import neither pytest nor, unasked, NumPy."""

    class Actor:
        def echo(self, value=None):
            return value

        async def echo_async(self, value):
            return value

        def wait_for(self, file):
            while not os.path.exists(file):
                time.sleep(0.005)
            os.unlink(file)

        def fail(self, value):
            raise KeyError(value)

        def count(self, limit):
            yield from range(limit)

        def pass_on(self, mesh, count):
            return sum(future.result() for future in [mesh.one("echo")(1) for _ in range(count)])

        def pid(self):
            return os.getpid()

        def die(self):
            os._exit(1)

        def weights(self):
            import numpy

            return vars(self).setdefault("tensors", {"w": numpy.zeros(50_000)})

    return Actor


def own_agent(others):
    (agent,) = (
        one for one in psutil.Process().children() if one.name() == "shoal-agent" and one not in others
    )
    return agent


def pipeline(call, values, expect=lambda value: value):
    futures = [call(value) for value in values]
    assert [future.result() for future in futures] == list(map(expect, values))
    return len(futures)


def backlog(mesh, gate, count):
    """None starts until all are queued."""
    call, held = mesh.one("echo"), mesh.one("wait_for")(str(gate))
    futures = list(map(call, range(count)))
    gate.touch()
    held.result()
    assert [future.result() for future in futures] == list(range(count))
    return count + 1


def mixed_calls(mesh, other, channel, gate):
    """Returns how many it made. A call to several ranks counts once."""
    made = sum(backlog(mesh[rank], gate, 5000) for rank in (0, 1) * 3)
    made += pipeline(mesh[0].one("echo"), range(1000))
    made += pipeline(mesh.one("echo"), [{"text": str(number)} for number in range(1000)])
    made += pipeline(mesh.all("echo"), range(1500), lambda value: [value, value])
    made += pipeline(mesh.one("echo_async"), range(500))
    made += pipeline(mesh.with_deadline(600).one("echo"), range(300))
    made += pipeline(mesh.map("echo"), [[number, 1, 2] for number in range(100)])
    made += pipeline(lambda value: other.one("echo")(shoal.after(mesh.one("echo")(value))), range(50)) * 2
    made += other.one("pass_on")(mesh, 400).result() + 1
    made += sum(mesh.one("echo")(1).result() for _ in range(20))
    for size in [100] * 30 + [50_000] * 5:
        array = np.arange(size)
        assert np.array_equal(other.map("echo")(mesh.map("echo")(array)).result(), array)
        made += 2
    for future in [call("fail")(0) for call in [mesh.one] * 20 + [mesh.all] * 5]:
        with pytest.raises(KeyError):
            future.result()
        made += 1
    for future in [mesh.one("echo")() for _ in range(20)]:
        future.cancel()
        with contextlib.suppress(shoal.Cancelled):
            future.result()
        made += 1
    assert list(mesh.stream("count")(40)) == list(range(40))
    assert next(iter(mesh.stream("count")(1000))) == 0  # and dropped
    channel.push().result()
    return made + 3


@contextlib.contextmanager
def watched_cluster():
    """With a mesh that lasts, and a gauge on its workers, the driver and the agent."""
    others = psutil.Process().children()
    with shoal.start() as cluster:
        mesh, other = cluster.spawn(actor_class(), 2)(), cluster.spawn(actor_class())()
        pids = mesh.all("pid")().result() + other.all("pid")().result()
        workers = {f"worker{number}": psutil.Process(pid) for number, pid in enumerate(pids)}
        yield cluster, mesh, other, Gauge(driver=psutil.Process(), agent=own_agent(others), **workers)


def test_ten_million_calls(tmp_path):
    with watched_cluster() as (_, mesh, other, gauge):
        channel = weights.connect(mesh, "weights", other, "weights")
        made, began = 0, time.monotonic()
        for goal in range(1_000_000, 10_000_001, 250_000):  # the first million fill rings and pools
            while made < goal:
                made += mixed_calls(mesh, other, channel, tmp_path / "gate")
            gauge.sample()
        print(f"{made} calls in {time.monotonic() - began:.0f} s")
        gauge.check_flat(kib=1024)


def spawn_and_stop(cluster, caller, number):
    name = None if number % 2 else f"round-{number % 100}"
    mesh = cluster.spawn(actor_class(), 2, name=name, **({} if number % 10 == 1 else FORKED))()
    assert mesh.all("echo")(bytes(100_000)).result() == [bytes(100_000)] * 2
    assert caller.one("pass_on")(mesh, 2).result() == 2
    if number % 10 == 0:
        with pytest.raises(shoal.WorkerDied):
            mesh[0].one("die")().result()
        mesh.restart(only_dead=True)
        mesh.ready()
    if number % 10 == 5:
        weights.connect(caller, "weights", mesh, "weights").push().result()
    mesh.stop()


def test_a_thousand_spawns_and_stops():
    with watched_cluster() as (cluster, lasting, caller, gauge):
        # What has a fixed size fills first: recorders' rings, mapped windows and the agent's ended workers.
        caller.one("pass_on")(lasting, 10_000).result()
        pipeline(caller.one("echo"), range(10_000))
        for number in range(ENDED_WORKERS_KEPT // 2):
            spawn_and_stop(cluster, caller, number)
        began = time.monotonic()
        for number in range(1000):
            spawn_and_stop(cluster, caller, number)
            if number % 25 == 0:
                gauge.sample()
        print(f"{number + 1} rounds in {time.monotonic() - began:.0f} s")
        gauge.check_flat(kib=512)


def test_a_hundred_clusters():
    gauge, children = Gauge(driver=psutil.Process()), psutil.Process().children()
    for number in range(110):
        with shoal.start() as cluster:
            spawn_and_stop(cluster, cluster.spawn(actor_class())(), 1)
        if number >= 10:
            gauge.sample()
    gauge.check_flat(kib=512)
    assert psutil.Process().children() == children


@pytest.mark.parametrize("leak", [lambda: b"x" * 100 * KIB, lambda: os.fdopen(os.dup(0))])
def test_the_gauge_sees_a_leak(leak):
    gauge, kept = Gauge(driver=psutil.Process()), []
    for _ in range(100):
        kept.append(leak())
        gauge.sample()
    with pytest.raises(AssertionError, match="driver grew"):
        gauge.check_flat(kib=512)
