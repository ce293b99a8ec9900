"""OpenRLHF's own training command, with GRPO's advantages."""

import ast
import json
import re
from pathlib import Path

from jobs.whole_job import PROMPTS, Figures, Job

HERE = Path(__file__).parent
STEP = r"Global step \d+: (\{.*\})"
GROUP = 4


def job(folder, hosts=2, megabits=0):
    options = {"hosts": hosts, "site": ["openrlhf_site"], "paths": [HERE], "megabits": megabits}
    return Job(folder, ["openrlhf", "vllm"], ["openrlhf"], **options, DS_ACCELERATOR="cpu")


def launch(job, *more, steps, trainers=2, engines=1, stock=False, watched=False):
    rows = [{"input": PROMPTS[row % len(PROMPTS)] + " " * (row // 8)} for row in range(steps * engines)]
    (data := job.folder / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings = {
        "actor.model_name_or_path": job.model,
        "actor.num_nodes": trainers,
        "actor.num_gpus_per_node": 1,
        "actor.adam.lr": 1e-4,
        "actor.lr_scheduler": "constant",
        "ds.zero_stage": 3,
        "vllm.num_engines": engines,
        "vllm.gpu_memory_utilization": 0.05,
        "algo.advantage.estimator": "group_norm",
        "algo.kl.init_coef": 0,
        "reward.remote_url": HERE / "openrlhf_reward.py",
        "data.prompt_dataset": data,
        "data.max_len": 128,
        "rollout.max_new_tokens": 6,
        "rollout.batch_size": engines,
        "rollout.n_samples_per_prompt": GROUP,
        "train.batch_size": engines * GROUP,
        "train.micro_batch_size": min(engines * GROUP // trainers, GROUP),
        "actor.entropy_coef": 0.01,  # or the loss would be the advantages' mean, which is 0
    }
    flags = ["--data.apply_chat_template", "--vllm.enforce_eager", "--vllm.enable_prefix_caching"]
    module = "openrlhf.cli.train_ppo_ray" if stock else "shoal.integrations.openrlhf"
    job.launch("-m", module, *(f"--{k}={v}" for k, v in settings.items()), *flags, *more, watched=watched)


def steps_in(output):
    return [ast.literal_eval(found) for found in re.findall(STEP, output)]


def figures(output):
    steps = steps_in(output)
    losses = [step["policy_loss"] - 0.01 * step["entropy_loss"] for step in steps]
    return Figures(losses, [step["timing/broadcast"] for step in steps])


def run(folder, *, steps, trainers, engines, stock, megabits):
    """With a host for each trainer and engine."""
    with job(folder, trainers + engines, megabits) as hosts:
        hosts.start_ray([1] * (trainers + engines))
        launch(hosts, steps=steps, trainers=trainers, engines=engines, stock=stock)
        return figures(hosts.wait())
