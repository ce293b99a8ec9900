"""NeMo-RL's whole GRPO job, from FSDP2 ranks into vLLM on other hosts."""

import re
from pathlib import Path

import pytest
from jobs.nemo_rl.launch import PYTEST, figures, job_for, launched

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1500)]
STEPS = 3


def check_hosts(job):
    trainers, engines = job.hosts_of("trainer"), job.hosts_of("engine")
    assert len(trainers) == 2
    assert not set(trainers.values()) & set(engines.values())


@pytest.fixture(scope="module")
def on_shoal(tmp_path_factory):
    """NeMo-RL's default workers. A rank is killed once enough steps are done."""
    with launched(tmp_path_factory.mktemp("shoal"), steps=100, shoal={}, watched=True) as job:
        job.wait_for(r"Step \d+/\d+", STEPS + 2)
        job.killed = job.kill("trainer")
        job.status = job.driver.wait()
    return job


def test_engines_sample_from_each_steps_weights(on_shoal):
    check_hosts(on_shoal)
    on_shoal.check_weights(STEPS, engines=2)
    assert re.search(r"\[Shoal refit\].*from each rank's shards", on_shoal.output)


def test_a_killed_rank_is_named_with_its_cause(on_shoal):
    pid, host = on_shoal.killed
    assert on_shoal.status != 0
    assert re.search(
        rf"shoal: \w*Policy\w*\[\d\] on {host} \(pid {pid}\) was killed by SIGSEGV", on_shoal.output
    )


def test_losses_and_weights_equal_the_stock_jobs(on_shoal, tmp_path):
    with launched(tmp_path, steps=STEPS + 1) as stock:
        assert "[Shoal refit]" not in stock.wait()
    losses = figures(stock).losses
    print(figures(stock), figures(on_shoal))
    assert len(set(losses)) == STEPS + 1
    assert figures(on_shoal).losses[: STEPS + 1] == losses
    assert on_shoal.trained()[: STEPS + 1] == stock.trained()


def test_the_other_workers_and_nemo_rls_own_loader(tmp_path):
    """The first DTensor worker on two hosts, and vLLM's async engine, which has a process of its own."""
    changes = ["policy.dtensor_cfg._v2=false", "policy.generation.vllm_cfg.async_engine=true"]
    options = {"trainer_hosts": 2, "gpus": 1, "JOB_WITHOUT_AUTOMODEL": 1}
    with launched(tmp_path, *changes, steps=STEPS + 1, shoal={"device": "cpu"}, **options) as job:
        job.wait()
    check_hosts(job)
    job.check_weights(STEPS)


def test_what_a_whole_job_cannot_reach(tmp_path):
    with job_for(tmp_path, hosts=1) as job:
        job.launch(*PYTEST, Path(__file__).with_name("refit_suite.py"))
        job.wait()
