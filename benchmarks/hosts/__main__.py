"""Runs Shoal beside Ray, a raw TCP stream and gloo on test hosts, and alone on up to 32. Needs root.

A workload such as 4x16 is a mesh on 4 hosts with 16 ranks each. Those run once, whatever --trials says.
"""

import os
import sys

from benchmarks.hosts import growth
from benchmarks.hosts.workloads import CONTESTS, OF_A_SIZE, SIZES, SYSTEMS
from benchmarks.options import parse_arguments
from benchmarks.outcomes import take_turns
from benchmarks.output import write_json
from benchmarks.runner import Runner
from benchmarks.weights import report
from benchmarks.weights.workloads import Workload


def main() -> int:
    arguments = parse_arguments("benchmarks.hosts", __doc__, SYSTEMS, [*CONTESTS, *SIZES], timeout=240)
    if os.geteuid() != 0:
        sys.exit("This benchmark needs root, to make its test hosts.")
    runner = Runner("benchmarks.hosts.driver", SYSTEMS, arguments.timeout)
    contests: list[report.Row] = []
    sizes: list[report.Row] = []
    for name in arguments.workloads:
        workload = CONTESTS.get(name) or Workload(OF_A_SIZE)
        rows, trials = (contests, arguments.trials) if name in CONTESTS else (sizes, 1)
        systems = [system for system in ("shoal", *workload.rivals) if system in arguments.systems]
        rows += report.rows_of(name, workload, take_turns(runner.run, name, systems, trials))
    tables = [table(rows) for table, rows in [(report.table, contests), (growth.table, sizes)] if rows]
    print("\n\n".join(tables))
    write_json(arguments.json, contests + sizes, isolation="network namespaces on a bridge with no way out")
    return report.exit_status(contests + sizes)


if __name__ == "__main__":
    sys.exit(main())
