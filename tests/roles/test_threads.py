import os
import re
import resource

import pytest
from prelude import Actor, raised, spawn
from probes import ask, variables

import shoal
from shoal import _core
from shoal._engines.placement.variables import THREAD_VARIABLES


def has_one_thread_in_each_pool():
    found = spawn().all(Actor.run)(lambda: [os.environ[name] for name in THREAD_VARIABLES]).result()
    assert found == [["1"] * 4], found


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(_core, "usable_cpus", lambda: 256)


def test_each_mesh_divides_all_the_cores_among_its_own_workers(spawn, many_cores):
    assert variables(spawn(3), *THREAD_VARIABLES) == [("85",) * 4] * 3
    assert variables(spawn(2), "OMP_NUM_THREADS") == ["128"] * 2


def test_shoals_own_threads_do_not_grow_with_cores(spawn, many_cores):
    assert ask(spawn(), lambda: len(os.listdir("/proc/self/task"))) == [2]


def test_an_allocation_counts(spawn, many_cores, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert variables(spawn(), "OMP_NUM_THREADS") == ["2"]
    assert variables(spawn(3), "OMP_NUM_THREADS") == ["1"] * 3


def test_the_affinity_mask_counts(check):
    check(
        has_one_thread_in_each_pool, prepare=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    )


def test_a_cgroups_quota_counts(check, cgroup):
    check(has_one_thread_in_each_pool, prepare=cgroup("cpu", ["cpu.cfs_quota_us", "cpu.max"], 150_000))


def test_the_users_counts_stand_unless_threads_is_given(spawn, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.setenv("RAYON_NUM_THREADS", "")
    assert variables(spawn(), *THREAD_VARIABLES) == [("5", "5", "5", "")]
    assert variables(spawn(env={"OMP_NUM_THREADS": "7"}), *THREAD_VARIABLES) == [("7", "7", "7", "")]
    assert variables(spawn(threads=3, env={"MKL_NUM_THREADS": "0"}), *THREAD_VARIABLES) == [
        ("3", "0", "3", "3")
    ]


def test_torch_and_numpy_follow(spawn):
    def pools():
        import numpy
        import torch

        numpy.ones((512, 512)) @ numpy.ones((512, 512))
        torch.ones(512, 512) @ torch.ones(512, 512)
        return torch.get_num_threads(), len(os.listdir("/proc/self/task"))

    assert ask(spawn(threads=1), pools) == [(1, 2)]


def test_a_low_soft_limit_on_files_is_raised_and_a_hard_one_is_named_before_anything_starts(check):
    def program():
        spawn(20).ready()
        text = str(raised(shoal.PlacementError, spawn, 40, name="many"))
        assert "mesh 'many' needs 40 workers" in text
        assert "(`ulimit -Hn`) is 256" in text

    check(program, prepare=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 256)))


def test_a_limit_on_threads_is_named_before_anything_starts(drive, cgroup):
    def program():
        spawn(2, name="wide", threads=64).ready()
        spawn(30, name="many")

    driver = drive(program, prepare=cgroup("pids", ["pids.max", "pids.max"], 40))
    driver.finish(1)
    limit = r"The limit on threads and processes for its cgroup \(.*pids.max\) is 40, and \d+ are in use now."
    assert re.search(
        rf"shoal: mesh 'wide' needs 2 workers on \S+, whose pools may take 130 threads. {limit}",
        driver.stderr,
    )
    assert re.search(
        rf"PlacementError: mesh 'many' needs 30 workers on \S+, with 60 threads at the least. {limit}",
        driver.stderr,
    )
