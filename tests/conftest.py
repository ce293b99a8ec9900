import signal
import textwrap

import pytest
from drivers import PRELUDE, Driver

import shoal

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
    """Starts a script that has PRELUDE and a running `cluster`, started with these options."""

    def drive(body, prepare=None, **options):
        script = f"{PRELUDE}\ncluster = shoal.start(**{options})\n{textwrap.dedent(body)}"
        return python("main.py", files={"main.py": script}, prepare=prepare)

    return drive


@pytest.fixture
def check(drive):
    """Runs such a script, whose assertions are the test, and expects a quiet end."""

    def check(body, **options):
        driver = drive(body, **options)
        output = driver.finish()
        assert driver.stderr == ""
        return output

    return check
