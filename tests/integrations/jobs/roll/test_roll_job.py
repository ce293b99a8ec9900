"""ROLL's own RLVR pipeline, with FSDP2 and vLLM."""

import pytest
import roll_job

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

STEPS = 3


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """Has trained, and then lost a rank."""
    with roll_job.launch(tmp_path_factory.mktemp("ours"), watched=True) as job:
        job.wait_for("metrics_tag", STEPS + 1)
        job.killed = job.kill("trainer")
        job.driver.wait()
        job.wait_for("shoal: .* was killed")
    return job


def test_an_engine_on_another_host_has_the_weights_of_each_step(ours):
    assert sorted(ours.hosts_of("trainer").values()) == ["n1", "n2"]
    assert list(ours.hosts_of("engine").values()) == ["n3"]
    ours.check_weights(STEPS)
    assert all(step["time/actor_train/model_update/push"] > 0 for step in roll_job.metrics(ours, STEPS))


def test_a_killed_rank_is_named_with_its_cause(ours):
    pid, host = ours.killed
    assert ours.driver.returncode != 0
    assert f"ActorWorker[{int(host[1]) - 1}] on {host} (pid {pid}) was killed by SIGSEGV" in ours.output


def test_losses_equal_those_of_the_stock_job(ours, tmp_path):
    figures = roll_job.figures(ours, STEPS + 1)
    print(figures, stock := roll_job.run(tmp_path, STEPS + 1, stock=True))
    assert figures.losses == stock.losses
    assert len(set(figures.losses)) == STEPS + 1
