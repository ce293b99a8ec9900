"""The child process of one trial: `python -m benchmarks.driver SYSTEM WORKLOAD RESULT_FILE`."""

import importlib
import sys
from time import perf_counter

from benchmarks.outcomes import Outcome, failure
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS, Trial


def main(system: str, name: str, result_file: str) -> None:
    workload = WORKLOADS[name]
    began = perf_counter()
    try:
        module = importlib.import_module(SYSTEMS[system])
    except ModuleNotFoundError as error:
        return Outcome("missing", str(error)).save(result_file)
    imported = perf_counter()
    group = module.Group(workload.workers)
    try:
        pids = group.pids()
        trial = Trial(group, pids, import_seconds=imported - began, start_seconds=perf_counter() - imported)
        Outcome("ok", values=workload.measure(trial)).save(result_file)
    except Exception as error:
        failure(error).save(result_file)
    finally:
        group.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
