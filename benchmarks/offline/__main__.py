"""Trains on PointMaze data in which no episode solves the maze: Shoal's IQL, cloning, d3rlpy and RLlib."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import frameworks

from benchmarks.offline.workload import PERIOD, STEPS
from benchmarks.outcomes import Cell, Outcome, cell_of, take_turns
from benchmarks.output import VERDICTS, markdown, write_json
from benchmarks.runner import Runner
from shoal.recipes.offline._loop import LEARNER_VARIABLES

PEERS = ["d3rlpy", "rllib"]
SYSTEMS = ["shoal", "cloning", *PEERS]


def is_twice_as_fast(cells: dict[str, Cell]) -> bool:
    return cells["shoal"].value >= 2 * max(cells[peer].value for peer in PEERS)


def returns_most(cells: dict[str, Cell]) -> bool:
    ours = cells["shoal"].trials
    return min(ours) > max(cells["cloning"].trials) and fmean(ours) >= fmean(cells["d3rlpy"].trials)


@dataclass(frozen=True)
class Figure:
    title: str
    form: str
    target: str = ""
    is_met: Callable[[dict[str, Cell]], bool] | None = None


SPEEDS = [
    Figure("Updates a second", ".0f", "twice the faster peer's", is_twice_as_fast),
    Figure("Updates a second of CPU time", ".0f", "twice the faster peer's", is_twice_as_fast),
]
PLAY = [
    Figure("Mean return", ".2f", "above cloning in every seed, and no less than d3rlpy", returns_most),
    Figure("Mean steps in an episode", ".1f"),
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
    add("--speed", action="store_true", help="only the speeds, from one short trial of each IQL")
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="default: all")
    add("--steps", type=int, default=STEPS, help="updates in a trial (default: %(default)s)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one trial for each (default: 0 1 2)")
    add("--learners", type=int, default=1, help="with one thread each (default: %(default)s)")
    add("--timeout", type=float, default=900, help="seconds for each trial (default: %(default)s)")
    add("--json", type=Path, default=Path("build/benchmarks.offline.json"), help="default: %(default)s")
    if parser.parse_args().speed:
        parser.set_defaults(systems=["shoal", *PEERS], steps=6 * PERIOD, seeds=[0])
    arguments = parser.parse_args()
    if arguments.steps <= PERIOD or arguments.steps % PERIOD:
        parser.error(f"--steps must be a multiple of {PERIOD}, and more than that")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    return arguments


def row(figure: Figure, index: int, outcomes: dict[str, list[Outcome]]) -> Row:
    cells = {system: cell_of(trials, index) for system, trials in outcomes.items()}
    finished = {system: cell for system, cell in cells.items() if cell.status == "ok"}
    try:
        met = figure.is_met(finished) if figure.is_met else None
    except KeyError:  # a system that the target names has no figure
        met = None
    return Row(figure.title, cells, figure.target, met)


def table(figures: list[Figure], rows: list[Row]) -> str:
    lines = [["", *rows[0].cells, "Shoal's target"]]
    for figure, row in zip(figures, rows, strict=True):
        cells = [
            ", ".join(format(value, figure.form) for value in cell.trials)
            if cell.status == "ok"
            else cell.status
            for cell in row.cells.values()
        ]
        lines.append([row.title, *cells, row.target and f"{row.target}: {VERDICTS[row.met]}"])
    notes = [
        f"- {system} {cell.status}: {cell.reason}" for system, cell in rows[0].cells.items() if cell.reason
    ]
    return "\n".join([*markdown(lines), *notes])


def main() -> int:
    arguments = parse_arguments()
    python = frameworks.python_with("pointmaze", "rllib", "d3rlpy")
    runner = Runner("benchmarks.offline.driver", PEERS, arguments.timeout, python)
    seeds = {system: iter(arguments.seeds) for system in arguments.systems}
    options = {"steps": arguments.steps, "learners": arguments.learners}
    if arguments.speed:
        options["final_episodes"] = 1

    def run(system: str, _: str) -> Outcome:
        return runner.run(system, json.dumps(options | {"seed": next(seeds[system])}))

    with tempfile.TemporaryDirectory() as datasets:
        os.environ.update(LEARNER_VARIABLES, MINARI_DATASETS_PATH=datasets)  # the peers gain from them too
        subprocess.run([python, "-m", "benchmarks.offline.pointmaze"], stdout=sys.stderr, check=True)
        outcomes = take_turns(run, "iql", arguments.systems, len(arguments.seeds))
    figures = SPEEDS if arguments.speed else SPEEDS + PLAY
    rows = [row(figure, index, outcomes) for index, figure in enumerate(figures)]
    print(table(figures, rows))
    about = {name: str(getattr(arguments, name)) for name in ("steps", "seeds", "learners")}
    write_json(arguments.json, rows, isolation=runner.isolation, **about)
    return int(any(rows[0].cells[ours].status != "ok" for ours in outcomes.keys() - PEERS))


if __name__ == "__main__":
    sys.exit(main())
