"""Trains the same model on the same prompts with `shoal grpo` and with TRL's GRPOTrainer."""

import os
import statistics
import sys
from dataclasses import dataclass
from importlib import metadata

from benchmarks.options import parse_arguments
from benchmarks.outcomes import Cell, cell_of, take_turns
from benchmarks.output import markdown, number, write_json
from benchmarks.runner import Runner
from shoal.recipes.grpo import _pretrained
from shoal.recipes.grpo._options import DEFAULT_MODEL

SYSTEMS, WORKLOAD = ["shoal", "trl"], "look-ups"
MEASURES = [
    "Held-out accuracy before, %",
    "Held-out accuracy after, %",
    "Whole run, s",
    "Training steps, s",
    "Dispatch and weight sync, % of the steps",  # Shoal's alone
]


@dataclass(frozen=True)
class Row:
    measure: str
    cells: dict[str, Cell]

    def words(self, system: str) -> str:
        if (cell := self.cells.get(system)) is None:
            return ""
        if cell.value is None:
            return f"{cell.status}: {cell.reason}"
        return f"{number(statistics.mean(cell.trials))} ({', '.join(map(number, cell.trials))})"


def main() -> int:
    arguments = parse_arguments("benchmarks.grpo", __doc__, SYSTEMS, [WORKLOAD], timeout=900)
    os.environ["BENCHMARK_MODEL"] = str(_pretrained.find(DEFAULT_MODEL).folder)  # trials have no network
    runner = Runner("benchmarks.grpo.driver", ["trl"], arguments.timeout)
    seeds = {system: iter(range(arguments.trials)) for system in SYSTEMS}
    outcomes = take_turns(
        lambda system, _: runner.run(system, str(next(seeds[system]))),
        WORKLOAD,
        arguments.systems,
        arguments.trials,
    )
    rows = []
    for index, measure in enumerate(MEASURES):
        systems = [system for system in outcomes if system == "shoal" or measure != MEASURES[-1]]
        rows.append(Row(measure, {system: cell_of(outcomes[system], index) for system in systems}))
    lines = [[row.measure, *map(row.words, outcomes)] for row in rows]
    print(*markdown([["Mean (each seed)", *outcomes], *lines]), sep="\n")
    versions = {name: metadata.version(name) for name in ("trl", "transformers")}
    write_json(arguments.json, rows, isolation=runner.isolation, **versions)
    return int(any(trials[-1].status != "ok" for trials in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
