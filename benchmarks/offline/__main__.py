"""Trains IQL on the same Pendulum data with two learners, in Shoal and in RLlib."""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.offline.workload import SYSTEMS, WARM_UP
from benchmarks.outcomes import Cell, cell_of, take_turns
from benchmarks.output import VERDICTS, markdown, write_json
from benchmarks.runner import Runner

# Each figure's title, its target, and the test of Shoal's figure against RLlib's.
METRICS = [
    ("Updates a second", "twice RLlib's", lambda ours, theirs: ours >= 2 * theirs),
    ("Mean return over 100 episodes", "no worse", lambda ours, theirs: ours >= theirs),
]


@dataclass(frozen=True)
class Row:
    title: str
    cells: dict[str, Cell]
    target: str
    met: bool | None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline", description=__doc__)
    add = parser.add_argument
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="default: all")
    add("--steps", type=int, default=5000, help="updates in a trial (default: %(default)s)")
    add("--seeds", type=int, nargs="+", default=[0], help="one trial for each (default: 0)")
    add("--timeout", type=float, default=900, help="seconds for each trial (default: %(default)s)")
    add("--json", type=Path, default=Path("build/benchmarks.offline.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP or arguments.steps % WARM_UP:
        parser.error(f"--steps must be a multiple of {WARM_UP}, and more than that")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    return arguments


def table(rows: list[Row]) -> str:
    lines = [["", *rows[0].cells, "Shoal's target"]]
    for row in rows:
        figures = [cell.status if cell.value is None else f"{cell.value:.1f}" for cell in row.cells.values()]
        lines.append([row.title, *figures, f"{row.target}: {VERDICTS[row.met]}"])
    notes = [
        f"- {system} {cell.status}: {cell.reason}" for system, cell in rows[0].cells.items() if cell.reason
    ]
    return "\n".join([*markdown(lines), *notes])


def main() -> int:
    arguments = parse_arguments()
    runner = Runner("benchmarks.offline.driver", ["rllib"], arguments.timeout)
    seeds = {system: iter(arguments.seeds) for system in arguments.systems}
    outcomes = take_turns(
        lambda system, _: runner.run(system, f"{arguments.steps}:{next(seeds[system])}"),
        "iql",
        arguments.systems,
        len(arguments.seeds),
    )
    rows = []
    for index, (title, target, is_met) in enumerate(METRICS):
        cells = {system: cell_of(trials, index) for system, trials in outcomes.items()}
        values = [cells[system].value if system in cells else None for system in SYSTEMS]
        rows.append(Row(title, cells, target, None if None in values else is_met(*values)))
    print(table(rows))
    about = {"steps": str(arguments.steps), "seeds": " ".join(map(str, arguments.seeds))}
    write_json(arguments.json, rows, isolation=runner.isolation, **about)
    return int("shoal" in outcomes and rows[0].cells["shoal"].status != "ok")


if __name__ == "__main__":
    sys.exit(main())
