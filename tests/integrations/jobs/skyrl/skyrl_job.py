"""SkyRL's GRPO job, with one FSDP2 rank or one engine for each counted GPU."""

import contextlib
import json
from pathlib import Path

from jobs.whole_job import PROMPTS, Figures, Job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

HERE = Path(__file__).parent
NEWEST = ("skyrl", "vllm-newest")
WITH_STRATEGIES = ("skyrl-older", "skyrl", "vllm")
STOCK, SHOAL = ("-m", "skyrl.train.entrypoints.main_base"), ("-m", "shoal.integrations.skyrl")
# Not all of SkyRL, in whose settings "nccl" is the name of a backend.
PACKAGES = [
    *(f"skyrl.backends.skyrl_train.{part}" for part in ("distributed", "utils", "workers")),
    "skyrl.train.utils.utils",
]


def run(folder, *, shoal, trainer_hosts=2, engine_hosts=1, steps=4, **options):
    """To its end. Takes the options of `started`."""
    command = SHOAL if shoal else STOCK
    with started(folder, command, trainer_hosts, engine_hosts, steps, **options) as job:
        job.wait()
        return figures(job)


@contextlib.contextmanager
def started(
    folder,
    command,
    trainer_hosts,
    engine_hosts,
    steps,
    *,
    layers=NEWEST,
    watched=False,
    changes=(),
    **options,
):
    """Without hosts for engines, each trainer's host has one. Other options are `Job`'s."""
    variables = {
        "SKYRL_DUMP_INFRA_LOG_TO_STDOUT": 1,
        "SKYRL_RAY_PG_TIMEOUT_IN_S": 600,
        "SKYRL_GENERATE_CONCURRENCY_PER_ENGINE": 1,  # so that a group's samples come in one order
        "TENSORBOARD_DIR": Path(folder, "board"),
    }
    hosts, paths = trainer_hosts + engine_hosts, [HERE, *options.pop("paths", ())]
    with Job(
        folder, layers, PACKAGES, hosts=hosts, site=["skyrl_site"], paths=paths, **variables, **options
    ) as job:
        job.start_ray([1] * hosts)
        settings = _settings(job, trainer_hosts, engine_hosts, steps) | dict(changes)
        job.launch(*command, *(f"{name}={value}" for name, value in settings.items()), watched=watched)
        yield job


def figures(job):
    board = EventAccumulator(str(job.folder / "board")).Reload()
    tags = "policy/policy_loss", "timing/sync_weights"
    return Figures(*([event.value for event in board.Scalars(tag)] for tag in tags))


def _settings(job, trainer_hosts, engine_hosts, steps):
    rows = [{"prompt": [{"role": "user", "content": text}], "env_class": "vowels"} for text in PROMPTS]
    (prompts := job.folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    batch, engines = max(2, trainer_hosts), engine_hosts or trainer_hosts
    group = engines + 1  # or its samples would all be one, since every engine counts its seeds alike
    trainer = {
        "placement.colocate_all": not engine_hosts,
        "placement.policy_num_nodes": trainer_hosts,
        "policy.model.path": job.model,
        "policy.optimizer_config.lr": 1e-4,
        "algorithm.use_kl_loss": False,
        "epochs": steps,
        "max_training_steps": steps,
        "train_batch_size": batch,
        "policy_mini_batch_size": batch,
        "micro_train_batch_size_per_gpu": group,
        "micro_forward_batch_size_per_gpu": group,
        "gradient_checkpointing": False,
        "eval_interval": -1,
        "ckpt_interval": -1,
        "resume_mode": "none",
        "logger": "tensorboard",
        "enable_ray_gpu_monitor": False,
        **{f"{kind}_path": job.folder / kind for kind in ("log", "ckpt", "export")},
    }
    engine = {
        "num_engines": engines,
        "distributed_executor_backend": "mp",
        "enforce_eager": True,
        "enable_ray_prometheus_stats": False,
        "max_num_batched_tokens": 128,
        "max_num_seqs": 4,
        "engine_init_kwargs.max_model_len": 128,
        "engine_init_kwargs.worker_cls": "vllm.v1.worker.cpu_worker.CPUWorker",
        "router_init_kwargs.policy": "round_robin",  # so that every engine samples at every step
        "router_init_kwargs.worker_startup_check_interval": 1,
    }
    return {
        "data.train_data": [str(prompts)],
        "data.dataloader.num_workers": 0,
        "environment.env_class": "vowels",
        "environment.skyrl_gym.max_env_workers": 0,
        "generator.batched": True,  # or requests start in any order
        "generator.n_samples_per_prompt": group,
        "generator.sampling_params.max_generate_length": 6,
        **{f"trainer.{name}": value for name, value in trainer.items()},
        **{f"generator.inference_engine.{name}": value for name, value in engine.items()},
    }
