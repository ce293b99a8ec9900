"""One run of pools and queues, seen from outside."""

import collections
import contextlib
import re
from typing import NamedTuple

import psutil

import shoal

from ..run import Run, Violation, is_alive
from .ledger import Ledger, complaints
from .traffic import LANES, RANKS

# What a member's end, however it comes, does to the calls that had started there.
OF_A_LOST_MEMBER = r"WorkerDied|WorkerOverran|HostLost|(Error|Cancelled): \w+\[.*(restarted|stopped)"


class Worker(NamedTuple):
    pool: str
    host: str
    process: psutil.Process
    agent: psutil.Process


class ServingRun(Run):
    program, lanes = "chaos.serving.program", LANES

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.ledger = Ledger(self.driver.folder / "ledger")
        self._living, self._births = [], 0

    def living(self):
        """Every worker that has begun its constructor and not ended, the oldest first."""
        for pool, host, pid in self.ledger.entries("born")[self._births :]:
            self._births += 1
            with contextlib.suppress(psutil.Error):  # its pid may be another's by now
                if (process := psutil.Process(pid)).environ().get("DRIVER_UNDER_TEST") == str(
                    self.driver.folder
                ):
                    self._living.append(Worker(pool, host, process, process.parent()))
        self._living = [worker for worker in self._living if is_alive(worker.process)]
        return self._living

    def wait_until_whole(self):
        """Each pool has its size, in members that answer and in processes."""
        sizes = processes = None

        def count(program):
            with contextlib.suppress(shoal.Error):
                return program.count_serving()

        def is_whole():
            nonlocal sizes, processes
            sizes, processes = self.ask(count), collections.Counter(one.pool for one in self.living())
            return sizes and all(
                size == serving and processes[pool] == size * RANKS[pool]
                for pool, (size, serving) in sizes.items()
            )

        if not self.until(is_whole):
            raise Violation(f"hang or leftover processes: sizes and answers are {sizes}, with {processes}")

    def check_recovery(self):
        self.wait_until_whole()
        self.go_round()
        pushed = self.ask(lambda program: program.pushed)
        if not self.until(lambda: not self.ask(lambda program: program.laggards(pushed))):
            raise Violation(f"old weights: some members never reach versions {pushed}")
        self.workers = self.living()

    def stop(self):
        super().stop(".*The run was ended by its driver")
        if wrong := re.search("WrongValue: (.*)", self.driver.raw_stderr):
            raise Violation(wrong[1])
        if found := complaints(self.ledger):
            raise Violation("\n".join(found[:10]))
