"""ROLL's RLVR pipeline, from its own script, on test hosts that have one device each."""

import contextlib
import json
import os
from pathlib import Path

import frameworks
from jobs.whole_job import PROMPTS, Figures, Job

HERE = Path(__file__).parent
ROLES = {"actor_train": "ActorWorker", "actor_infer": "InferWorker"}


def source():
    return frameworks.checkout("SHOAL_ROLL_SOURCE")


def hosts_for(folder, *, has_megatron=False, **options):
    layers, packages, paths = ["roll", "roll-dispatch", "vllm"], ["roll"], [HERE, source()]
    if has_megatron:
        layers.append("roll-megatron")
        packages += ["megatron", "mcore_adapter"]
        paths.append(source() / "mcore_adapter" / "src")
    logs = Path(folder, "logs")  # by default in ./output, which is the job's file
    return Job(folder, layers, packages, site=["roll_site"], paths=paths, ROLL_LOG_DIR=logs, **options)


@contextlib.contextmanager
def launch(folder, *, trainers=2, engines=1, stock=False, megabits=0, watched=False, change=None):
    """Gives the running `Job`. Stock, it has ROLL's own update, over gloo.

    Args:
        change: Is given the configuration before it is used.
    """
    config = configuration(trainers, engines, stock)
    if change:
        change(config)
    hosts = 1 + max(max(json.loads(config[role]["device_mapping"])) for role in ROLES)
    with hosts_for(folder, hosts=hosts, megabits=megabits) as job:
        for rank, machine in enumerate(job.nodes):
            job.start(machine, cpus=8, gpus=1, NODE_RANK=rank)
        rows = [{"messages": [{"role": "user", "content": one}], "tag": "any"} for one in PROMPTS]
        (job.folder / "prompts.json").write_text(json.dumps(rows))
        (job.folder / "job.yaml").write_text(json.dumps(config | {"pretrain": job.model}))
        script = source() / "examples" / "start_rlvr_pipeline.py"
        from_script = os.path.relpath(job.folder, script.parent)  # as Hydra wants it
        job.launch(script, "--config_path", from_script, "--config_name", "job", watched=watched)
        yield job


def run(folder, steps=4, **options):
    """Shoal's first time includes connecting. ROLL makes its own group before its timer starts."""
    with launch(folder, **options) as job:
        return figures(job, steps)


def figures(job, steps):
    logged = metrics(job, steps)
    return Figures(
        *([step[name] for step in logged] for name in ("actor/total_loss", "time/step_model_update"))
    )


def metrics(job, steps):
    return [json.loads(line)["metrics"] for line in job.wait_for(r"metrics_tag: (.*)\n", steps)[:steps]]


def configuration(trainers, engines, stock=False):
    config = {
        "exp_name": "job",
        "output_dir": "saved",
        "logging_dir": "logs",
        "track_with": "stdout",
        "max_steps": 1000,  # the last would save a checkpoint
        "save_steps": 1000,
        "rollout_batch_size": engines,
        "num_return_sequences_in_group": 2 * trainers,
        "prompt_length": 48,
        "response_length": 8,
        "adv_estimator": "grpo",
        "init_kl_coef": 0,
        "entropy_loss_coef": 0.01,  # or the loss of a batch that is used once would be 0
        "actor_train": {
            "device_mapping": str(list(range(trainers))),
            "model_args": {"attn_implementation": "sdpa", "disable_gradient_checkpointing": True},
            "training_args": {
                "learning_rate": 1e-4,
                "lr_scheduler_type": "constant",
                "per_device_train_batch_size": 2 * engines,
            },
            "data_args": {
                "file_name": ["prompts.json"],
                "messages": "messages",
                "domain_interleave_probs": {"any": 1},
            },
            "strategy_args": {
                "strategy_name": "fsdp2_train",
                # In the engines' type, as in ROLL's examples, so that both updates move as many bytes.
                "strategy_config": {"fsdp_size": trainers, "param_dtype": "bf16"},
            },
        },
        "actor_infer": {
            "device_mapping": str(list(range(trainers, trainers + engines))),
            "generating_args": {"temperature": 1, "top_p": 1, "top_k": -1},
            "strategy_args": {
                "strategy_name": "vllm",
                "strategy_config": {
                    "enforce_eager": True,
                    "max_model_len": 128,
                    "max_num_batched_tokens": 256,
                },
            },
        },
        "rewards": {"any": {"worker_cls": "roll_reward.Reward", "tag_included": ["any"], "world_size": 1}},
    }
    for role, name in {} if stock else ROLES.items():
        config[role]["worker_cls"] = f"shoal.integrations.roll.rlvr.{name}"
    return config
