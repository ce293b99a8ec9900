import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """A folder with this test's runs alone."""
    monkeypatch.setenv("SHOAL_RUNS_DIR", str(tmp_path / "runs"))
    return tmp_path / "runs"


class Terminal:
    """Runs the `shoal` command, as from another terminal."""

    def start(self, *arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-m", "shoal", *arguments], text=True, **pipes)

    def __call__(self, *arguments, code=0, typed=""):
        command = self.start(*arguments)
        output, errors = command.communicate(typed)
        assert (command.returncode, errors if code == 0 else "") == (code, ""), output + errors
        return output + errors

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def until(self, condition, *arguments):
        while not condition(answer := self.json(*arguments)):
            time.sleep(0.02)
        return answer

    def verdict(self, kind):
        """The report, once the ranks have got to where they stay."""
        self.until(lambda report: report["verdict"]["kind"] == kind, "doctor")
        return self("doctor")


@pytest.fixture
def terminal():
    return Terminal()


@pytest.fixture
def cgroup():
    """Makes a group under this process's own, and returns a function with which a child joins it."""
    made = []

    def cgroup(controller, files, limit):
        """`files` names the limit's file in versions 1 and 2."""
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        is_unified = controller not in own
        parent = own.get("", "") if is_unified else f"/{controller}{own[controller]}"
        folder = Path(f"/sys/fs/cgroup{parent}", f"shoal-test-{os.getpid()}")
        try:
            folder.mkdir()
            made.append(folder)
            (folder / files[is_unified]).write_text(str(limit))
        except OSError as error:
            pytest.skip(f"cannot make a {controller} cgroup: {error}")
        for swap in ("memory.swappiness", "memory.swap.max"):
            with contextlib.suppress(OSError):
                (folder / swap).write_text("0")
        return lambda: (folder / "cgroup.procs").write_text(str(os.getpid()))

    yield cgroup
    for folder in made:
        while (folder / "cgroup.procs").read_text():
            time.sleep(0.01)
        folder.rmdir()
