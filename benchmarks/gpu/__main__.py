"""Pushes, calls and both recipes on one GPU. `make bench-gpu` builds Shoal and runs this."""

import argparse
import os
import sys
from pathlib import Path

import torch

from benchmarks.gpu.workloads import DEVICE_VARIABLE, workloads_on
from benchmarks.outcomes import take_turns
from benchmarks.output import write_json
from benchmarks.runner import Runner
from benchmarks.weights import report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add, default, names = parser.add_argument, "default: %(default)s", list(workloads_on("cuda"))
    add("--workloads", nargs="+", choices=names, default=names, help="default: all")
    add("--trials", type=int, default=1, help=f"fresh processes for each figure ({default})")
    add("--timeout", type=float, default=180, help=f"seconds for each trial ({default})")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries out the benchmark's code")
    add("--json", type=Path, default=Path("build/gpu/benchmarks.json"), help=default)
    arguments = parser.parse_args()
    if arguments.trials < 1 or arguments.timeout <= 0:
        parser.error("--trials and --timeout must be positive")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    return arguments


def main() -> int:
    arguments = parse_arguments()
    os.environ[DEVICE_VARIABLE] = arguments.device
    device = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    workloads, runner = workloads_on(arguments.device), Runner("benchmarks.gpu.driver", (), arguments.timeout)
    rows: list[report.Row] = []
    try:
        for name in arguments.workloads:
            systems = [workloads[name].own, *workloads[name].rivals]
            outcomes = take_turns(runner.run, name, systems, arguments.trials)
            rows += report.rows_of(name, workloads[name], outcomes)
            write_json(arguments.json, rows, device=device, isolation=runner.isolation)
    finally:  # an interrupted run shows what it has
        print(f"On {device}:\n\n{report.table(rows)}")
    return report.exit_status(rows)


if __name__ == "__main__":
    sys.exit(main())
