"""OpenRLHF's own training command on two test hosts, with DeepSpeed and vLLM."""

import openrlhf_job as openrlhf
import pytest

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1200)]

STEPS = 4


def test_zero_3_trains_as_the_stock_job_does_and_a_death_is_named(tmp_path):
    with openrlhf.job(tmp_path / "shoal") as job:
        job.start_ray([2, 1])
        openrlhf.launch(job, steps=2 * STEPS, watched=True)
        job.wait_for(openrlhf.STEP, STEPS)
        pid, host = job.kill("trainer")
        job.wait_for(rf"shoal: PolicyModelActor\[\d\] on {host} \(pid {pid}\) was killed by SIGSEGV")
        job.check_weights(STEPS - 1)
        assert set(job.hosts_of("trainer").values()) != set(job.hosts_of("engine").values())
        losses, trained = openrlhf.figures(job.output).losses[:STEPS], job.trained()[:STEPS]
    with openrlhf.job(tmp_path / "stock") as job:
        job.start_ray([2, 1])
        openrlhf.launch(job, steps=2 * STEPS, stock=True)
        job.wait_for(openrlhf.STEP, STEPS)
        assert losses == openrlhf.figures(job.output).losses[:STEPS]
        assert trained == job.trained()[:STEPS]
    assert len(set(losses)) == STEPS


def test_four_engines_under_a_head_on_the_wildcard_address(tmp_path):
    with openrlhf.job(tmp_path) as job:
        job.start(job.nodes[0], cpus=16, gpus=3, address="0.0.0.0")
        job.start(job.nodes[1], cpus=16, gpus=2)
        openrlhf.launch(job, "--ds.zero_stage=2", steps=STEPS, trainers=1, engines=4)
        job.wait()
        job.check_weights(STEPS - 1, engines=4)
        assert set(job.hosts_of("engine").values()) == {"n1", "n2"}
