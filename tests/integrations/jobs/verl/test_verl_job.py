"""verl's own GRPO entry point on two test hosts, with FSDP2 and vLLM."""

import frameworks
import pytest
from jobs import notes
from jobs.verl.grpo import ACTOR, ROLLOUT, Grpo

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1500)]

STEPS = 4
LAYOUTS = {
    "separate": {"trainer_hosts": 1, "engine_hosts": 1, "ranks": 2},
    "colocated": {"trainer_hosts": 2, "engine_hosts": 0},
}
GATHER, STOCK_UPDATE = "gathered the embedding", "update_weights done"


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setenv("SHOAL_TINY_MODEL", "1")


def sampled_from(job):
    """For each of vLLM's workers, its tensors' hashes at each step."""
    by_worker = notes.read(job.folder, "engine").values()
    return sorted(([notes.joined([one]) for one in some] for some in by_worker), key=str)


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


def test_a_merged_adapter_reaches_a_tensor_parallel_engine(tmp_path, tiny):
    """By verl's own gathering, as Megatron's and FSDP1's weights do."""
    settings = {
        "actor_rollout_ref.model.lora_rank": 4,
        "actor_rollout_ref.model.lora.merge": True,
        f"{ACTOR}.optim.lr": 1e-2,
        f"{ROLLOUT}.tensor_model_parallel_size": 2,
        f"+{ROLLOUT}.engine_kwargs.vllm.distributed_executor_backend": "mp",
    }
    results = []
    for on_shoal in True, False:
        with Grpo(tmp_path / str(on_shoal), 1, 0, ranks=2, on_shoal=on_shoal, site=["verl_sliced"]) as job:
            job.train(STEPS, settings)
            results.append((job.wait_for_steps(STEPS).losses, sampled_from(job)))
            assert (STOCK_UPDATE in job.output) != on_shoal
    assert results[0] == results[1]
    assert [len(set(map(str, versions))) for versions in results[0][1]] == [STEPS, STEPS]


def test_whole_tensors_reach_verls_own_loader_on_another_host(tmp_path, tiny):
    """As they do for SGLang and for quantized engines."""
    with Grpo(tmp_path, 1, 1, ranks=2, site=["verl_stock"]) as job:
        job.train(STEPS, {f"+{ROLLOUT}.checkpoint_engine.engine_kwargs.shoal.device": "cpu"})
        job.wait_for_steps(STEPS)
        job.wait()
        job.check_weights(STEPS - 1)
        assert STOCK_UPDATE in job.output
        assert len(job.logged("shoal/push_seconds")) == STEPS


def test_the_previous_release_with_a_late_replica_and_a_colocated_one(tmp_path, tiny):
    """That release lends the trainer's GPUs to engines for its first validation."""
    with Grpo(tmp_path, 1, 2, layers=["verl-previous", "verl", "vllm"], site=["verl_late_replica"]) as job:
        del job.settings["trainer.v1.sampler.poll_interval"]
        job.train(STEPS, {"trainer.val_before_train": True})
        job.wait_for_steps(STEPS)
        job.wait()
        lent, first, late = sorted(sampled_from(job), key=len)
        assert first == late == lent + job.trained()[: STEPS - 1]
        assert len(lent) == 1
        assert STOCK_UPDATE not in job.output
        assert len(job.logged("shoal/bytes_moved")) == STEPS


def test_refusals_name_their_cause_and_spare_other_backends(tmp_path):
    with Grpo(tmp_path, 1, 0) as job:
        job.launch(frameworks.ROOT / "tests/integrations/verl_programs/verl_unfit.py")
        job.wait()


def test_the_engine_may_be_imported_before_verl(tmp_path):
    program = (
        "from shoal.integrations.verl import ShoalCheckpointEngine\n"
        "from verl.checkpoint_engine import CheckpointEngineRegistry\n"
        "assert CheckpointEngineRegistry.get('shoal') is ShoalCheckpointEngine"
    )
    with Grpo(tmp_path, 1, 0) as job:
        job.launch("-c", program)
        job.wait()
