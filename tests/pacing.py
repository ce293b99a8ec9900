"""Keeps the suite short: the long files go first, and a test that hangs fails with the doctor's report."""

import gc
import json
import signal
import subprocess
import sys

import pytest

# Run last, one of these would keep the other jobs waiting.
LONGEST_FILES = [
    "test_ray.py",
    "test_grpo_async.py",
    "test_offline_training.py",
    "test_grpo_actors.py",
    "test_grpo_training.py",
    "test_watch.py",
    "test_slurm.py",
    "test_doctor.py",
    "test_lost_hosts.py",
    "test_ray_transport.py",
    "test_ray_clusters.py",
    "test_slurm_jobs.py",
]
SLOW_TEST_SECONDS = 900
DOCTOR_SECONDS = 9
SETTINGS = pytest.StashKey()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import lasts, and the garbage collector would go through it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if marks & {"slow", "frameworks"} and "timeout" not in marks:
            item.add_marker(pytest.mark.timeout(SLOW_TEST_SECONDS))


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_timeout_set_timer(item, settings):
    is_set = yield
    item.stash[SETTINGS] = settings
    fail = signal.getsignal(signal.SIGALRM)

    def report_and_fail(*arguments):
        __tracebackhide__ = True
        item.add_report_section("call", "doctor", reports_on_running_runs())
        fail(*arguments)

    if callable(fail):
        signal.signal(signal.SIGALRM, report_and_fail)
    return is_set


@pytest.hookimpl(wrapper=True)
def pytest_exception_interact(node):
    """pytest-timeout stops its timer at any failure, but the fixtures' ends may hang as well."""
    yield
    if SETTINGS in node.stash and node.stash[SETTINGS].method == "signal" and not node.config.option.usepdb:
        node.config.hook.pytest_timeout_set_timer(item=node, settings=node.stash[SETTINGS])


def reports_on_running_runs():
    """Before the test is unwound, which would end them."""
    runs = json.loads(output_of(start("ps", "--json")) or "[]")
    doctors = [start("doctor", run["run"]) for run in runs if run["condition"] in ("running", "unknown")]
    return "\n".join(map(output_of, doctors)) or "No run is running."


def start(*arguments):
    command = ["timeout", "--signal=KILL", str(DOCTOR_SECONDS / 2), sys.executable, "-m", "shoal", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def output_of(process):
    return process.communicate()[0]
