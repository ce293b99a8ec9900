"""AReaL's `PPOTrainer`, with FSDP2 and the vLLM that it pins."""

import contextlib
import json
import os
import re
import secrets
from pathlib import Path

from jobs.whole_job import PROMPTS, Figures, Job

HERE = Path(__file__).parent
LAYERS = ["areal", "areal-agents", "areal-vllm", "vllm"]
LOSS, SYNC = (rf"{name} +│ +(\S+)" for name in ("ppo_actor/update/actor_loss/avg", "timeperf/update_weights"))


@contextlib.contextmanager
def job(folder, hosts=2, megabits=0):
    options = {"hosts": hosts, "site": ["areal_site"], "paths": [HERE], "megabits": megabits}
    with Job(folder, LAYERS, [], **options, LITELLM_LOCAL_MODEL_COST_MAP=True) as made:
        made.variables["VLLM_SERVER_DEV_MODE"] = None  # which is for the trainer to set
        made.variables |= {"AREAL_CACHE_DIR": made.home, "AREAL_ADMIN_KEY": secrets.token_hex()}
        made.variables["PATH"] = f"{Path(made.python).parent}:{os.environ['PATH']}"  # AReaL runs `python3`
        # AReaL looks for a route to a public address, unless the host's name gives it its own.
        for host in made.nodes:
            host.run("sh", "-c", 'echo "$0" > /proc/sys/kernel/hostname', host.address)
        yield made


def launch(job, *, steps, trainers=2, engines=1, variant="shoal", workflow="agent", data=""):
    """Of the variants, "xccl" has Shoal's scheduler and AReaL's weight update, and "local" has no Shoal.

    With a folder for `data`, the prompts come through AReaL's data service.
    """
    names = {"experiment_name": "tests", "trial_name": variant}
    files = {**names, "fileroot": str(job.folder)}
    spec = {"gpu": int(variant != "local"), "cmd": "python3 -m areal.infra.rpc.rpc_server"}
    batch = max(trainers, engines)
    config = {
        **names,
        "total_train_epochs": steps,
        "total_train_steps": steps,
        "tokenizer_path": job.model,
        "scheduler": {"type": "local" if variant == "local" else "ray"},
        "cluster": {
            "fileroot": str(job.folder),
            "name_resolve": {"nfs_record_root": str(job.home / "names")},
        },
        # One answer to a prompt, since a group's would come in any order.
        "gconfig": {"n_samples": 1, "max_new_tokens": 4},
        "train_dataset": {"path": str(data), "type": "rl", "batch_size": batch, "num_workers": 0},
        "actor": {
            **names,
            "backend": f"fsdp:d{trainers}",
            "path": job.model,
            "attn_impl": "sdpa",
            "dtype": "bfloat16",
            "optimizer": {"lr": 1e-5, "lr_scheduler_type": "constant", "warmup_steps_proportion": 0},
            "kl_ctl": 0,
            "ppo_n_minibatches": 1,
            "recompute_logprob": True,
            "use_decoupled_loss": True,
            "weight_update_mode": "xccl",
            "scheduling_spec": [spec],
        },
        "rollout": {
            **files,
            "backend": f"vllm:d{engines}",
            "tokenizer_path": job.model,
            "consumer_batch_size": batch,
            "max_head_offpolicyness": 0,
            "setup_timeout": 900,
            "agent": {"agent_cls_path": "areal_workflows.Agent", "admin_api_key": secrets.token_hex()},
            "scheduling_spec": [spec],
        },
        "vllm": {
            "model": job.model,
            "enforce_eager": True,
            "max_model_len": 256,
            "max_num_seqs": 4,
            "distributed_executor_backend": "uni",
        },
        **dict.fromkeys(["saver", "recover", "evaluator", "stats_logger"], files),
    }
    (path := job.folder / "job.yaml").write_text(json.dumps(config))
    job.launch(HERE / "areal_driver.py", variant, workflow, json.dumps(PROMPTS), f"--config={path}")


def figures(output):
    return Figures(*([float(found) for found in re.findall(pattern, output)] for pattern in (LOSS, SYNC)))


def run(folder, *, steps, trainers, engines, stock, megabits):
    """With a host for each trainer and engine. Both variants are on Shoal's scheduler."""
    with job(folder, trainers + engines, megabits) as hosts:
        hosts.start_ray([1] * (trainers + engines))
        variant = "xccl" if stock else "shoal"
        launch(hosts, steps=steps, trainers=trainers, engines=engines, variant=variant, workflow="plain")
        return figures(hosts.wait())
