"""SkyRL's own GRPO loop, with real vLLM servers and its weights on Shoal."""

import re
import types

import pytest
import skyrl_job
from skyrl_job import HERE, SHOAL, WITH_STRATEGIES, started

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1800)]
STEPS = 3


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """Two trainer hosts and an engine's. After the steps that count, a trainer crashes."""
    with started(tmp_path_factory.mktemp("apart"), SHOAL, 2, 1, steps=100, watched=True) as job:
        job.wait_for_engines(STEPS)
        pid, host = job.kill("trainer")
        job.driver.wait()
    return types.SimpleNamespace(job=job, pid=pid, host=host)


def test_the_engine_has_each_steps_weights_from_two_other_hosts(apart):
    trainers, engines = (set(apart.job.hosts_of(role).values()) for role in ("trainer", "engine"))
    assert (len(trainers), len(engines), trainers & engines) == (2, 1, set())
    apart.job.check_weights(STEPS)


def test_a_killed_trainer_is_named_with_its_cause(apart):
    assert apart.job.driver.returncode
    death = rf"shoal: FSDPPolicyWorkerBase\[\d\] on {apart.host} \(pid {apart.pid}\) was killed by SIGSEGV"
    assert re.search(death, apart.job.output), apart.job.output[-20_000:]


def test_losses_equal_the_stock_jobs(apart, tmp_path):
    stock = skyrl_job.run(tmp_path, shoal=False, steps=STEPS).losses
    assert len(set(stock)) == STEPS
    assert skyrl_job.figures(apart.job).losses[:STEPS] == stock


def test_colocated_engines_have_each_steps_weights_though_sleep_loses_them(tmp_path):
    with started(tmp_path, SHOAL, 2, 0, STEPS + 1) as job:
        job.wait()
    job.check_weights(STEPS, engines=2)


def test_a_trainer_of_ones_own_on_a_release_with_transfer_strategies(tmp_path):
    setting = "generator.inference_engine.engine_init_kwargs.worker_extension_cls"
    options = {"layers": WITH_STRATEGIES, "changes": {setting: "shoal.integrations.skyrl.InferenceWorker"}}
    with started(tmp_path, [HERE / "own_trainer.py"], 2, 1, STEPS + 1, **options) as job:
        job.wait()
    job.check_weights(STEPS)
