"""The CPU time of an empty Ray call, over all of the job's processes, with and without `shoal watch`."""

import sys
from dataclasses import dataclass

from benchmarks.options import parse_arguments
from benchmarks.outcomes import Cell, Metric, cell_of, take_turns
from benchmarks.output import VERDICTS, markdown, number, write_json
from benchmarks.runner import Runner

SYSTEM, WORKLOAD = "ray", "call"
METRICS = [
    Metric("CPU time of a call, plain", "µs"),
    Metric("CPU time of a call, watched", "µs"),
    Metric("Added by the watch", "%", at_most=5),
    Metric("Memory (PSS) of a worker's parent", "MiB"),
]


@dataclass(frozen=True)
class Row:
    metric: Metric
    cell: Cell

    def words(self) -> list[str]:
        value, limit = self.cell.value, self.metric.at_most
        figure = self.cell.status if value is None else f"{_signed(value)} {self.metric.unit}"
        met = None if value is None or limit is None else value <= limit
        target = "" if limit is None else f"at most {limit:g} {self.metric.unit}: {VERDICTS[met]}"
        return [self.metric.title, figure, ", ".join(map(_signed, self.cell.trials)), target]


def _signed(value: float) -> str:
    return "-" * (value < 0) + number(abs(value))


def main() -> int:
    arguments = parse_arguments("benchmarks.watch", __doc__, [SYSTEM], [WORKLOAD], timeout=180)
    runner = Runner("benchmarks.watch.driver", [SYSTEM], arguments.timeout)
    outcomes = take_turns(runner.run, WORKLOAD, [SYSTEM], arguments.trials)[SYSTEM]
    rows = [Row(metric, cell_of(outcomes, index)) for index, metric in enumerate(METRICS)]
    print(*markdown([["Measure", "Median", "Trials", "Target"], *(row.words() for row in rows)]), sep="\n")
    if reason := outcomes[-1].reason:
        print(f"\n- {outcomes[-1].status}: {reason}")
    write_json(arguments.json, rows, isolation=runner.isolation)
    return int(outcomes[-1].status != "ok")


if __name__ == "__main__":
    sys.exit(main())
