"""Tokens a second of whole GRPO steps, in `shoal grpo` and in TRL's GRPOTrainer."""

import json
import os
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.grpo.driver import MEASURES, MODEL_VARIABLE, QUESTIONS_VARIABLE
from benchmarks.grpo.trl_ways import TRL_WAYS
from benchmarks.grpo.workloads import WORKLOADS, questions
from benchmarks.options import checked_arguments, make_parser
from benchmarks.outcomes import Cell, cell_of, take_turns
from benchmarks.output import VERDICTS, markdown, number, write_json
from benchmarks.runner import Runner
from shoal.recipes import BadInput
from shoal.recipes.grpo._model import pretrained

PEERS = ["trl", *TRL_WAYS]
TARGET = 2  # times TRL's tokens a second


@dataclass(frozen=True)
class Row:
    workload: str
    measure: str
    cells: dict[str, Cell]


def table(rows: list[Row]) -> str:
    """For one workload."""
    speeds = rows[0].cells
    lines = [[WORKLOADS[rows[0].workload].title, *speeds]]
    for row in rows:
        cells = row.cells.values()
        lines.append(
            [row.measure, *(one.status if one.value is None else number(one.value) for one in cells)]
        )
    notes = [f"- {system} {cell.status}: {cell.reason}" for system, cell in speeds.items() if cell.reason]
    found = {system: cell.value for system, cell in speeds.items() if cell.value}
    if (own := found.pop("shoal", None)) and found:
        ratio = own / max(found.values())
        notes.append(f"Shoal has {ratio:.2f}x TRL's speed. Target {TARGET}x: {VERDICTS[ratio >= TARGET]}")
    return "\n".join([*markdown(lines), "", *notes, ""])


def main() -> int:
    parser = make_parser("benchmarks.grpo", __doc__, ["shoal", *PEERS], WORKLOADS, timeout=900, trials=1)
    parser.set_defaults(systems=["shoal", "trl"])
    parser.add_argument("--data", type=Path, help="JSON lines with a `question` (default: made-up problems)")
    parser.add_argument("--model", help="a chat model's id or folder (default: that of `shoal grpo`)")
    arguments = checked_arguments(parser)
    try:
        asked = questions(arguments.data, max(one.steps * one.prompts for one in WORKLOADS.values()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--data must be JSON lines, each with a `question`: {type(error).__name__}: {error}")
    try:
        model = pretrained.find(arguments.model).folder  # here, since trials have no network
    except BadInput as error:
        parser.error(str(error))
    os.environ.update({MODEL_VARIABLE: str(model), QUESTIONS_VARIABLE: json.dumps(asked)})

    runner, rows = Runner("benchmarks.grpo.driver", PEERS, arguments.timeout), []
    for name in arguments.workloads:
        outcomes = take_turns(runner.run, name, arguments.systems, arguments.trials)
        for index, measure in enumerate(MEASURES):
            rows.append(Row(name, measure, {one: cell_of(outcomes[one], index) for one in outcomes}))
        print(table(rows[-len(MEASURES) :]), flush=True)
    versions = {name: metadata.version(name) for name in ("trl", "transformers")}
    data = arguments.data.name if arguments.data else "made-up problems"
    write_json(arguments.json, rows, isolation=runner.isolation, data=data, **versions)
    return int(any(cell.status != "ok" for row in rows for cell in row.cells.values()))


if __name__ == "__main__":
    sys.exit(main())
