"""Runs each trial in a child process with a time limit, and ends whatever it leaves behind."""

import contextlib
import ctypes
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import psutil

from benchmarks import isolation
from benchmarks.outcomes import Outcome

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

_prctl = ctypes.CDLL(None).prctl


class Runner:
    def __init__(
        self, driver: str, peers: Collection[str], timeout: float, python: Path | None = None
    ) -> None:
        """`driver` is the module that runs a trial. `peers` are never started outside a namespace."""
        self._driver, self._peers, self._timeout = driver, peers, timeout
        self._python = str(python or sys.executable)
        self._prefix: list[str] = []
        try:
            self._prefix = isolation.namespace_prefix()
            self.isolation = "a network namespace with loopback only"
        except isolation.NoNamespace as error:
            self.isolation = f"no network namespace could be made ({error})"
        adopt_orphans()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(
                number, lambda received, _: sys.exit(128 + received)
            )  # unwinds through the clean-up

    def run(self, system: str, workload: str) -> Outcome:
        if system in self._peers and not self._prefix:
            return Outcome("skipped", self.isolation)
        # Not under TMPDIR: Ray's socket paths must fit in 107 bytes.
        with tempfile.TemporaryDirectory(prefix="bench", dir="/tmp") as folder:
            home = Path(folder)
            result = home / "result.json"
            command = [*self._prefix, self._python, "-m", self._driver, system, workload, str(result)]
            code, output = self._execute(command, home)
            if result.exists():
                answer = json.loads(result.read_text())
                return Outcome(**answer | {"output": output if answer["status"] == "failed" else ""})
        if code is None:
            return Outcome("timed out", f"no result in {self._timeout:g} s", output=output)
        last_line = output.strip().rpartition("\n")[2]
        return Outcome("failed", f"exit code {code}: {last_line}", output=output)

    def _execute(self, command: list[str], home: Path) -> tuple[int | None, str]:
        """Returns the exit code, or None past the time limit, and the end of the output."""
        log = home / "output.log"
        try:
            with log.open("wb") as sink:
                code: int | None = subprocess.call(
                    command,
                    env=isolation.prepare_home(home),
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                    timeout=self._timeout,
                    start_new_session=True,
                    preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)),
                )
        except subprocess.TimeoutExpired:
            code = None
        finally:
            _end_descendants()
        return code, log.read_text(errors="replace")[-4000:]


def adopt_orphans() -> None:
    _prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _end_descendants() -> None:
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)
