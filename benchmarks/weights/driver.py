"""The child process of one trial: `python -m benchmarks.weights.driver SYSTEM WORKLOAD RESULT_FILE`."""

import contextlib
import importlib
import sys
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.outcomes import Outcome, saving_failure
from benchmarks.weights.rounds import time_pushes
from benchmarks.weights.systems import SYSTEMS
from benchmarks.weights.workloads import WORKLOADS

MEMORY_ROUNDS = 5


def memory(link: Any) -> Outcome:
    link.reset_peaks()
    (push,) = link.variants().values()  # connects, so the plan and the staging memory count too
    for step in range(MEMORY_ROUNDS):
        link.change(step)
        push()
        link.check()
    return Outcome("ok", values=[size / 2**20 for size in link.peak_growths()])


def delta(link: Any) -> Outcome:
    timed = time_pushes(link)
    moved = median(link.bytes_moved[1:])  # the first push has nothing to compare with
    return replace(timed, values=[*timed.values, moved / link.setup.model.nbytes * 100])


def run(system: str, name: str) -> Outcome:
    try:
        module = importlib.import_module("benchmarks.weights.planning" if name == "plan" else SYSTEMS[system])
    except ModuleNotFoundError as error:
        return Outcome("missing", str(error))
    if name == "plan":
        return Outcome("ok", values=module.measure())
    with contextlib.closing(module.Link(WORKLOADS[name].setup)) as link:
        return {"memory": memory, "delta": delta}.get(name, time_pushes)(link)


def main(system: str, name: str, result_file: str) -> None:
    with saving_failure(result_file):
        run(system, name).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
