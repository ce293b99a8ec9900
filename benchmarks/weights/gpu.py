"""Pushes weights between two workers on one GPU, beside a copy on the device and per-tensor IPC handles."""

import argparse
import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path

import shoal
from benchmarks.outcomes import Metric, Outcome, failure, take_turns
from benchmarks.output import write_json
from benchmarks.weights import report
from benchmarks.weights.models import Transformer
from benchmarks.weights.rounds import time_pushes
from benchmarks.weights.systems import GPU_SYSTEMS
from benchmarks.weights.workloads import Setup, Workload

RIVALS: dict[str, float | None] = {"device-copy": 0.8, "ipc-handles": None}
COPIES = 3  # the source, the target, and what the target expects
SPARE_BYTES = 2 << 30  # for two CUDA contexts and temporaries


class Alone:
    """Runs the copy within one fresh process, so that no call to a worker is timed."""

    def measure(self, setup: Setup) -> Outcome:
        return _measure("device-copy", setup)


class Surveyor:
    """Asks about the GPU from a worker, so that the driver holds no CUDA context during the trials."""

    def survey(self) -> tuple[str, int] | None:
        import torch

        if not torch.cuda.is_available():
            return None
        return torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights.gpu", description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--width", type=int, default=2560, help=f"of the model, a multiple of 4 ({default})")
    add("--layers", type=int, default=32, help=default)
    add("--trials", type=int, default=3, help=f"fresh workers for each figure ({default})")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries out the benchmark's code")
    add("--json", type=Path, default=Path("build/benchmarks.weights.gpu.json"), help=default)
    arguments = parser.parse_args()
    if min(arguments.width, arguments.layers, arguments.trials) < 1 or arguments.width % 4:
        parser.error("--width, --layers and --trials must be positive, and --width a multiple of 4")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    setup = Setup(Transformer(arguments.width, arguments.layers), device=arguments.device)
    if importlib.util.find_spec("torch") is None:
        return _skip("torch is not installed")
    device = "CPU"
    if setup.device == "cuda":
        with shoal.start() as cluster:
            found = cluster.spawn(Surveyor)().one(Surveyor.survey)().result()
        if found is None:
            return _skip("torch finds no CUDA GPU")
        device, free = found
        if free < (needed := COPIES * setup.model.nbytes + SPARE_BYTES):
            return _skip(f"{device} has {free / 1e9:.1f} GB free, not {needed / 1e9:.1f}; lower --layers")

    metric = Metric(f"{setup.model.nbytes / 1e9:.2g} GB, colocated on {device}", "ms")
    workload = Workload([metric], setup, RIVALS if setup.device == "cuda" else dict.fromkeys(RIVALS))
    outcomes = take_turns(lambda system, _: _trial(system, setup), "gpu", list(GPU_SYSTEMS), arguments.trials)
    rows = report.rows_of("gpu", workload, outcomes)
    print(report.table(rows))
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    write_json(arguments.json, rows, device=device)
    return report.exit_status(rows)


def _trial(system: str, setup: Setup) -> Outcome:
    try:
        if system != "device-copy":
            return _measure(system, setup)
        with shoal.start() as cluster:
            return cluster.spawn(Alone)().one(Alone.measure)(setup).result()
    except Exception as error:
        return failure(error)


def _measure(system: str, setup: Setup) -> Outcome:
    with contextlib.closing(importlib.import_module(GPU_SYSTEMS[system]).Link(setup)) as link:
        return time_pushes(link)


def _skip(reason: str) -> int:
    print(f"Skipped: {reason}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
