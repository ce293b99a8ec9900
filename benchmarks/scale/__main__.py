"""Measures a driver with many hosts of 8 ranks each. Needs root, CMake and a C++20 compiler.

Simulated hosts have real daemons, relays, agents and links, and workers with no Python. Real ones are test
hosts with real workers.
"""

import argparse
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.options import checked_arguments
from benchmarks.outcomes import Cell, cell_of, take_turns
from benchmarks.output import VERDICTS, markdown, number, write_json
from benchmarks.runner import Runner
from benchmarks.scale import workloads
from benchmarks.scale.workloads import BUILD, CALLS, FIGURES, MOST_DISAGREEMENT, RANKS_PER_HOST, targets_at


@dataclass(frozen=True)
class Column:
    kind: str
    hosts: int
    cells: dict[str, Cell]

    @property
    def title(self) -> str:
        return f"{self.hosts:,} {self.kind} hosts, {self.hosts * RANKS_PER_HOST:,} ranks"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    add, shown = parser.add_argument, "(default: %(default)s)"
    for kind, sizes in ("simulated", workloads.SIMULATED_HOSTS), ("real", workloads.REAL_HOSTS):
        add(
            f"--{kind}",
            nargs="*",
            type=int,
            default=sizes,
            metavar="HOSTS",
            help=f"none or more sizes {shown}",
        )
    add("--trials", type=int, default=1, help=f"fresh runs for each figure {shown}")
    add("--timeout", type=float, default=1200, help=f"seconds for each trial {shown}")
    add("--json", type=Path, default=Path("build/benchmarks.scale.json"), help=shown)
    arguments = checked_arguments(parser)
    if min([*arguments.simulated, *arguments.real], default=0) < 2:
        parser.error("give at least one size, each of 2 hosts or more")
    return arguments


def build_simulation() -> None:
    options = "-DSHOAL_SIMULATION=ON", "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_UNITY_BUILD=ON"
    for words in [
        ["-S", BUILD.parents[1], "-B", BUILD, "-G", "Ninja", *options],
        ["--build", BUILD, "--target", "simulation"],
    ]:
        subprocess.run(["cmake", *words], check=True, stdout=sys.stderr)


def table(columns: list[Column]) -> list[str]:
    def text_of(column: Column, figure: str) -> str:
        cell, most = column.cells[figure], targets_at(column.hosts).get(figure)
        if cell.value is None:
            return cell.status
        return number(cell.value) + (f" ({VERDICTS[cell.value < most]}: {number(most)})" if most else "")

    rows = [[title, *(text_of(column, figure) for column in columns)] for figure, title in FIGURES.items()]
    return markdown([["", *(column.title for column in columns)], *rows])


def agreement(simulated: Column, real: Column) -> str:
    errors = {call: simulated.cells[call].value / real.cells[call].value - 1 for call in CALLS}
    is_met = max(map(abs, errors.values())) <= MOST_DISAGREEMENT
    listed = ", ".join(f"{error:+.0%}" for error in errors.values())
    return f"At {real.hosts} hosts, simulated calls differ from real ones by {listed}: {VERDICTS[is_met]}."


def main() -> int:
    arguments = parse_arguments()
    if os.geteuid() != 0:
        sys.exit("This benchmark needs root, to make its test hosts.")
    if arguments.simulated:
        build_simulation()
    sizes = {"real": arguments.real, "simulated": arguments.simulated}
    runner = Runner("benchmarks.scale.driver", sizes, arguments.timeout)
    columns, notes = [], []
    for hosts in sorted({*arguments.real, *arguments.simulated}):
        kinds = [kind for kind in sizes if hosts in sizes[kind]]
        whole = {}
        for kind, outcomes in take_turns(runner.run, str(hosts), kinds, arguments.trials).items():
            cells = {figure: cell_of(outcomes, index) for index, figure in enumerate(FIGURES)}
            columns.append(column := Column(kind, hosts, cells))
            if outcomes[-1].status == "ok":
                whole[kind] = column
            else:
                notes.append(f"{column.title}: {outcomes[-1].reason}")
        if len(whole) == len(sizes):
            notes.append(agreement(**whole))
    print(*table(columns), "", *notes, sep="\n")
    write_json(arguments.json, columns, isolation="network namespaces on a bridge with no way out")
    return int(any(column.cells["stop"].value is None for column in columns))


if __name__ == "__main__":
    sys.exit(main())
