"""The child process of one trial: `python -m benchmarks.grpo.driver SYSTEM WORKLOAD RESULT_FILE`."""

import json
import os
import sys
from dataclasses import astuple
from pathlib import Path

from benchmarks.grpo.trl_ways import FASTEST_WAY, TRL_WAYS
from benchmarks.grpo.workloads import GROUP, WORKLOADS, Step, Workload
from benchmarks.outcomes import Outcome, saving_failure

MODEL_VARIABLE, QUESTIONS_VARIABLE = "BENCHMARK_MODEL", "BENCHMARK_QUESTIONS"  # tell each trial
MEASURES = [
    "Tokens a second",
    "Mean tokens in a completion",
    "Sampling, s a step",
    "Training, s a step",
    "Matrix speed, GFLOP/s",
    "Sampling, % of matrix speed",
    "Training, % of matrix speed",
]


def timed_steps(
    system: str, model: str, questions: list[str], workload: Workload, device: str, folder: Path
) -> Step:
    """Their sum."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1")
    if system == "shoal":
        from benchmarks.grpo import shoal_run

        steps = shoal_run.train(model, questions, workload, device, folder)
    else:
        from benchmarks.grpo import trl_run

        steps = trl_run.train(model, questions, workload, device, folder, TRL_WAYS[system])
    return Step(*map(sum, zip(*map(astuple, steps[workload.warm_up :]), strict=True)))


def measure(system: str, workload: Workload, folder: Path) -> list[float]:
    model = os.environ[MODEL_VARIABLE]
    questions = json.loads(os.environ[QUESTIONS_VARIABLE])[: workload.steps * workload.prompts]
    total = timed_steps(system, model, questions, workload, "cpu", folder)

    from benchmarks.grpo import arithmetic

    speed = arithmetic.matrix_speed()
    forward = arithmetic.forward_operations(model, questions, total.tokens) / speed
    return [
        total.tokens / total.seconds,
        total.tokens / (len(questions) * GROUP),
        total.sampling / workload.steps,
        total.training / workload.steps,
        speed / 1e9,
        100 * forward / total.sampling,
        100 * 3 * forward / total.training,
    ]


def main(system: str, name: str, result_file: str) -> None:
    for pool in "OMP", "OPENBLAS", "MKL":
        os.environ[f"{pool}_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Shoal's workers ask for huge pages, which help TRL too
    system = FASTEST_WAY[name] if system == "trl" else system
    with saving_failure(result_file):
        Outcome("ok", values=measure(system, WORKLOADS[name], Path(result_file).parent)).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
