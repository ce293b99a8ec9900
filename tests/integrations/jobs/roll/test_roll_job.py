"""ROLL's own RLVR pipeline, with FSDP2 and vLLM."""

import json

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
    with roll_job.launch(tmp_path, stock=True) as stock:
        print(figures, stocks := roll_job.figures(stock, STEPS + 1))
    assert figures.losses == stocks.losses
    assert ours.trained()[: STEPS + 1] == stock.trained()[: STEPS + 1]
    assert len(set(figures.losses)) == STEPS + 1


def test_engines_that_share_the_trainers_devices_wake_for_each_update(tmp_path):
    def colocate(config):
        config["actor_infer"]["device_mapping"] = config["actor_train"]["device_mapping"]
        config["actor_infer"]["strategy_args"]["strategy_config"]["sleep_level"] = 2
        config["actor_train"]["strategy_args"]["strategy_config"]["save_only_model"] = True
        config["max_steps"] = STEPS + 1

    with roll_job.launch(tmp_path, engines=2, change=colocate) as job:
        assert "pipeline complete!" in job.wait()
        cycles = [path.read_text().split() for path in job.home.glob("sleep-*.txt")]
    assert cycles == [["sleep", "weights", "kv_cache"] * (STEPS + 1) + ["sleep"]] * 2
    job.check_weights(STEPS, engines=2)


def test_the_engine_samples_with_each_steps_lora_adapter(tmp_path):
    def adapt(config):
        for role in roll_job.ROLES:
            config[role].setdefault("model_args", {}).update(lora_target="q_proj,down_proj", dtype="fp32")
        config["actor_train"]["strategy_args"]["strategy_config"]["param_dtype"] = "fp32"
        config["actor_train"]["training_args"]["learning_rate"] = 3e-3
        config |= {"use_kl_loss": True}  # with no weight: ROLL then logs how far the adapter has moved

    with roll_job.launch(tmp_path, change=adapt) as job:
        steps = roll_job.metrics(job, STEPS + 1)
    ratios = [step["actor/train_infer_ratio_token_mean"] for step in steps]
    print(ratios, distances := [step["actor/kl_loss"] for step in steps])
    assert ratios == pytest.approx([1] * len(steps), abs=1e-4)
    assert min(distances[1:]) > 1e-4


@pytest.mark.parametrize("program", ["roll_settings", "roll_megatron"])
def test_outside_a_job(tmp_path, program):
    with roll_job.hosts_for(tmp_path, hosts=1, has_megatron=program == "roll_megatron") as job:
        (tmp_path / "job.json").write_text(json.dumps(roll_job.configuration(2, 2)))
        job.launch("-m", program)
        job.wait()
