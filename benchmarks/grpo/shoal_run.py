"""`shoal grpo`, with its defaults for all that decides its speed."""

import json
from pathlib import Path

from benchmarks.grpo import workloads
from benchmarks.grpo.workloads import GROUP, LEARNING_RATE, Step, Workload, as_row
from shoal.recipes import grpo


def train(model: str, questions: list[str], workload: Workload, device: str, folder: Path) -> list[Step]:
    data, held_out = folder / "train.jsonl", folder / "held_out.jsonl"
    data.write_text("".join(json.dumps(as_row(question)) + "\n" for question in questions))
    held_out.write_text(json.dumps(as_row("How many are 2 and 2?")))
    options = grpo.Options(
        model=model,
        data=data,
        eval_data=held_out,
        reward=f"{workloads.__file__}:noise",
        steps=workload.all_steps,
        prompts=workload.prompts,
        group=GROUP,
        max_new_tokens=workload.new_tokens,
        lr=LEARNING_RATE,
        device=device,
        colocate=device == "cuda",
        checkpoint_every=0,
        out=folder / "out",
    )
    lines: list[dict[str, float]] = []
    result = grpo.train(options, lambda _, figures: lines.append(figures))
    push = result.seconds["push"] / workload.all_steps  # a step's line has the push before it, if any
    return [_step(line, push, workload) for line in lines if "length" in line]


def _step(line: dict[str, float], push: float, workload: Workload) -> Step:
    if line["flat_groups"] or line["reward_failures"]:
        raise RuntimeError(f"a step skipped some of its gradient: {line}")
    sample, reward, train = (line[f"seconds/{phase}"] for phase in ("sample", "reward", "train"))
    tokens = round(line["length"] * workload.prompts * GROUP)
    return Step(tokens, sample + reward + train + push, sample, train)
