"""Pushes weights with Shoal, gloo and Ray side by side, beside memcpy."""

import sys

from benchmarks.options import parse_arguments
from benchmarks.outcomes import take_turns
from benchmarks.output import write_json
from benchmarks.runner import Runner
from benchmarks.weights import report
from benchmarks.weights.systems import PEERS, SYSTEMS
from benchmarks.weights.workloads import WORKLOADS


def main() -> int:
    arguments = parse_arguments("benchmarks.weights", __doc__, SYSTEMS, WORKLOADS, timeout=300)
    runner = Runner("benchmarks.weights.driver", PEERS, arguments.timeout)
    rows: list[report.Row] = []
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        systems = [system for system in (workload.own, *workload.rivals) if system in arguments.systems]
        rows += report.rows_of(name, workload, take_turns(runner.run, name, systems, arguments.trials))
    print(report.table(rows))
    write_json(arguments.json, rows, isolation=runner.isolation)
    return report.exit_status(rows)


if __name__ == "__main__":
    sys.exit(main())
