"""SkyRL's dispatcher, actor group, FSDP worker and client sync through Shoal to its worker extension."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from frameworks import python_with
from ray_cluster import RayCluster
from testbed import need

HERE = Path(__file__).parent
JOB = HERE / "skyrl_job"
VARIABLES = {
    "PYTHONPATH": f"{JOB}:{HERE}",
    "GLOO_SOCKET_IFNAME": "eth0",
    "OMP_NUM_THREADS": 1,
    "HF_HUB_DISABLE_TELEMETRY": 1,
    "WANDB_MODE": "disabled",
}


@pytest.fixture(scope="module")
def seen():
    """One job runs every case, since each of its processes takes long to import SkyRL."""
    need()
    python = python_with("skyrl")
    with contextlib.ExitStack() as servers, RayCluster(2, python) as ray:
        near, far = ray.nodes
        places = [(near, "8001"), (near, "8002"), (far, "8001")]
        commands = [
            [*ray.on(at, **VARIABLES), python, JOB / "server.py", at.address, port] for at, port in places
        ]
        started = [servers.enter_context(subprocess.Popen(one, stdout=subprocess.PIPE)) for one in commands]
        ray.start(near, gpus=2, **VARIABLES)  # SkyRL's placement groups ask for them
        assert [server.stdout.readline() for server in started] == [b"up\n"] * 3
        report, urls = ray.home / "seen.json", [f"http://{at.address}:{port}" for at, port in places]
        subprocess.run([*ray.on(near, **VARIABLES), python, JOB / "driver.py", report, *urls], check=True)
        return json.loads(report.read_text())


def all_say(errors, *words):
    return len(errors) == 2 and all(
        error and error.startswith("Error: ") and word in error for error in errors for word in words
    )


@pytest.mark.frameworks
def test_every_server_gets_each_steps_weights(seen):
    assert seen["syncs"] == [[True] * 3] * 2


@pytest.mark.frameworks
def test_a_server_without_the_extension_is_told_at_start(seen):
    assert all_say(seen["stock"], "worker_extension_cls set to shoal.integrations.skyrl.InferenceWorker")


@pytest.mark.frameworks
def test_a_server_on_another_host_is_refused_at_start(seen):
    assert all_say(seen["far"], "2 hosts", "n1, n2")


@pytest.mark.frameworks
def test_a_loaders_error_reaches_every_trainer_rank_and_closes_the_channel(seen):
    assert all_say(seen["failing"], "no room for these weights")
    assert all_say(seen["after"], "channel is closed")


@pytest.mark.frameworks
def test_any_error_on_rank_0_reaches_the_other_rank(seen):
    assert seen["full"] == ["OutOfMemoryError: no room for a copy", "Error: on rank 0: no room for a copy"]


@pytest.mark.frameworks
def test_a_server_that_dies_fails_every_trainer_rank(seen):
    assert all_say(seen["dying"], "an inference server failed")


@pytest.mark.frameworks
def test_a_server_takes_nothing_but_cards(seen):
    assert "not the description of" in seen["no card"]


def test_another_version_gets_one_error(tmp_path):
    (tmp_path / "skyrl-0.4.0.dist-info").mkdir()
    (tmp_path / "skyrl-0.4.0.dist-info" / "METADATA").write_text("Name: skyrl\nVersion: 0.4.0\n")
    command = [sys.executable, "-c", "import shoal.integrations.skyrl"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": tmp_path}, capture_output=True, text=True)
    assert done.stderr.endswith("needs skyrl from 0.3.0 and below 0.4, but this is 0.4.0.\n")
    assert done.stderr.count("Traceback") == 1
