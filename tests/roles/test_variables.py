import ctypes.util
import os
import re
import subprocess
import sys
import time

import pytest
from prelude import spawn
from probes import ask, variables
from scripting import script_of

import shoal

# Keeps the worker as its child, as a profiler does.
PARENT = ["sh", "-c", '"$@"; code=$?; sleep "${LINGER:-0}"; echo $code > "$0"; exit $code']


def test_precedence_and_where_each_value_came_from(spawn, monkeypatch):
    inherited = {"RANK": "7", "NOTE": "two\nlines", "GONE": "here", "LOCAL_RANK": "3", "GROUP_RANK": "1"}
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    mesh = spawn(2, threads=3, env=shoal.each([{}, {"LOCAL_RANK": "9", "GONE": None, "SHOAL_RUN": "mine"}]))
    assert variables(mesh, *inherited) == [
        ("0", "two\nlines", "here", "0", None),
        ("1", "two\nlines", None, "9", None),
    ]
    assert mesh.variables() == ask(mesh, lambda: dict(os.environ))
    lines = str(mesh[1].variables()[0]).splitlines()
    expected = [
        "driver  NOTE='two\\nlines'",
        "threads OMP_NUM_THREADS='3'",
        "rank    RANK='1'",
        "env=    LOCAL_RANK='9'",
    ]
    assert set(expected) <= set(lines)
    assert "mine" not in variables(mesh, "SHOAL_RUN")


def test_variables_are_set_before_the_interpreter_starts(spawn):
    library = ctypes.util.find_library("anl")

    def is_loaded():
        with open("/proc/self/maps") as maps:
            return "libanl" in maps.read()

    assert ask(spawn(2, env=shoal.each([{}, {"LD_PRELOAD": library}])), is_loaded) == [False, True]


def test_a_wrapper_for_one_rank_takes_its_words_as_they_are(spawn):
    mesh = spawn(2, wrapper=shoal.each([None, ["env", "WRAPPED=$HOME; {rank}"]]))
    assert variables(mesh, "WRAPPED") == [None, "$HOME; {rank}"]


def test_a_wrapper_has_time_to_write_its_report(spawn, tmp_path):
    mesh = spawn(wrapper=[*PARENT, tmp_path / "report"], env={"LINGER": "3.5"}).ready()
    mesh.stop()
    assert (tmp_path / "report").read_text() == "0\n"


def test_a_wrapped_worker_is_still_what_is_examined_and_reported(spawn, tmp_path):
    def stuck():
        time.sleep(1000)

    mesh = spawn(2, wrapper=[*PARENT, tmp_path / "report"])
    assert ask(mesh, os.getpid) == [worker.pid for worker in mesh.status()]
    with pytest.raises(shoal.WorkerDied, match=r"deadline.*\n  last at .* in stuck"):
        ask(mesh[0].with_deadline(0.3), stuck)
    with pytest.raises(shoal.WorkerDied, match="was killed by SIGABRT"):
        ask(mesh[1], os.abort)


def closes_descriptors():
    sys.exit(subprocess.call(sys.argv[1:]))


@pytest.mark.parametrize(
    ("wrapper", "loss"),
    [
        (["env", "-i"], "variable SHOAL_"),
        (
            [sys.executable, "-c", script_of(closes_descriptors)],
            "descriptor 3",
        ),
    ],
)
def test_a_wrapper_that_withholds_something_is_told_the_rule(spawn, wrapper, loss):
    with pytest.raises(shoal.WorkerDied, match=f"{loss}.*A wrapper must pass on its variables and open"):
        spawn(wrapper=wrapper).ready()


def test_a_wrapper_that_is_not_there_is_named(drive):
    @drive
    def driver():
        spawn(4, wrapper=["no-such-profiler"]).ready()

    driver.finish(1)
    assert re.search(r"WorkerDied.*\n  stderr .*could not run no-such-profiler: No such file", driver.stderr)
