import contextlib
import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

PRELUDE = """
import os, signal, subprocess, sys, threading, time
import shoal

class Actor:
    def run(self, function, *args):
        return function(*args)

def spawn(shape=1, **options):
    return cluster.spawn(Actor, shape, **options)()

def forever(word=None):
    if word:
        os.write(1, f"{word}\\n".encode())
    while True:
        time.sleep(1)

def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.002)

def touch(file):
    open(file, "w").close()
"""


class Driver:
    """A program in a process and session of its own, as a shell would start it."""

    def __init__(self, folder, arguments):
        self.folder = folder
        self._errors = folder / "stderr"
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=folder,
                env=os.environ | {"DRIVER_UNDER_TEST": str(folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )

    @property
    def stderr(self):
        return self._errors.read_text()

    def expect(self, *lines):
        assert [self.process.stdout.readline().strip() for _ in lines] == list(lines), self.stderr

    def send(self, text="\n"):
        self.process.stdin.write(text)
        self.process.stdin.flush()

    def finish(self, code=0):
        """Waits for the end, and returns the rest of the output."""
        self.process.stdin.close()
        assert self.process.wait() == code, self.stderr
        return self.process.stdout.read()

    def processes(self):
        """The driver and all that came of it, whoever their parents are by now."""
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("DRIVER_UNDER_TEST") == str(self.folder)]

    def wait_until_nothing_is_left(self, but=()):
        while any(process.pid not in but for process in self.processes()):
            time.sleep(0.01)

    def wait_for_stderr(self, text):
        while text not in self.stderr:
            assert self.process.poll() is None, self.stderr
            time.sleep(0.01)

    def wait_until_asleep(self):
        while psutil.Process(self.process.pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.002)

    def end(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with self.process:
            pass


@pytest.fixture
def python(tmp_path_factory):
    """Starts an interpreter with these arguments, beside these files."""
    drivers = []

    def python(*arguments, files=()):
        folder = tmp_path_factory.mktemp("driver")
        for name, text in dict(files).items():
            (folder / name).write_text(textwrap.dedent(text))
        drivers.append(Driver(folder, arguments))
        return drivers[-1]

    yield python
    for driver in drivers:
        driver.end()


@pytest.fixture
def drive(python):
    """Starts a script that has PRELUDE and a running `cluster`."""
    return lambda body: python(
        "main.py", files={"main.py": f"{PRELUDE}\ncluster = shoal.start()\n{textwrap.dedent(body)}"}
    )


@pytest.fixture
def check(drive):
    """Runs such a script, whose assertions are the test, and expects a quiet end."""

    def check(body):
        driver = drive(body)
        output = driver.finish()
        assert driver.stderr == ""
        return output

    return check
