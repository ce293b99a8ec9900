"""A trial's program, on a test host: `python -m benchmarks.hosts.trial SYSTEM WORKLOAD RESULT_FILE`."""

import sys

from benchmarks.hosts import calls
from benchmarks.hosts.workloads import CONTESTS, SIZES
from benchmarks.outcomes import Outcome, saving_failure


def run(system: str, name: str) -> Outcome:
    if name in ("call", "value"):
        with (calls.of_ray if system == "ray" else calls.of_shoal)() as bind:
            return Outcome("ok", values=[(calls.time_empty if name == "call" else calls.time_value)(bind)])
    if name in SIZES:
        return Outcome("ok", values=calls.at_size(SIZES[name]))
    from benchmarks.hosts import pushes  # here, so that the other workloads' drivers hold no torch

    return pushes.measure(system, CONTESTS[name])


def main(system: str, name: str, result_file: str) -> None:
    with saving_failure(result_file):
        run(system, name).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
