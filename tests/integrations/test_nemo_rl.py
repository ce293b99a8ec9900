"""NeMo-RL's own configuration, synchronizer, worker groups and mixins refit through Shoal."""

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
JOB = HERE / "nemo_rl_job"


@pytest.fixture(scope="module")
def seen():
    """One job runs every case, since each of its processes takes long to import NeMo-RL."""
    if not (source := os.environ.get("SHOAL_NEMO_RL_SOURCE")):
        pytest.skip("NeMo-RL is not on PyPI: set SHOAL_NEMO_RL_SOURCE to a checkout (see docs/nemo-rl.md)")
    need()
    python = python_with("nemo-rl")
    variables = {
        "PYTHONPATH": f"{JOB}:{HERE}:{Path(source).resolve()}",
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "WANDB_MODE": "disabled",
    }
    with RayCluster(2, python) as ray:
        near, far = ray.nodes
        ray.start(near, resources={"near": 4}, **variables)
        ray.start(far, resources={"far": 1}, **variables)
        report = ray.home / "seen.json"
        subprocess.run([*ray.on(near, **variables), python, JOB / "driver.py", report], check=True)
        return json.loads(report.read_text())


@pytest.mark.frameworks
@pytest.mark.parametrize("channel", ["kept", "released"])
def test_every_generation_worker_gets_each_steps_weights(seen, channel):
    assert seen[channel] == [[True, True]] * 2


@pytest.mark.frameworks
def test_a_failed_refit_is_stale_and_the_next_works_after_shutdown(seen):
    assert seen["failing"]
    assert seen["is_stale"]
    assert seen["recovered"] == [True, True]


@pytest.mark.frameworks
def test_a_worker_on_another_host_is_refused_at_start(seen):
    assert "2 hosts or containers (n1, n2)" in seen["far"]


@pytest.mark.frameworks
def test_a_worker_that_dies_fails_the_refit_and_leaves_no_policy_rank_waiting(seen):
    assert seen["dying"]
    assert seen["trains_on"] == [None, None]


@pytest.mark.parametrize(
    ("module", "why"),
    [
        ("utils/other.py", "there is no module nemo_rl.utils.checkpoint_engines"),
        ("utils/checkpoint_engines/base.py", "this one differs in init_policy_process_group"),
    ],
)
def test_another_version_gets_one_error(tmp_path, module, why):
    path = tmp_path / "nemo_rl" / module
    path.parent.mkdir(parents=True)
    path.write_text("import abc\nclass CheckpointEngine(abc.ABC): pass\n")
    command = [sys.executable, "-c", "import shoal.integrations.nemo_rl"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": tmp_path}, capture_output=True, text=True)
    assert why in done.stderr.splitlines()[-1]
    assert done.stderr.count("Traceback") == 1
