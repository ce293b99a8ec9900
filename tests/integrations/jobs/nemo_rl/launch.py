"""NeMo-RL's own examples/run_grpo.py, with its own configuration but for sizes."""

import contextlib
import json
from pathlib import Path

import frameworks
import yaml
from jobs.whole_job import PROMPTS, Figures, Job

LAYERS = ["nemo-rl", "nemo-rl-vllm", "vllm"]
TRANSPORT = "shoal.integrations.nemo_rl:Transport"
PYTEST = ["-m", "pytest", "--noconftest", "--config-file=/dev/null", "--disable-plugin-autoload"]
PYTEST += ["-p", "no:cacheprovider"]
ANSWER = "a the is of and that it in to thing"  # the reward is the share of words in common


@contextlib.contextmanager
def launched(
    folder, *changes, steps=4, trainer_hosts=1, engine_hosts=1, gpus=2, shoal=None, watched=False, **options
):
    """Each host has `gpus` ranks or engines. `shoal` has the transport's options; None is the stock refit."""
    source = frameworks.checkout("SHOAL_NEMO_RL_SOURCE")
    hosts = trainer_hosts + engine_hosts
    with job_for(folder, hosts=hosts, **options) as job:
        rows = [{"input": prompt, "output": ANSWER} for prompt in PROMPTS]
        (job.folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config = _config(job, steps, hosts, engine_hosts, gpus)
        config["defaults"] = str(source / "examples/configs/grpo_math_1B.yaml")
        if shoal is not None:
            config["policy"]["generation"] |= {"refit_transport": TRANSPORT, "refit_cfg": {TRANSPORT: shoal}}
        (job.folder / "grpo.yaml").write_text(yaml.safe_dump(config))
        job.start_ray([gpus] * hosts)
        job.launch(source / "examples/run_grpo.py", "--config=grpo.yaml", *changes, watched=watched)
        yield job


def run(folder, *, trainer_hosts, engine_hosts, shoal, steps=4, **options):
    """With one rank or engine on each host."""
    layout = {"trainer_hosts": trainer_hosts, "engine_hosts": engine_hosts, "gpus": 1}
    with launched(folder, steps=steps, shoal={} if shoal else None, **layout | options) as job:
        job.wait()
        return figures(job)


def figures(job):
    logged = [json.loads(line) for line in (job.folder / "metrics.jsonl").read_text().split("\n")[:-1]]
    names = "train/loss", "timing/train/prepare_for_generation/transfer_and_update_weights"
    return Figures(*([some[name] for some in logged if name in some] for name in names))


def job_for(folder, **options):
    return Job(
        folder,
        LAYERS,
        ["nemo_rl", "nemo_automodel"],
        site=["nemo_rl_site"],
        paths=[Path(__file__).parent, frameworks.checkout("SHOAL_NEMO_RL_SOURCE")],
        VLLM_HOST_IP="127.0.0.1",  # NeMo-RL gives the driver's variables to the workers on every host
        RAY_ENABLE_AUTO_CONNECT=0,  # or its destructors connect again as Python ends, which on 3.11 hangs
        **options,
    )


def _config(job, steps, hosts, engine_hosts, gpus):
    ranks = (hosts - engine_hosts) * gpus
    return {
        "grpo": {
            "num_prompts_per_step": 2,
            "num_generations_per_prompt": max(ranks, 4),
            "max_num_steps": steps,
            "max_num_epochs": steps,
            "val_period": 0,
        },
        "checkpointing": {"enabled": False},
        "policy": {
            "model_name": job.model,
            "train_global_batch_size": 2 * max(ranks, 4),
            "train_micro_batch_size": 2 * max(ranks, 4) // ranks,
            "max_total_sequence_length": 64,
            "sequence_packing": {"enabled": False},  # which needs FlashAttention
            "optimizer": {"kwargs": {"lr": 1e-3}},  # a tenth of it at first
            "generation": {
                "max_new_tokens": 8,
                "vllm_cfg": {"enforce_eager": True, "use_tqdm": False, "enable_prefix_caching": True},
                "colocated": {
                    "enabled": False,
                    "resources": {"gpus_per_node": gpus, "num_nodes": engine_hosts},
                },
            },
        },
        "data": {
            "num_workers": 0,
            "train": {
                "dataset_name": "ResponseDataset",
                "data_path": str(job.folder / "prompts.jsonl"),
                "split_validation_size": 0,
            },
            "default": {"prompt_file": None, "env_name": "code_jaccard"},
        },
        "env": {"code_jaccard": {"num_workers": 1}},
        "logger": {"monitor_gpus": False},
        "cluster": {"gpus_per_node": gpus, "num_nodes": hosts},
    }
