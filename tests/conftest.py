import signal

import pytest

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
