"""One run under test, seen from outside, with the checks that follow every fault."""

import base64
import contextlib
import functools
import json
import os
import queue
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cloudpickle
import psutil
from drivers import Driver
from nixl_package import nixl_folder, ucx_on

from .traffic import LANES

SHARED_MEMORY_MIB = 48
TORN = "Incomplete: "
STOPPED = "Error: .*was stopped"


class Violation(Exception):
    pass


class Worker(NamedTuple):
    mesh: str
    rank: int
    host: str
    process: psutil.Process
    child: psutil.Process

    @property
    def pattern(self):
        return rf"{self.mesh}\[{self.rank}\]"


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Run:
    program, lanes = "chaos.program", LANES

    def __init__(self, stage, seed, place, patience, carrier=""):
        self.stage, self.place, self.patience, self.carrier = stage, place, patience, carrier
        self.is_on_hosts = is_on_hosts = place != "local"
        folder = Path(tempfile.mkdtemp(dir=stage.folder))
        self._runs = tempfile.mkdtemp(dir=stage.disk.path if stage.disk else folder)
        self._variables = {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.getenv("PYTHONPATH", "")]),
            "SHOAL_RUNS_DIR": self._runs,
            "SHOAL_SHARED_MEMORY_MIB": str(SHARED_MEMORY_MIB),
            "OPENBLAS_NUM_THREADS": "1",
            **(stage.host_variables(place) if is_on_hosts else {}),
        }
        # Most runs on hosts are a tree, so that most hosts that fail have others below them.
        self.fanout = random.Random(f"{seed}/fanout").choice([1, 1, 2, 16])
        self._variables["TEST_FANOUT"] = str(self.fanout)
        if carrier == "nixl":
            self._variables["PYTHONPATH"] += os.pathsep + nixl_folder()
            self._variables |= ucx_on("eth0" if is_on_hosts else "lo")
        arguments = "-m", self.program, str(seed), place, carrier
        prepare = stage.bed.login.enter if is_on_hosts else stage.cgroup and stage.cgroup.join
        with mock.patch.dict(os.environ, self._variables):
            self.driver = Driver(folder, arguments, prepare)
        self.workers = []
        self.rounds = 0
        self._epoch = 0
        self._excuses = {}  # by epoch: patterns of the errors that traffic begun in it may meet
        self._errors = []  # since the last fault began
        self._events = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @functools.cached_property
    def options(self):
        """Of its channel."""
        return self.ask(lambda program: program.options)

    def ask(self, order):
        """Runs `order(program)` in the driver, beside the traffic."""
        with contextlib.suppress(BrokenPipeError):  # the wait below says more
            self.driver.send(base64.b64encode(cloudpickle.dumps(order)).decode() + "\n")
        event = self._wait("the driver's answer", lambda event: "answer" in event or "refusal" in event)
        if "refusal" in event:
            raise Violation(f"unexplained error, in the driver's own call: {event['refusal']}")
        return event["answer"]

    def excuse(self, *patterns):
        """From now until `check_recovery`, in traffic that is under way too."""
        self._excuses.setdefault(self._epoch, []).extend(patterns)

    def expect(self, cause):
        """Waits until the traffic has met an error that matches."""
        if not any(re.match(cause, error) for error in self._errors):
            self._wait(f"an error like {cause!r}", lambda event: re.match(cause, event.get("error", "")))

    def go_round(self, *excuses):
        """Begins an epoch, and waits for every exchange to be made in it."""
        epoch = self._epoch = self._epoch + 1
        self._excuses[epoch] = list(excuses)
        lanes = set(self.lanes)

        def is_last(event):
            if event.get("epoch") == epoch:
                lanes.discard(event.get("round"))
            return not lanes

        self.ask(lambda program: setattr(program, "epoch", epoch))
        self._wait("a round of traffic", is_last)

    def go_round_again(self):
        self.go_round(*self._excuses.get(self._epoch, ()))

    def check_recovery(self):
        """Traffic is clean from the first push on, and replaced workers are gone with their children."""
        if TORN in self._excuses.get(self._epoch, ()):
            self.go_round(TORN)
        self.go_round()
        self._errors.clear()
        # Where a peer's death has failed the call, a survivor's own error is only printed.
        if wrong := re.search("WrongValue: (.*)", self.driver.raw_stderr):
            raise Violation(wrong[1])
        old, self.workers = self.workers, self._find_workers()
        replaced = [one for worker in old if worker not in self.workers for one in worker[-2:]]
        self.check_gone(lambda: list(filter(is_alive, replaced)))

    def check_gone(self, find):
        if not self.until(lambda: not find()):
            raise Violation(f"leftover processes: {find()}")

    def stop(self, verdict="The run was ended by its driver"):
        self.excuse(STOPPED)
        self.driver.process.stdin.close()
        self.check_end(0, verdict)

    def check_end(self, code, verdict):
        def has_ended():
            return self.driver.process.poll() is not None

        if not self.until(has_ended):
            raise Violation(f"hang: the driver has not ended in {self.patience:g} s")
        if self.driver.process.returncode != code:
            raise Violation(
                f"wrong cause: the driver's status is {self.driver.process.returncode}, not {code}"
            )
        self.check_gone(self.driver.processes)
        while event := self._events.get():
            self._judge(event)
        self.check_verdict(verdict)

    def check_verdict(self, pattern):
        if not re.match(f"Verdict: {pattern}", report := self.doctor()):
            raise Violation(f"wrong cause: the verdict is not like {pattern!r}:\n{report}")

    def until(self, condition):
        deadline = time.monotonic() + self.patience
        while not (is_met := condition()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return is_met

    def doctor(self):
        return self.output_of("doctor")

    def output_of(self, *words):
        command = [
            *(self.stage.bed.login.prefix if self.is_on_hosts else ()),
            sys.executable,
            "-m",
            "shoal",
            *words,
        ]
        try:
            ran = subprocess.run(command, env=os.environ | self._variables, capture_output=True, timeout=60)
        except subprocess.TimeoutExpired:
            return f"`shoal {words[0]}` did not answer."
        return (ran.stdout + ran.stderr).decode()

    def close(self):
        for process in self.driver.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._reader.join()
        with contextlib.suppress(BrokenPipeError):
            self.driver.end()
        self.until(lambda: not self.driver.processes())
        shutil.rmtree(self._runs)
        shutil.rmtree(self.driver.folder)

    def _find_workers(self):
        found = self.ask(lambda program: {n: m.all("pids")().result() for n, m in program.meshes.items()})
        return [
            Worker(mesh, rank, host, *map(psutil.Process, pids))
            for mesh, ranks in found.items()
            for rank, (host, *pids) in enumerate(ranks)
        ]

    def _read(self):
        for line in self.driver.process.stdout:
            self._events.put(json.loads(line))
        self._events.put(None)

    def _wait(self, what, is_it):
        deadline = time.monotonic() + self.patience
        while (left := deadline - time.monotonic()) > 0:
            try:
                event = self._events.get(timeout=left)
            except queue.Empty:
                break
            if event is None:
                raise Violation(f"the driver ended by itself, before {what}")
            self._judge(event)
            if is_it(event):
                return event
        raise Violation(f"hang: waited {self.patience:g} s for {what}")

    def _judge(self, event):
        self.rounds += "round" in event
        if (error := event.get("error")) is None:
            return
        self._errors.append(error)
        if error.startswith("WrongValue: "):
            raise Violation(error.removeprefix("WrongValue: "))
        if not any(re.match(excuse, error) for excuse in self._excuses.get(event["epoch"], ())):
            raise Violation(f"wrong cause, in {event['exchange']}: {error}")
