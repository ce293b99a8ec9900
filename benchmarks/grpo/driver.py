"""One trial: a whole run of one system, with one seed."""

import json
import os
import sys
import time
from pathlib import Path

from benchmarks.outcomes import Outcome, saving_failure
from shoal.recipes import grpo


def with_shoal(options: grpo.Options) -> list[float]:
    started = time.perf_counter()
    result = grpo.train(options)
    whole = time.perf_counter() - started
    steps = sum(result.seconds[phase] for phase in ("sample", "reward", "train", "push"))
    lines = [json.loads(line) for line in (result.model.parent / "metrics.jsonl").read_text().splitlines()]
    inside = sum(line.get("seconds/in_samplers", 0) + line.get("seconds/in_trainers", 0) for line in lines)
    return [100 * result.score_before, 100 * result.score_after, whole, steps, 100 * (1 - inside / steps)]


def with_trl(options: grpo.Options) -> list[float]:
    # Huge pages help it too. Shoal's other setting is for threads that share cores with another process.
    os.environ.update(THP_MEM_ALLOC_ENABLE="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    started = time.perf_counter()
    from benchmarks.grpo import trl_run

    before, after, steps = trl_run.train(options)
    return [100 * before, 100 * after, time.perf_counter() - started, steps]


def main(system: str, seed: str, result: str) -> None:
    for pool in "OMP", "OPENBLAS", "MKL":
        os.environ[f"{pool}_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    model, out = os.environ["BENCHMARK_MODEL"], Path.home() / "out"
    options = grpo.Options(model=model, out=out, seed=int(seed), checkpoint_every=0)
    with saving_failure(result):
        Outcome("ok", values={"shoal": with_shoal, "trl": with_trl}[system](options)).save(result)


if __name__ == "__main__":
    main(*sys.argv[1:])
