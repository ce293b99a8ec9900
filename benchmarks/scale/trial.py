"""The run's driver: an ordinary program, but that its engine admits hosts which were started for it."""

import contextlib
import fcntl
import functools
import json
import math
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import fmean
from unittest import mock

import psutil

import shoal
from benchmarks.scale.actor import Rank
from benchmarks.scale.workloads import LARGE_ARGUMENT, RANKS_PER_HOST, STEADY_STEPS, WORKER, host_names
from benchmarks.timing import samples_of
from shoal._engines.engine import Engine
from shoal._engines.hosts.registry import HostRegistry

PATIENCE = 300  # the hosts share this machine's cores with each other


class GivenHosts(Engine):
    def __init__(self, registry: HostRegistry, names: list[str]) -> None:
        super().__init__(registry)
        print(registry.join_config().decode().strip(), _agent().pid, sep="\n", flush=True)
        self.hosts = registry.admit(names, lambda missing: None)


class Trial:
    def __init__(self, kind: str, hosts: int, victim: int) -> None:
        self.figures: dict[str, float] = {}
        self._kind, self._hosts, self._victim = kind, hosts, victim
        self._ranks = hosts * RANKS_PER_HOST
        self._straggler = self._ranks * 2 // 3

    def run(self) -> None:
        def engine(name: str, registry: HostRegistry, srun: list[str]) -> Engine:
            return GivenHosts(registry, host_names(self._hosts))

        with self._measuring("join"), mock.patch("shoal._engines.choice.start_engine", engine):
            cluster = shoal.start(name="scale", join_timeout=PATIENCE, lost_after=PATIENCE)
        with cluster, tempfile.NamedTemporaryFile() as lock:
            self._lock = lock.fileno()
            options = {"wrapper": [WORKER]} if self._kind == "simulated" else {"preload": [Rank.__module__]}
            variables = {"HANG_LOCK": lock.name, "STRAGGLER": str(self._straggler)}
            with self._measuring("spawn"):
                self._mesh = cluster.spawn(Rank, self._ranks, gpus=1, env=variables, **options)().ready()
            self._call()
            self._keep_busy()
            with self._measuring("restart"):
                self._mesh.restart()
                self._mesh.ready()
            self._diagnose()
            self._lose_a_host()
            with self._measuring("stop"):
                cluster.stop()

    def _call(self) -> None:
        own = [rank + 0.5 for rank in range(self._ranks)]
        for method, arguments, expected in [
            (Rank.nothing, (), [None] * self._ranks),
            (Rank.same, (), [0.5] * self._ranks),
            (Rank.own, (), own),
            (Rank.figures, (), [{"loss": loss, "norm": 0.5} for loss in own]),
            (Rank.take, (os.urandom(LARGE_ARGUMENT),), [True] * self._ranks),
        ]:
            call = lambda: self._mesh.all(method)(*arguments).result()  # noqa: B023, E731
            assert call() == expected, method
            self._note(method.__name__, fmean(samples_of(lambda: _cpu_seconds_of(call))) * 1e6)  # noqa: B023

    def _keep_busy(self) -> None:
        agent = _agent()
        began, cpu, received = time.monotonic(), sum(agent.cpu_times()[:2]), _bytes_received_by(agent.pid)
        for step in range(1, STEADY_STEPS + 1):
            self._mesh.all(Rank.talk)().result()
            time.sleep(max(0, began + step - time.monotonic()))
        # By steps, since crowded hosts may take over a second for one.
        self._note("steady cpu", 100 * (sum(agent.cpu_times()[:2]) - cpu) / STEADY_STEPS)
        self._note("steady bytes", (_bytes_received_by(agent.pid) - received) / 1000 / STEADY_STEPS)

    def _diagnose(self) -> None:
        others = f"rank[0-{self._straggler - 1},{self._straggler + 1}-{self._ranks - 1}]"
        with self._hanging() as hang:
            self._command("status", f"{self._ranks - 1}")
            self._command("doctor", f"rank[{self._straggler}]", "read_shard", others)
        hang.result()

    def _lose_a_host(self) -> None:
        lost = None
        with self._hanging() as hang, self._measuring("loss"):
            os.kill(self._victim, signal.SIGKILL)
            try:
                hang.result()
            except shoal.HostLost as error:
                lost = error
        assert lost
        with self._measuring("recovery"):
            self._mesh.restart(only_dead=True)
            answers = self._mesh.all(Rank.own)().result()
        assert answers == [rank + 0.5 for rank in range(self._ranks)]

    @contextlib.contextmanager
    def _hanging(self) -> Iterator[shoal.Future[list[None]]]:
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            hang = self._mesh.all(Rank.hang)()
            time.sleep(2)
            yield hang
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _command(self, name: str, *expected: str) -> None:
        """It counts as never ending if it fails or leaves something out, as when hosts answer late."""
        with self._measuring(name):
            done = subprocess.run(
                [sys.executable, "-m", "shoal", name, "scale"], stdout=subprocess.PIPE, text=True
            )
        if done.returncode or not all(text in done.stdout for text in expected):
            print(done.stdout[:2000], file=sys.stderr)
            self._note(name, math.inf)

    @contextlib.contextmanager
    def _measuring(self, step: str) -> Iterator[None]:
        clocks = {f"{step} host": _cpu_of_this_host, f"{step} cpu": time.process_time, step: time.monotonic}
        before = {name: clock() for name, clock in clocks.items()}
        yield
        for name, clock in clocks.items():
            self._note(name, clock() - before[name])

    def _note(self, figure: str, value: float) -> None:
        self.figures[figure] = value
        print(f"{figure}: {value:.4g}", file=sys.stderr)


def _cpu_seconds_of(operation: Callable[[], object]) -> float:
    """Of all this process's threads. It counts the freeing of the result too."""
    began = time.process_time()
    operation()
    return time.process_time() - began


def _bytes_received_by(pid: int) -> int:
    sockets = subprocess.check_output(["ss", "-HtinpO"], text=True)
    return sum(map(int, re.findall(rf"pid={pid},.* bytes_received:(\d+)", sockets)))


@functools.cache
def _agent() -> psutil.Process:
    [agent] = psutil.Process().children()
    return agent


def _cpu_of_this_host() -> float:
    """The driver's, that of its children which have ended, and its agent's."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = time.process_time() + ended.ru_utime + ended.ru_stime
    with contextlib.suppress(ValueError, psutil.NoSuchProcess):  # it has yet to start, or has ended
        seconds += sum(_agent().cpu_times()[:2])
    return seconds


if __name__ == "__main__":
    trial = Trial(sys.argv[1], *map(int, sys.argv[2:]))
    trial.run()
    print(json.dumps(trial.figures))
