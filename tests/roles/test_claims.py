"""Several runs on one machine divide its GPUs."""

import json
import os
import re

import host_programs
import pytest
from probes import Probe, ask

import shoal
from shoal._engines.hosts import gpus as hardware
from shoal._util.variable_names import CUDA


@pytest.fixture(autouse=True)
def four(plain_shell, monkeypatch):
    monkeypatch.setenv(CUDA, "4,5,6,7")


@pytest.fixture
def other():
    with shoal.start(name="sweep\N{SNOWMAN}" * 9) as other:
        yield other


@pytest.fixture
def hold(python):
    return lambda *arguments: python(*host_programs.command(host_programs.hold_gpus, *arguments)[1:])


def gpus(mesh):
    return "".join(ask(mesh, lambda: "".join(shoal.context().gpus)))


def answer(driver):
    return json.loads(driver.read_line().removeprefix("shown "))


def test_a_run_gets_what_the_others_leave(spawn, other):
    trainer = other.spawn(Probe, 3, name="trainer", gpus=1)()
    assert gpus(spawn(name="critic", gpus=1)) == "7"
    with pytest.raises(shoal.PlacementError) as caught:
        spawn(gpus=1)
    held = r"0 free: GPU 7, held by 'critic' and GPU 4,5,6, held by 'trainer' of run [-\w]+ \(sweep.sweep"
    assert re.search(rf"{held}.*\n.*SHOAL_SHARE_GPUS=1", str(caught.value))
    trainer.stop()
    assert gpus(spawn(3, gpus=1)) == "456"


def test_a_claim_lasts_through_a_restart_and_while_a_mesh_is_beside(spawn, other):
    trainer = other.spawn(Probe, gpus=2)()
    sampler = other.spawn(Probe, beside=trainer)()
    trainer.stop()
    sampler.restart()
    assert gpus(spawn(gpus=2)) == "67"


def test_listed_gpus_are_shared_on_purpose_and_still_count_as_taken(spawn, other, capfd):
    trainer = other.spawn(Probe, name="trainer", gpus=1)()
    assert gpus(spawn(name="guest", gpus=[0, 1])) == "45"
    assert "mesh 'guest' shares GPU 4, held by 'trainer' of run" in capfd.readouterr().err
    trainer.stop()
    assert gpus(other.spawn(Probe, gpus=1)()) == "6"


def test_a_run_that_may_share_takes_the_free_ones_first(spawn, other, monkeypatch):
    other.spawn(Probe, gpus=3)()
    monkeypatch.setenv("SHOAL_SHARE_GPUS", "yes")
    with pytest.raises(ValueError, match="SHOAL_SHARE_GPUS must be 0 or 1"):
        spawn(gpus=2)
    monkeypatch.setenv("SHOAL_SHARE_GPUS", "1")
    assert gpus(spawn(gpus=2)) == "74"


def test_a_run_inside_a_worker_has_that_workers_gpus(spawn):
    def nest():
        with shoal.start() as inner:
            return inner.spawn(Probe, 2, gpus=1)().all("run")(os.getenv, CUDA).result()

    assert ask(spawn(gpus=2), nest) == [["4", "5"]]


def test_runs_that_race_get_different_gpus(hold, tmp_path):
    drivers = [hold(f"run-{number}", 1, str(tmp_path / "go")) for number in range(5)]
    for driver in drivers:
        while len(driver.processes()) < 2:  # it and its agent
            assert driver.process.poll() is None
    (tmp_path / "go").touch()
    answers = list(map(answer, drivers))
    assert sorted(one["places"][0][-1] for one in answers if isinstance(one, dict)) == list("4567")


def test_a_killed_run_frees_its_gpus_though_its_fork_lives(spawn, hold):
    driver = hold("doomed", 4)
    assert len(answer(driver)["places"]) == 4
    driver.process.kill()
    assert gpus(spawn(gpus=4)) == "4567"


def test_masks_that_name_one_gpu_differently_compete_for_it(spawn, other, monkeypatch):
    monkeypatch.setattr(hardware, "_devices", lambda _: [f"GPU-{digit}{os.getpid()}-1" for digit in "abc"])
    monkeypatch.setenv(CUDA, f"GPU-b{os.getpid()}")
    other.spawn(Probe, gpus=1)()
    monkeypatch.setenv(CUDA, "1,2")
    assert gpus(spawn(gpus=1)) == "2"


def test_one_name_for_different_gpus_is_no_conflict(spawn, other, monkeypatch):
    """As when a cgroup shows each task only its own."""
    monkeypatch.setenv(CUDA, "0")
    for cluster_spawn, digit in (lambda **options: other.spawn(Probe, **options)(), "a"), (spawn, "b"):
        monkeypatch.setattr(hardware, "_devices", lambda _, digit=digit: [f"GPU-{digit}{os.getpid()}"])
        assert gpus(cluster_spawn(gpus=1)) == "0"
