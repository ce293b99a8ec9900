"""Times each operation at its usual size and at ten times that."""

import sys

from benchmarks.growth.cases import CASES
from benchmarks.options import parse_arguments
from benchmarks.outcomes import cell_of, take_turns
from benchmarks.output import markdown, number, write_json
from benchmarks.runner import Runner

FACTORS = ("1", "10")


def main() -> int:
    arguments = parse_arguments("benchmarks.growth", __doc__, ["shoal"], CASES, timeout=180)
    runner = Runner("benchmarks.growth.driver", (), arguments.timeout)
    lines, cells = [["Work", "Usual size", "Its time (ms)", "At ten times (ms)", "Growth"]], []
    for name in arguments.workloads:
        outcomes = take_turns(runner.run, name, list(FACTORS), arguments.trials)
        small, large = pair = [cell_of(trials, 0) for trials in outcomes.values()]
        growth = f"{large.value / small.value:.1f}x" if small.value and large.value else ""
        figures = [cell.reason if cell.value is None else number(cell.value) for cell in pair]
        lines.append([CASES[name][0], f"{CASES[name][1]:,}", *figures, growth])
        cells += pair
    print(*markdown(lines), sep="\n")
    write_json(arguments.json, cells, workloads=" ".join(arguments.workloads))
    return int(any(cell.status != "ok" for cell in cells))


if __name__ == "__main__":
    sys.exit(main())
