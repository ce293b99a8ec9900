"""AReaL's `PPOTrainer` on two test hosts, with FSDP2 and vLLM."""

import json

import areal_job as areal
import psutil
import pytest

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1200)]

STEPS = 3


def last_error(job):
    assert job.driver.wait(120) == 1, job.output[-20_000:]
    return job.output.rpartition("Traceback (most recent call last)")[2]


def test_an_agent_trains_as_in_the_stock_job_and_a_trainers_death_is_named(tmp_path):
    with areal.job(tmp_path / "shoal") as job:
        job.start_ray([2, 1])
        areal.launch(job, steps=10 * STEPS)
        job.wait_for_engines(STEPS)
        pid, host = job.kill("trainer")
        assert f"on {host} (pid {pid}) was killed by SIGSEGV" in last_error(job)
        job.check_weights(STEPS)
        assert set(job.hosts_of("trainer").values()) == {job.nodes[0].address}
        assert set(job.hosts_of("engine").values()) == {job.nodes[1].address}
        losses, weights = areal.figures(job.output).losses[:STEPS], job.trained()[:STEPS]
    assert len(set(losses)) == STEPS
    with areal.job(tmp_path / "stock", hosts=1) as job:
        areal.launch(job, steps=STEPS, variant="local")
        assert areal.figures(job.wait()).losses == losses
        assert job.trained()[:STEPS] == weights


def test_areals_own_update_crosses_hosts_and_a_servers_death_ends_the_job(tmp_path):
    with areal.job(tmp_path) as job:
        job.start_ray([2, 1])
        areal.launch(job, steps=10 * STEPS, variant="xccl", workflow="plain")
        job.wait_for_engines(STEPS)
        (engine,) = job.hosts_of("engine")
        (server := psutil.Process(engine).parent()).kill()
        error = last_error(job)
        assert f"rollout[0] on {job.nodes[1].address}" in error
        assert f"Its inference server (pid {server.pid}) was killed by SIGKILL" in error
        job.check_weights(STEPS)


def test_two_engines_get_each_steps_weights_and_the_job_ends_well(tmp_path):
    with areal.job(tmp_path) as job:
        job.start_ray([2, 2])
        areal.launch(job, steps=STEPS + 1, engines=2, workflow="plain", data=tmp_path / "data")
        assert len(areal.figures(job.wait()).sync_seconds) == STEPS + 1
        job.check_weights(STEPS, engines=2)
        assert "RDataset connected" in job.output


def test_the_proxy_serves_agents_and_not_areals_control_routes(tmp_path):
    expected = dict.fromkeys(["/alloc_ports", "/call", "/configure", "/create_engine", "/set_env"], 404)
    expected |= dict.fromkeys(["/grant_capacity", "/rl/start_session", "/chat/completions"], 401)
    with areal.job(tmp_path, hosts=1) as job:
        job.launch(areal.HERE / "proxy_routes.py", *expected)
        assert json.loads(job.wait_for("codes: (.*)")[0]) == expected
