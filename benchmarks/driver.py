"""The child process of one trial: `python -m benchmarks.driver SYSTEM WORKLOAD RESULT_FILE`."""

import importlib
import json
import sys
import traceback
from pathlib import Path
from time import perf_counter

from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS, Trial


def main(system: str, name: str, result_file: str) -> None:
    def answer(status: str, reason: str = "", values: list[float] | None = None) -> None:
        Path(result_file).write_text(json.dumps({"status": status, "reason": reason, "values": values or []}))

    workload = WORKLOADS[name]
    began = perf_counter()
    try:
        module = importlib.import_module(SYSTEMS[system])
    except ModuleNotFoundError as error:
        return answer("missing", str(error))
    imported = perf_counter()
    group = module.Group(workload.workers)
    try:
        pids = group.pids()
        trial = Trial(group, pids, import_seconds=imported - began, start_seconds=perf_counter() - imported)
        answer("ok", values=workload.measure(trial))
    except Exception as error:
        traceback.print_exc()
        summary = str(error).strip().partition("\n")[0]
        answer("failed", f"{type(error).__name__}: {summary}")
    finally:
        group.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
