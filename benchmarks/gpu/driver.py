"""The child process of one trial: `python -m benchmarks.gpu.driver SYSTEM WORKLOAD RESULT_FILE`."""

import contextlib
import importlib
import os
import sys
from pathlib import Path

from benchmarks.gpu import recipes
from benchmarks.gpu.workloads import DEVICE_VARIABLE, workloads_on
from benchmarks.outcomes import Outcome, saving_failure
from benchmarks.weights.rounds import time_pushes
from benchmarks.weights.systems import GPU_SYSTEMS


def run(system: str, name: str, folder: Path) -> Outcome:
    setup = workloads_on(os.environ[DEVICE_VARIABLE])[name].setup
    if name.endswith("staged"):
        os.environ["SHOAL_GPU_IPC"] = "0"
    if name.startswith("push"):
        with contextlib.closing(importlib.import_module(GPU_SYSTEMS[system]).Link(setup)) as link:
            return time_pushes(link)
    if name == "grpo-long":
        return recipes.grpo_long(system, setup.device, folder)
    if name.startswith("calls"):
        from benchmarks.gpu import calls  # only these need torch in the driver

        return Outcome("ok", values=calls.measure(setup.device))
    return Outcome(
        "ok", values={"grpo": recipes.grpo, "offline": recipes.offline}[name](setup.device, folder)
    )


def main(system: str, name: str, result_file: str) -> None:
    with saving_failure(result_file):
        run(system, name, Path(result_file).parent).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
