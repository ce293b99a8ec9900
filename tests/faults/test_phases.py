"""`mesh.status()` and `shoal status` say what each worker is doing, and why."""

import json
import os
import re
import sys
import threading
import time

import pytest
from prelude import Actor, error_of, spawn, touch, wait_for
from scripting import script_of

import shoal


def until(mesh, phase):
    while (status := mesh.status()[0]).phase != phase:
        time.sleep(0.005)
    return status


def test_a_worker_goes_through_each_phase(check, tmp_path):
    def sitecustomize():
        wait_for("prepared")

    def model():
        wait_for("imported")

        class Model:
            def __init__(self):
                wait_for("constructed")

            def step(self):
                wait_for("stepped")

    for module in sitecustomize, model:
        (tmp_path / f"{module.__name__}.py").write_text(script_of(module))

    @check
    def program(cluster):
        mesh = cluster.spawn("model:Model", env={"PYTHONPATH": str(tmp_path)})()
        for phase, gate in [
            ("preparing", "prepared"),
            ("importing", "imported"),
            ("constructing", "constructed"),
        ]:
            first = until(mesh, phase)
            assert mesh.status()[0].seconds > first.seconds
            touch(gate)
        assert until(mesh, "idle").pid == first.pid
        mesh.one("step")()
        assert until(mesh, "running").detail == "step(), call 2"
        touch("stepped")
        mesh.stop()
        assert mesh.status()[0].phase == "stopped"


def test_a_dead_rank_says_why_and_workers_can_ask_too(drive):
    @drive
    def driver():
        mesh = spawn(2)
        error_of(mesh[1].one(Actor.run)(os._exit, 3))
        for status in mesh[0].one(Actor.run)(mesh.status).result():
            print(status.rank, status.phase, "exited with code 3" in status.detail)

    assert driver.finish() == "0 running False\n1 dead True\n"


def test_a_slow_constructor_and_a_wait_for_a_gpu_are_told_apart(drive, terminal, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")

    def program(cluster):
        class Slow:
            def __init__(self):
                wait_for("open")

        class Owner:
            def __shoal_shutdown__(self):
                touch("stopping")
                wait_for("open")

        slow = cluster.spawn(Slow)()
        owner = cluster.spawn(Owner, gpus=1)().ready()
        threading.Thread(target=owner.stop).start()
        wait_for("stopping")
        heir = spawn(name="heir", gpus=1)
        until(slow, "constructing")
        print("up", flush=True)
        print(
            heir.one(Actor.run)(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], *shoal.context().gpus)).result()
        )

    driver = drive(program, grace=1000)
    driver.expect("up")
    table = terminal("status")
    assert re.search(r"slow\[0\] +\d+ +constructing .* __init__\(\)", table)
    assert re.search(r"heir\[0\] +- +waiting .* for GPU 4, held by 'owner', which is stopping", table)
    driver.wait_for_stderr("[0] constructing")
    driver.wait_for_stderr("[0] waiting for GPU 4, held by 'owner'")
    (driver.folder / "open").touch()
    assert driver.finish() == "('4', '4')\n"


@pytest.mark.parametrize(
    ("mask", "there"), [("0,1", "has 2 .* 1 free: GPU 0, held by 'first'"), ("", "has 0")]
)
def test_gpus_that_will_never_be_free_are_refused_at_once(drive, monkeypatch, mask, there):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)

    @drive
    def driver():
        spawn(name="first", gpus=int(bool(mask)))
        spawn(2, name="second", gpus=1)

    driver.finish(1)
    assert re.search(rf"PlacementError: mesh 'second' needs 2 x 1 GPUs, but \S+ {there}", driver.stderr)


def test_watching_goes_on_until_the_run_ends_and_folds_many_ranks(drive, terminal):
    @drive
    def driver():
        spawn(17).ready()
        print("up", flush=True)
        sys.stdin.read()

    driver.expect("up")
    assert re.search(r"\nactor\[0-16\] +- +idle", terminal("status"))
    with terminal.start("status", "--watch", "--json") as watch:
        first = json.loads(watch.stdout.readline())
        driver.finish()
        last = json.loads(watch.stdout.readlines()[-1])
    assert (first["condition"], [worker["phase"] for worker in first["workers"]]) == (
        "running",
        ["idle"] * 17,
    )
    assert (last["condition"], {worker["phase"] for worker in last["workers"]}) == ("ended", {"stopped"})
