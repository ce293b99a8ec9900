"""Runs Shoal, Ray and Monarch side by side, beside the machine's limit."""

import sys

from benchmarks import report
from benchmarks.options import parse_arguments
from benchmarks.outcomes import Outcome, take_turns
from benchmarks.output import write_json
from benchmarks.runner import Runner
from benchmarks.systems import PEERS, SYSTEMS
from benchmarks.workloads import WORKLOADS


def main() -> int:
    arguments = parse_arguments("benchmarks", __doc__, SYSTEMS, WORKLOADS, timeout=240)
    runner = Runner("benchmarks.driver", PEERS, arguments.timeout)

    def run(system: str, workload: str) -> Outcome:
        return Outcome("n/a") if system in WORKLOADS[workload].without else runner.run(system, workload)

    rows: list[report.Row] = []
    for workload in arguments.workloads:
        outcomes = take_turns(run, workload, arguments.systems, arguments.trials)
        rows += report.rows_of(workload, WORKLOADS[workload].metrics, outcomes)
    print(report.table(rows))
    write_json(arguments.json, rows, isolation=runner.isolation)
    return int(any(row.cells["shoal"].status != "ok" for row in rows if "shoal" in row.cells))


if __name__ == "__main__":
    sys.exit(main())
