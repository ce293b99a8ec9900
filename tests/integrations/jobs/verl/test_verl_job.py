"""verl's own GRPO entry point on two test hosts, with FSDP2 and vLLM."""

import frameworks
import pytest
from jobs import notes
from jobs.verl.grpo import Grpo

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1500)]

STEPS = 4
LAYOUTS = {
    "separate": {"trainer_hosts": 1, "engine_hosts": 1, "ranks": 2},
    "colocated": {"trainer_hosts": 2, "engine_hosts": 0},
}
GATHER = "gathered the embedding"


def sampled_from(job):
    """Each engine's tensors' hashes, for each step."""
    return [
        [notes.joined([one]) for one in some[:STEPS]] for some in notes.read(job.folder, "engine").values()
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_train_as_the_stock_job_does_and_a_death_is_named(tmp_path, layout):
    with Grpo(tmp_path / "shoal", **LAYOUTS[layout]) as job:
        job.train(2 * STEPS, watched=True)
        losses, trained = job.wait_for_steps(STEPS).losses, job.trained()[:STEPS]
        pid, host = job.kill("trainer")
        job.wait_for(rf"shoal: WorkerDict\[\d\] on {host} \(pid {pid}\) was killed by SIGSEGV")
        trainers, engines = (set(job.hosts_of(role).values()) for role in ("trainer", "engine"))
        assert trainers | engines == {"n1", "n2"}
        assert (trainers == engines) == (layout == "colocated")
        job.check_weights(STEPS - 1, engines=len(engines))
        assert GATHER not in job.output
    with Grpo(tmp_path / "stock", **LAYOUTS[layout], on_shoal=False) as job:
        job.train(2 * STEPS)
        assert job.wait_for_steps(STEPS).losses == losses
        assert job.trained()[:STEPS] == trained
        assert GATHER in job.output
    assert len(set(losses)) == STEPS


def test_a_merged_adapter_comes_by_verls_own_gathering(tmp_path):
    """Megatron's and FSDP1's weights come the same way."""
    lora = {"actor_rollout_ref.model.lora_rank": 4, "actor_rollout_ref.model.lora.merge": True}
    results = []
    for on_shoal in True, False:
        with Grpo(tmp_path / str(on_shoal), **LAYOUTS["separate"], on_shoal=on_shoal) as job:
            job.train(STEPS, lora | {"actor_rollout_ref.actor.optim.lr": 1e-2})
            results.append((job.wait_for_steps(STEPS).losses, sampled_from(job)))
            assert len(job.logged("shoal/bytes_moved")) == (STEPS if on_shoal else 0)
    assert results[0] == results[1]
    _, [versions] = results[0]
    assert len(set(map(str, versions))) == STEPS


def test_the_previous_release_with_engines_of_both_kinds(tmp_path):
    """It also lends the trainer's GPUs to engines, for the first validation."""
    with Grpo(tmp_path, 1, 1, layers=["verl-previous", "verl", "vllm"]) as job:
        del job.settings["trainer.v1.sampler.poll_interval"]
        job.train(STEPS, {"trainer.val_before_train": True})
        job.wait_for_steps(STEPS)
        job.wait()
        lent, separate = sorted(sampled_from(job), key=len)
        assert separate[-(STEPS - 1) :] == job.trained()[: STEPS - 1]
        assert lent == separate[:1]
        assert GATHER not in job.output


def test_refusals_name_their_cause_and_spare_other_backends(tmp_path):
    with Grpo(tmp_path, 1, 0) as job:
        job.launch(frameworks.ROOT / "tests/integrations/verl_programs/verl_unfit.py")
        job.wait()
