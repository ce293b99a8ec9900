"""What the whole job does not reach: a backend that gathers its tensors, and a user's mistakes."""

import json
import subprocess
import time
import types

import pytest
from jobs.whole_job import Job
from skyrl_job import HERE, NEWEST, PACKAGES

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]
SERVERS = "skyrl.backends.skyrl_train.inference_servers"
EXTENSION = "shoal.integrations.skyrl.InferenceWorker"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("worker"), NEWEST, PACKAGES, site=["skyrl_site"], paths=[HERE]) as job:
        stock = f"{SERVERS}.new_inference_worker_wrap.NewInferenceWorkerWrap"
        urls = [serve(job, port, extension) for port, extension in [(8000, EXTENSION), (8001, stock)]]
        job.launch(HERE / "one_worker.py", job.model, *urls)
        (outcomes,) = job.wait_for("outcomes: (.*)\n")
    return types.SimpleNamespace(job=job, outcomes=json.loads(outcomes), urls=urls)


def serve(job, port, extension):
    """As SkyRL's external servers are started."""
    host = job.nodes[1]
    command = [*job.on(host), job.python, "-m", f"{SERVERS}.vllm_server_actor", f"--model={job.model}"]
    command += [f"--host={host.address}", f"--port={port}", f"--worker-extension-cls={extension}"]
    command += ["--worker-cls=vllm.v1.worker.cpu_worker.CPUWorker", "--enforce-eager", "--max-model-len=128"]
    with (path := job.folder / f"server-{port}").open("w") as log:
        server = subprocess.Popen(command, cwd=job.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    job.callback(server.wait)
    job.callback(server.kill)
    while "Application startup complete" not in path.read_text():
        assert server.poll() is None, path.read_text()
        time.sleep(0.2)
    return f"http://{host.address}:{port}"


def test_whole_tensors_from_a_workers_source_reach_an_external_server(seen):
    assert seen.outcomes["gathered"] is None
    seen.job.check_weights(2)


def test_a_server_without_the_extension_is_named_with_the_setting(seen):
    assert seen.urls[1] in seen.outcomes["no extension"]
    assert f"worker_extension_cls has to be {EXTENSION}" in seen.outcomes["no extension"]


def test_an_actors_class_is_refused(seen):
    assert "before ray.remote" in seen.outcomes["actor"]


def test_a_trainer_that_would_go_round_shoal_is_told(seen):
    assert "Have it take with_shoal(Gathering)" in seen.outcomes["own worker"]


@pytest.mark.parametrize(
    "name", ["weight_sync_backend", "fp8_weight_sync_mode", "speculative_config", "sync_mode"]
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(seen, name):
    (outcome,) = (outcome for path, outcome in seen.outcomes.items() if path.endswith(f".{name}"))
    assert name in outcome
