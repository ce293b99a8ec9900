"""Times the same verl workers in a ShoalWorkerGroup and in a RayWorkerGroup."""

import os
import sys
from importlib import metadata

import frameworks

from benchmarks import report
from benchmarks.options import parse_arguments
from benchmarks.outcomes import take_turns
from benchmarks.output import write_json
from benchmarks.runner import Runner
from benchmarks.verl.workloads import METRICS, SYSTEMS, WORKLOAD


def main() -> int:
    arguments = parse_arguments("benchmarks.verl", __doc__, SYSTEMS, [WORKLOAD], timeout=150)
    if not any(metadata.distributions(name="verl")):
        python = frameworks.python_with("verl")
        os.execv(python, [python, "-m", "benchmarks.verl", *sys.argv[1:]])
    runner = Runner("benchmarks.verl.driver", SYSTEMS, arguments.timeout)  # verl may start Ray under either
    rows = report.rows_of(
        WORKLOAD, METRICS, take_turns(runner.run, WORKLOAD, arguments.systems, arguments.trials)
    )
    print(report.table(rows))
    versions = {name: metadata.version(name) for name in ("verl", "tensordict")}
    write_json(arguments.json, rows, isolation=runner.isolation, **versions)
    return int(any(row.cells["shoal"].status != "ok" for row in rows if "shoal" in row.cells))


if __name__ == "__main__":
    sys.exit(main())
