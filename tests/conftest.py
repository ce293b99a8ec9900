import json
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from cgroups import Cgroup
from drivers import Driver
from pacing import (  # noqa: F401
    pytest_collection,
    pytest_collection_modifyitems,
    pytest_exception_interact,
    pytest_timeout_set_timer,
)
from prelude import start
from scripting import script_of

import shoal

pytest.register_assert_rewrite("transport_suite")

# A shell's background jobs ignore SIGINT, and so would every driver that these tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def runs_folder(tmp_path_factory):
    """Keeps the folders of every run, those of child drivers too, out of the user's own."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_RUNS_DIR", str(folder))
        yield folder


@pytest.fixture(scope="module")
def cluster(runs_folder):
    with shoal.start() as cluster:
        yield cluster


@pytest.fixture
def python(tmp_path_factory):
    """Starts an interpreter with these arguments, beside these files."""
    drivers = []

    def python(*arguments, files=(), prepare=None):
        folder = tmp_path_factory.mktemp("driver")
        for name, text in dict(files).items():
            (folder / name).write_text(textwrap.dedent(text))
        drivers.append(Driver(folder, arguments, prepare))
        return drivers[-1]

    yield python
    for driver in drivers:
        driver.end()


@pytest.fixture
def drive(python):
    """Starts a function's body as a script, whose `cluster` is started with these options."""

    def drive(program, prepare=None, **options):
        def begin():
            start(**options)

        return python("main.py", files={"main.py": script_of(begin, program)}, prepare=prepare)

    return drive


@pytest.fixture
def check(drive):
    """Runs such a script, whose assertions are the test, and expects a quiet end."""

    def check(program, **options):
        driver = drive(program, **options)
        output = driver.finish()
        assert driver.stderr == ""
        return output

    return check


@pytest.fixture
def quiet_forks(monkeypatch):
    """From 3.12, Python warns a script that forks while it has threads, as every driver and worker has."""
    monkeypatch.setenv("PYTHONWARNINGS", "ignore:This process:DeprecationWarning")


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A folder with this test's runs alone."""
    monkeypatch.setenv("SHOAL_RUNS_DIR", str(tmp_path / "runs"))
    return tmp_path / "runs"


class Terminal:
    """Runs the `shoal` command, as from another terminal."""

    prefix = ()  # the words that run it on another host

    def start(self, *arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen([*self.prefix, sys.executable, "-m", "shoal", *arguments], text=True, **pipes)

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
def terminal(runs):
    return Terminal()


@pytest.fixture
def cgroup():
    """Makes a group under this process's own, and returns a function with which a child joins it."""
    made = []

    def cgroup(controller, files, limit):
        """`files` names the limit's file in versions 1 and 2."""
        try:
            made.append(group := Cgroup(controller))
            group.file(*files).write_text(str(limit))
        except OSError as error:
            pytest.skip(f"cannot make a {controller} cgroup: {error}")
        return group.join

    yield cgroup
    for group in made:
        group.close()
