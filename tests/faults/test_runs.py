"""`shoal ps` and `shoal stop`, and the folders that runs leave."""

import json
import os
import shutil
import signal
import sys
import time

import pytest
from prelude import Actor, spawn, step
from scripting import script_of

import shoal


def waiting():
    mesh = spawn(2).ready()
    print("up", flush=True)
    sys.stdin.read()
    print(mesh.all(Actor.run)(int).result())


@pytest.mark.parametrize(("flags", "code"), [((), 128 + signal.SIGTERM), (("--force",), -signal.SIGKILL)])
def test_a_stop_ends_one_run_and_its_twin_never_notices(drive, terminal, flags, code):
    survivor, other = drive(waiting, name="twin"), drive(waiting, name="twin")
    survivor.expect("up")
    other.expect("up")
    ids = {run["pid"]: run["run"] for run in terminal.json("ps") if run["workers"] == 2}
    assert "say which of these runs" in terminal("stop", "twin", code=2)
    assert terminal.json("stop", ids[other.process.pid][-6:], *flags)["was_running"]
    assert other.process.wait() == code
    other.wait_until_nothing_is_left()
    assert "stopped by `shoal stop`" in terminal("doctor", ids[other.process.pid])
    assert "already ended" in terminal("stop", ids[other.process.pid])

    again = drive(waiting, name="twin")
    again.expect("up")
    assert sorted(run["condition"] for run in terminal.json("ps")) == ["ended", "running", "running"]
    for driver in (again, survivor):
        assert (driver.finish(), driver.stderr) == ("[0, 0]\n", "")


def test_a_stop_kills_a_driver_that_ignores_it(drive, terminal):
    def program():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        waiting()

    driver = drive(program, name="exp/deaf", grace=0.2)
    driver.expect("up")
    terminal("stop", "exp/deaf")
    assert driver.process.wait() == -signal.SIGKILL


@pytest.mark.parametrize("command", ["doctor", "status", "logs", "attach", "stop"])
def test_a_missing_run_is_one_line(terminal, runs, command):
    (line,) = terminal(command, "absent", code=2).splitlines()
    assert f"no run 'absent' in {runs}" in line


@pytest.mark.parametrize("file", ["run.json", "state.json"])
@pytest.mark.parametrize(
    "text", ["", '{"format": 1, "wor', "[]", '{"format": 99}', '{"format": 1, "workers": 3}']
)
def test_a_damaged_record_is_named_and_hides_no_other_run(terminal, runs, file, text):
    for name in ("damaged", "whole"):
        shoal.start(name=name).stop()
    (damaged,) = (
        path.parent for path in runs.glob("*/run.json") if "damaged" in json.loads(path.read_text())["name"]
    )
    (damaged / file).write_text(text)
    (line,) = terminal("doctor", damaged.name, code=2).splitlines()
    assert str(damaged / file) in line
    assert "whole" in terminal("ps")


def test_a_copied_folder_is_found_by_any_path(terminal, runs, tmp_path, monkeypatch):
    shoal.start(name="runs").stop()
    (folder,) = (path.parent for path in runs.glob("*/run.json"))
    copy = shutil.copytree(folder, tmp_path / "kept")
    for start, path in (tmp_path, "kept"), (tmp_path, "./kept"), (copy, "."):
        monkeypatch.chdir(start)
        assert terminal.json("status", path)["run"] == "kept"
    monkeypatch.chdir(tmp_path)
    assert terminal.json("status", "runs")["run"] == folder.name  # the run's name, and not that folder


def test_a_run_under_a_long_path_can_be_asked_and_its_command_stays_text(python, terminal, runs, monkeypatch):
    monkeypatch.setenv("SHOAL_RUNS_DIR", str(runs / ("long folder " * 15)))

    def program():
        shoal.start()
        step("up")

    driver = python("-c", "'\x1b]0;x\x07'\n" + script_of(program))
    driver.expect("up")
    header, row = terminal("ps").splitlines()
    assert "running" in row
    assert (header + row).isprintable()


def test_failed_runs_outlast_a_sweep_of_good_ones(python, runs):
    def fail():
        shoal.start(name="raised")
        raise ZeroDivisionError

    def die():
        shoal.start(name="killed")
        os.kill(os.getpid(), signal.SIGKILL)

    python("-c", script_of(fail)).finish(1)
    killed = python("-c", script_of(die))
    killed.finish(-9)
    killed.wait_until_nothing_is_left()
    with shoal.start(name="lost a worker") as cluster, pytest.raises(shoal.WorkerDied):
        cluster.spawn("os:_exit")(3).ready()
    shoal.start(name="good").stop()
    for _ in range(51):
        shoal.start(name="sweep").stop()
    names = [json.loads(record.read_text())["name"] for record in runs.glob("*/run.json")]
    assert sorted(set(names)) == ["killed", "lost a worker", "raised", "sweep"]
    assert names.count("sweep") == 50


def test_old_runs_are_pruned_but_never_a_running_one_or_other_files(runs):
    def finished_run():
        with shoal.start() as cluster:
            return runs / cluster.name

    with shoal.start() as running:
        template = finished_run()
        (runs / "notes").mkdir()
        elsewhere = finished_run()
        record = json.loads((elsewhere / "run.json").read_text())
        (elsewhere / "run.json").write_text(json.dumps(record | {"host": "another"}))
        kept = [runs / running.name, runs / "notes", elsewhere]
        for folder in (template, *kept):
            os.utime(folder, (0, time.time() - 31 * 86400))
        first = finished_run()
        assert not template.exists()
        later = [finished_run() for _ in range(50)]
        assert not first.exists()
        assert all(folder.exists() for folder in kept + later[1:])
