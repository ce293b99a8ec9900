"""AReaL's controllers on the scheduler. test_areal.py runs this in AReaL's environment, on a test host."""

import asyncio
import os
import signal
import sys
import time
import types

import plain_engine
import pytest
import requests
import transformers
from areal import RolloutController
from areal.api import FinetuneSpec, Job, Scheduler, cli_args
from areal.infra.rpc.rtensor import RTensor
from areal.infra.scheduler import exceptions
from areal_engines import Sampler, Trainer, trajectory
from tokenizers import Tokenizer, models

import shoal
from shoal.integrations.areal import ShoalScheduler

NAMES = {"experiment_name": "tests", "trial_name": "first"}
VARIABLES = {"GIVEN": "a,b=c", "PYTEST_CURRENT_TEST": ""}  # roles share imports only if their variables agree
SPEC = cli_args.SchedulingSpec(cmd="python -m areal.infra.rpc.rpc_server", env_vars=VARIABLES, port_count=3)
QUICK = {"threads": 1, "preload": ["areal_engines"]}
ALONE = {"rpc_meta": {"broadcast": False}}
LENGTHS = [3, 12, 5, 9]


def configured(kind, folder, **fields):
    config = kind(**NAMES, seed=7, **fields)
    config.cluster.fileroot = config.cluster.name_resolve.nfs_record_root = str(folder)
    return config


@pytest.fixture(scope="module")
def scheduler(cluster, tmp_path_factory):
    config = configured(cli_args.BaseExperimentConfig, tmp_path_factory.mktemp("files"))
    scheduler = ShoalScheduler(cluster, config, **QUICK)
    yield scheduler
    scheduler.delete_workers()


@pytest.fixture(scope="module")
def engine_config(tmp_path_factory):
    """For AReaL's FSDP engines, on a tiny model."""
    path = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.Qwen2Config(vocab_size=32, num_hidden_layers=1, **sizes)
    transformers.Qwen2ForCausalLM(model).save_pretrained(path)
    words = Tokenizer(models.BPE({str(number): number for number in range(32)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(path)

    def engine_config(backend, **strategy):
        return cli_args.TrainEngineConfig(
            **NAMES,
            path=str(path),
            backend=backend,
            attn_impl="sdpa",
            dtype="float32",
            optimizer=cli_args.OptimizerConfig(lr=0.03, warmup_steps_proportion=0),
            scheduling_spec=(SPEC,),
            scheduling_strategy=cli_args.SchedulingStrategy(**strategy),
        )

    return engine_config


@pytest.fixture(scope="module")
def start(scheduler, engine_config):
    def start(role, backend, on=scheduler, **strategy):
        controller = Trainer.as_controller(engine_config(backend, **strategy), on)
        controller.initialize(role, FinetuneSpec(1, 400, 4), addr=None)
        return controller

    return start


@pytest.fixture(scope="module")
def actor(start):
    return start("actor", "fsdp:d2t2")


def batch(lengths=LENGTHS):
    return [trajectory(length) for length in lengths]


def tokens(items):
    return [item["input_ids"].tolist() for item in RTensor.localize(items)]


def times(factor, lengths=LENGTHS):
    return [(item["input_ids"] * factor).tolist() for item in batch(lengths)]


def about(scheduler, worker, engine=None):
    return scheduler.call_engine(worker, "about", engine, **ALONE)


def test_the_controller_finds_the_heads(scheduler, actor):
    assert isinstance(scheduler, Scheduler)
    assert [bool(head) for head in actor.workers_is_dp_head] == [True, False, True, False]
    actor.set_version(3)
    assert actor.get_version() == 3


def test_workers_are_processes_with_their_variables_and_seeds(scheduler, actor):
    first, third = about(scheduler, "actor/0"), about(scheduler, "actor/2")
    assert [first["pid"], third["pid"]] == [worker.pid for worker in shoal.find("actor").status()[::2]]
    assert (third["env"]["RANK"], third["env"]["GIVEN"]) == ("2", "a,b=c")
    assert first["seed"] != third["seed"]
    assert [len(set(worker.worker_ports)) for worker in scheduler.get_workers("actor")] == [3] * 4


def test_training_lowers_the_loss(actor):
    losses = []
    for _ in range(3):
        actor.train_lm(batch())
        actor.step_lr_scheduler()
        losses.append(actor.export_stats()["sft/loss/avg"])
    assert losses[-1] < losses[0] - 0.1


def test_evaluation_pads_an_uneven_batch(actor):
    actor.evaluate_lm(batch([4, 6, 8]))
    assert actor.export_stats()["sft-eval/loss/avg"] > 0


def test_rows_are_balanced_shared_within_groups_and_put_back_in_order(actor):
    results = actor._custom_function_call("tag", batch(), factor=5)
    assert [item["group"] for item in results] == [0, 0, 1, 1]
    assert all(item["input_ids"].data.is_meta for item in results)
    assert tokens(results) == times(10)


def test_results_feed_later_calls_until_they_are_cleared(scheduler, actor):
    lengths = [300_000, *range(1, 12)]
    made = actor._custom_function_call("tag", batch(lengths))
    again = actor._custom_function_call("tag", made[::-1])
    assert all(item["input_ids"].data.is_meta for item in made)
    assert tokens(again[::-1]) == times(4, lengths)
    assert about(scheduler, "actor/0")["num_tensors"] == 0
    actor.clear_batches(made, again)
    with pytest.raises(shoal.Error, match="after clear_batches"):
        RTensor.localize(made)


def test_a_result_can_be_read_while_its_worker_is_busy_and_a_call_times_out(scheduler, actor, tmp_path):
    made = actor._custom_function_call("tag", batch())
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(exceptions.EngineCallError, match=r"no result after 0\.1 s"):
        asyncio.run(scheduler.async_call_engine("actor/0", "wait_for", None, pipe, http_timeout=0.1, **ALONE))
    with pytest.raises(exceptions.EngineCallError, match=r"no result after 0\.1 s"):
        scheduler.call_engine("actor/0", "get_version", http_timeout=0.1, max_retries=2, **ALONE)
    with pytest.raises(exceptions.WorkerTimeoutError):
        scheduler.get_workers("actor", timeout=0.1)
    assert tokens(made) == times(2)
    pipe.write_text("go on")


def test_a_future_is_waited_for(actor):
    assert actor._custom_function_call("later", "done") == "done"


def test_rollouts_feed_the_trainer_and_outlive_their_workers(scheduler, actor):
    config = cli_args.InferenceEngineConfig(
        **NAMES, backend="sglang:d2", consumer_batch_size=4, scheduling_spec=(SPEC,)
    )
    rollout = RolloutController(Sampler, config, scheduler)
    rollout.initialize("rollout", server_args={})
    try:
        actor.rollout = rollout
        made = actor.rollout_batch([{"n": length} for length in LENGTHS], "any.Workflow", {})
        with pytest.raises(exceptions.WorkerCreationError, match=r"cannot fork http\.server"):
            scheduler.fork_workers("web", "rollout", "http.server")
    finally:
        rollout.destroy()
    assert sorted(tokens(actor._custom_function_call("tag", made))) == sorted(times(2))


@pytest.mark.parametrize("fork", [False, True])
def test_a_colocated_role(scheduler, actor, start, fork):
    ref = start("ref", "fsdp:d2t2", type="colocation", target="actor", fork=fork)
    assert (about(scheduler, ref.workers[0].id, "ref/0")["pid"] != about(scheduler, "actor/0")["pid"]) == fork
    assert tokens(ref._custom_function_call("tag", actor._custom_function_call("tag", batch()))) == times(4)
    ref.destroy()
    assert tokens(actor._custom_function_call("tag", batch())) == times(2)


def test_a_specs_own_server_is_started_and_stopped(scheduler):
    guard = cli_args.SchedulingSpec(cmd=f"{sys.executable} -m areal.infra.rpc.guard", env_vars=VARIABLES)
    scheduler.create_workers(Job("data", 1, [guard]))
    (worker,) = scheduler.get_workers("data")
    health = f"http://{worker.ip}:{worker.worker_ports[0]}/health"
    assert (worker.ip, requests.get(health).json()["status"]) == ("127.0.0.1", "healthy")
    scheduler.delete_workers("data")
    with pytest.raises(requests.ConnectionError):
        requests.get(health)

    scheduler.create_workers(Job("data", 1, [cli_args.SchedulingSpec(cmd="false", env_vars=VARIABLES)]))
    with pytest.raises(exceptions.WorkerCreationError, match="`false` ended with code 1"):
        scheduler.get_workers("data")


def test_gpus_are_dealt_out_and_shared(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    with shoal.start() as cluster:
        scheduler = ShoalScheduler(
            cluster, wrapper=["sh", "-c", "exec sleep 1000"]
        )  # only their places count
        scheduler.create_workers(Job("wide", 2, [cli_args.SchedulingSpec(gpu=2)]))
        assert scheduler.fork_workers("near", "wide") == ["near/0", "near/1"]
        for role in ("wide", "near"):
            assert [own["CUDA_VISIBLE_DEVICES"] for own in shoal.find(role).variables()] == ["4,5", "6,7"]
        with pytest.raises(exceptions.WorkerCreationError, match="held by 'wide'"):
            scheduler.create_workers(Job("more", 1, [cli_args.SchedulingSpec(gpu=1)]))


def test_a_specs_threads_are_followed_and_its_slurm_settings_refused_under_slurm(cluster, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    scheduler = ShoalScheduler(cluster, wrapper=["sh", "-c", "exec sleep 1000"])
    job = Job("choosy", 1, [cli_args.SchedulingSpec(cpu=3, exclude="n2")])
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_JOB_ID", "1")
        with pytest.raises(exceptions.WorkerCreationError, match="sets `exclude`"):
            scheduler.create_workers(job)
    scheduler.create_workers(job)
    assert shoal.find("choosy").variables()[0]["MKL_NUM_THREADS"] == "3"
    scheduler.delete_workers()


def test_mistakes_get_areals_errors(cluster, scheduler, actor):
    with pytest.raises(exceptions.EngineCallError, match="KeyError: 'no such row'") as raised:
        actor._custom_function_call("fail")
    assert "areal_engines.py" in "".join(raised.value.__cause__.__notes__)
    with pytest.raises(exceptions.EngineCallError, match="no engine named 'critic/0'"):
        scheduler.call_engine("actor/0", "about", "critic/0")
    with pytest.raises(exceptions.EngineCreationError, match="nowhere"):
        asyncio.run(scheduler.create_engine("actor/0", "nowhere.Engine", "other"))
    with pytest.raises(exceptions.EngineCreationError, match="already"):
        asyncio.run(scheduler.create_engine("actor/0", "areal_engines.Sampler", config=None))
    with pytest.raises(exceptions.WorkerNotFoundError):
        scheduler.call_engine("actor/4", "about")
    with pytest.raises(exceptions.WorkerNotFoundError):
        scheduler.get_workers("critic")
    beside = cli_args.SchedulingStrategy("colocation", "actor")
    for job, message in [
        (Job("actor", 1, [SPEC]), "has workers already"),
        (Job("critic", 3, [SPEC, SPEC]), "3 replicas and 2 scheduling specs"),
        (Job("critic", 2, [SPEC, cli_args.SchedulingSpec(gpu=1)]), "different numbers of GPUs"),
        (Job("critic", 3, [SPEC], beside), "'actor', beside it, has 4"),
    ]:
        with pytest.raises(exceptions.WorkerCreationError, match=message):
            scheduler.create_workers(job)
    with pytest.raises(TypeError, match=r"shoal\.start"):
        ShoalScheduler(scheduler.exp_config)
    with pytest.raises(TypeError, match="gpus= comes from"):
        ShoalScheduler(cluster, gpus=1)


def test_a_death_is_named(start):
    """Though a peer's error comes first, and another peer never returns."""
    doomed = start("doomed", "fsdp:d3")
    with pytest.raises(exceptions.WorkerFailedError, match=r"doomed\[1\].*SIGALRM") as raised:
        doomed._custom_function_call("die")
    assert raised.value.exit_code == -signal.SIGALRM
    doomed.destroy()


def test_a_worker_ends_with_its_inference_server_unless_that_was_asked_to(scheduler):
    def serve():
        info = scheduler.call_engine("served/0", "launch_server", server_args={})
        assert info.process is None
        return int(requests.get(f"http://{info.host}:{info.port}/pid").text)

    scheduler.create_workers(Job("served", 1, [SPEC]))
    config = cli_args.InferenceEngineConfig(**NAMES, backend="vllm:d1")
    asyncio.run(scheduler.create_engine("served/0", "areal_engines.Served", config=config))
    serve()
    scheduler.call_engine("served/0", "teardown_server")
    os.kill(pid := serve(), signal.SIGKILL)
    while shoal.find("served").status()[0].phase != "dead":
        time.sleep(0.05)
    with pytest.raises(exceptions.WorkerFailedError, match=rf"server \(pid {pid}\) was killed by SIGKILL"):
        scheduler.raise_death("served")
    scheduler.delete_workers("served")


@pytest.mark.parametrize(
    ("part", "setting", "value", "message"),
    [
        ("actor", "backend", "megatron:d1", "actor.backend is megatron, not fsdp"),
        ("rollout", "backend", "sglang:d1", "rollout.backend is sglang, not vllm"),
        ("actor", "weight_update_mode", "disk", "actor.weight_update_mode is disk, not xccl"),
        ("actor", "use_lora", True, "actor.use_lora is True.*shoal_weights=False"),
        ("vllm", "enable_sleep_mode", True, "vllm.enable_sleep_mode is True"),
        ("vllm", "worker_extension_cls", "areal_engines.Sampler", "Sampler, which must inherit"),
    ],
)
def test_the_rl_trainer_refuses_what_it_cannot_push(engine_config, tmp_path, part, setting, value, message):
    from shoal.integrations.areal import ShoalPPOTrainer

    config = configured(cli_args.PPOConfig, tmp_path, tokenizer_path=engine_config("fsdp:d1").path)
    vars(config.stats_logger).update(NAMES, fileroot=str(tmp_path))
    config.actor.backend, config.rollout.backend, config.scheduler.type = "fsdp:d1", "vllm:d1", "local"
    setattr(getattr(config, part), setting, value)
    with pytest.raises(shoal.Error, match=message):
        ShoalPPOTrainer(config, [])


def test_destroying_the_controller_ends_its_workers(scheduler, actor):
    pids = [worker.pid for worker in shoal.find("actor").status()]
    actor.destroy()
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    with pytest.raises(exceptions.WorkerNotFoundError):
        scheduler.get_workers("actor")


def test_areals_trainer_trains_and_saves(cluster, engine_config, tmp_path, monkeypatch):
    from areal import SFTTrainer  # only once areal_engines has set the services aside

    class OnShoal(SFTTrainer):
        def _init_scheduler(self):
            return ShoalScheduler(cluster, self.config, **QUICK)

    actor = engine_config("fsdp:d2")
    config = configured(cli_args.SFTConfig, tmp_path, actor=actor, tokenizer_path=actor.path)
    config.train_dataset = cli_args.TrainDatasetConfig(path="", type="sft", batch_size=2)
    for part in (config.saver, config.recover, config.evaluator, config.stats_logger):
        vars(part).update(NAMES, fileroot=str(tmp_path))
    config.saver.freq_epochs = 1
    # The saver imports this engine, which needs Triton, only to see that ours is another.
    archon = types.SimpleNamespace(ArchonEngine=type("ArchonEngine", (), {}))
    monkeypatch.setitem(sys.modules, "areal.experimental.engine.archon_engine", archon)
    rows = [{key: item[key][0].tolist() for key in ("input_ids", "loss_mask")} for item in batch()]
    with OnShoal(config, rows) as trainer:
        trainer.train()
        assert trainer.actor.get_version() == 2
    (saved,) = tmp_path.rglob("model.safetensors")
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert not load(saved.parent).lm_head.weight.equal(load(actor.path).lm_head.weight)


def test_a_role_on_two_hosts(start):
    with plain_engine.start() as cluster:
        actor = start("spread", "fsdp:d2", on=ShoalScheduler(cluster, hosts="all", threads=1))
        assert [worker.ip for worker in actor.workers] == ["10.77.0.1", "10.77.0.2"]
        actor.train_lm(batch())
        made = actor._custom_function_call("tag", batch([300_000, 2]))
        moved = actor._custom_function_call("tag", [trajectory(400_000), made[0]], factor=3)
        assert (made[0]["group"], moved[1]["group"]) == (0, 1)
        assert tokens(moved[1:]) == times(3, [300_000])
        actor.destroy()
