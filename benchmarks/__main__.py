"""Runs Shoal, Ray and Monarch side by side, beside the machine's limit."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.runner import Outcome, Runner
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS), help="default: all")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--trials", type=int, default=3, help="fresh processes for each figure (default: %(default)s)")
    add("--timeout", type=float, default=120, help="seconds for each trial (default: %(default)s)")
    add("--json", type=Path, default=Path("build/benchmarks.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.trials < 1 or arguments.timeout <= 0:
        parser.error("--trials and --timeout must be positive")
    return arguments


def run_workload(runner: Runner, workload: str, systems: list[str], trials: int) -> dict[str, list[Outcome]]:
    outcomes: dict[str, list[Outcome]] = {system: [] for system in systems}
    # Systems take turns, so that drift in the machine's speed falls on all alike.
    for trial in range(trials):
        for system, earlier in outcomes.items():
            if earlier and earlier[-1].status != "ok":
                continue
            outcome = runner.run(system, workload)
            earlier.append(outcome)
            detail = " ".join(f"{value:.4g}" for value in outcome.values) or outcome.status
            print(f"{workload} {trial + 1}/{trials} {system}: {detail}", file=sys.stderr)
            if outcome.output:
                print(outcome.output, file=sys.stderr)
    return outcomes


def main() -> int:
    arguments = parse_arguments()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))  # unwinds through the clean-up
    runner = Runner(arguments.timeout)
    rows: list[report.Row] = []
    for workload in arguments.workloads:
        rows += report.rows_of(workload, run_workload(runner, workload, arguments.systems, arguments.trials))
    print(report.table(rows))
    report.write_json(arguments.json, rows, runner.isolation)
    print(f"Wrote {arguments.json}", file=sys.stderr)
    return int(any(row.cells["shoal"].status != "ok" for row in rows if "shoal" in row.cells))


if __name__ == "__main__":
    sys.exit(main())
