"""Runs Shoal's pools and queues beside Ray's and TransferQueue. The workloads between hosts need root."""

import os
import sys

from benchmarks import report
from benchmarks.options import parse_arguments
from benchmarks.outcomes import Outcome, take_turns
from benchmarks.output import write_json
from benchmarks.runner import Runner
from benchmarks.serving.workloads import SYSTEMS, WORKLOADS


def main() -> int:
    arguments = parse_arguments("benchmarks.serving", __doc__, SYSTEMS, WORKLOADS, timeout=240, trials=1)
    runner = Runner("benchmarks.serving.driver", SYSTEMS.keys() - {"shoal"}, arguments.timeout)

    def run(system: str, name: str) -> Outcome:
        if system not in WORKLOADS[name].systems:
            return Outcome("n/a")
        if WORKLOADS[name].is_on_hosts and os.geteuid() != 0:
            return Outcome("skipped", "test hosts need root")
        return runner.run(system, name)

    rows: list[report.Row] = []
    for name in arguments.workloads:
        outcomes = take_turns(run, name, arguments.systems, arguments.trials)
        rows += report.rows_of(name, WORKLOADS[name].metrics, outcomes)
    print(report.table(rows))
    for row in {row.workload: row for row in rows}.values():
        for system, cell in row.cells.items():
            for ways in dict.fromkeys(cell.variants):
                print(f"- {system}'s fastest ways, row by row: {ways} [{row.workload}]")
    write_json(arguments.json, rows, isolation=runner.isolation)
    return int(any(row.cells["shoal"].status != "ok" for row in rows if "shoal" in row.cells))


if __name__ == "__main__":
    sys.exit(main())
