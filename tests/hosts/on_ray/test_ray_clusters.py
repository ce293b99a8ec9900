"""Ray clusters that grow, lose nodes or are set up in other ways. Each test starts its own."""

import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pytest
import testbed
from prelude import Actor, forever, spawn, start
from ray_cluster import RayCluster
from ray_drivers import groups, hosts, inner_environment, masks, of_shoal, refusal, until_free, variable
from scripting import script_of

import shoal

MIB = 2**20
OLDEST = "2.48.0"


@pytest.fixture
def own():
    """Three test hosts with no Ray yet."""
    testbed.need()
    with RayCluster(3) as cluster:
        yield cluster


@pytest.mark.timeout(180)
def test_a_lost_host_is_replaced_as_the_cluster_grows(own, script):
    n1, n2, n3 = own.nodes
    own.start(n1, "--labels=ray.io/node-group=head", gpus=1)
    own.start(n2, gpus=2)

    def program():
        with start(join_timeout=1):
            assert "waited 1 s (join_timeout) for the cluster to grow" in refusal(4, gpus=1)
        start(join_timeout=1000)
        mesh = spawn(3, name="trainer", gpus=1)
        print(*hosts(mesh), flush=True)
        try:
            mesh[2].one(Actor.run)(forever, "ready").result()
        except shoal.HostLost:
            mesh.restart()
        print(*hosts(mesh), *masks(mesh), flush=True)
        mesh.stop()
        assert not groups()

    driver = script(own, program)
    driver.expect("n1 n2 n2", "ready")
    [raylet] = [pid for pid in n2.processes() if psutil.Process(pid).name() == "raylet"]
    os.kill(raylet, signal.SIGKILL)
    driver.wait_for_stderr("mesh 'trainer' needs 2 x 1 GPU on 1 host. Waiting")
    own.start(n3, gpus=2, CUDA_VISIBLE_DEVICES="2,3")
    assert "n1 n3 n3 0 2 3\n" in driver.finish()
    assert not of_shoal(n2)


@pytest.mark.timeout(180)
def test_a_head_on_the_wildcard_address(own, script):
    n1, n2, _ = own.nodes
    own.start(n1, address="0.0.0.0")
    own.start(n2)

    def program():
        class Model(Actor):
            def __init__(self, value):
                self.weights = {"w": np.full(2**20, value)}

            def state(self):
                return self.weights

            def least(self):
                return self.weights["w"].min()

        cluster = start()
        sender, receivers = cluster.spawn(Model)(3), cluster.spawn(Model, 4, hosts=2)(0)
        assert hosts(receivers) == ["n1", "n1", "n2", "n2"]
        assert variable(receivers, "MASTER_ADDR") == ["10.77.0.1"] * 4
        shoal.weights.connect(sender, Model.state, receivers, Model.state).push().result()
        assert receivers.all(Model.least)().result() == [3] * 4

    script(own, program).finish()
    assert n2.traffic()[0] > 8 * MIB


@pytest.mark.slow
def test_a_host_that_is_cut_off_is_replaced(own, script):
    testbed.need("nft")
    n1, n2, n3 = own.nodes
    for node in own.nodes:
        own.start(node, gpus=1)

    def program():
        start(lost_after=3)
        mesh = spawn(2, gpus=1)
        print(*hosts(mesh), flush=True)
        try:
            mesh[1].one(Actor.run)(forever, "ready").result()
        except shoal.HostLost:
            mesh.restart()
        print(*hosts(mesh), flush=True)
        mesh.stop()
        until_free(GPU=2)

    driver = script(own, program)
    driver.expect("n1 n2", "ready")
    n2.drop(n1, n3)
    assert "n1 n3\n" in driver.finish()
    while of_shoal(n2):
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_all_of_this_on_the_oldest_ray(tmp_path):
    testbed.need()
    python = inner_environment(tmp_path / "venv")
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode"]
    subprocess.run([*install, "--python", python, f"ray[default]=={OLDEST}"], check=True)

    def look():
        print(metadata.version("ray"), end="")

    assert subprocess.check_output([python, "-c", script_of(look)], text=True) == OLDEST
    options = ["-v", "-m", "", "-k", "not oldest", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 't'}"]
    subprocess.run([python, "-m", "pytest", *options, Path(__file__).parent], check=True)
