"""Times frameworks' weight syncs on Shoal, and on their own back ends with gloo for NCCL. Needs root.

Each is a whole job of `make test-frameworks`, with a test host for each trainer rank and each vLLM engine,
and every link shaped to one speed. A time is the one that the framework logs. The first step's, in which
either back end may connect, is left out.
"""

import argparse
import importlib
import os
import shutil
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.output import VERDICTS, markdown, number, write_json

JOBS = {"verl": "jobs.verl.grpo", "openrlhf": "openrlhf_job", "areal": "areal_job", "roll": "roll_job"}
LEAST_RATIO = 2


@dataclass(frozen=True)
class Row:
    framework: str
    shoal: list[float]
    own: list[float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.own) / statistics.median(self.shoal)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frameworks", description=__doc__)
    add = parser.add_argument
    add("--frameworks", nargs="+", choices=JOBS, default=list(JOBS)[:3], help="default: %(default)s")
    add("--hosts", type=int, default=4, help="on each side (default: %(default)s)")
    add("--mbits", type=int, default=1000, help="each link's Mbit/s (default: %(default)s)")
    add("--steps", type=int, default=3, help="timed, after one that is not (default: %(default)s)")
    add("--json", type=Path, default=Path("build/benchmarks.frameworks.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    if min(arguments.hosts, arguments.mbits, arguments.steps) < 1:
        parser.error("--hosts, --mbits and --steps must be positive")
    if os.geteuid() != 0:
        sys.exit("This benchmark needs root, to make its test hosts.")
    rows = [
        Row(name, *(measure(name, is_stock, arguments) for is_stock in (False, True)))
        for name in arguments.frameworks
    ]
    lines = [
        [
            row.framework,
            spread(row.shoal),
            spread(row.own),
            number(row.ratio),
            VERDICTS[row.ratio >= LEAST_RATIO],
        ]
        for row in rows
    ]
    print("\n".join(markdown([["Framework", "Shoal, seconds", "Its own", "Ratio", "Target"], *lines])))
    write_json(arguments.json, rows, link=f"{arguments.mbits} Mbit/s", hosts=str(arguments.hosts))
    return any(row.ratio < LEAST_RATIO for row in rows)


def measure(name: str, is_stock: bool, arguments: argparse.Namespace) -> list[float]:
    folder = arguments.json.resolve().with_suffix("") / f"{name}-{'own' if is_stock else 'shoal'}"
    shutil.rmtree(folder, ignore_errors=True)
    figures = importlib.import_module(JOBS[name]).run(
        folder,
        steps=arguments.steps + 1,
        trainers=arguments.hosts,
        engines=arguments.hosts,
        stock=is_stock,
        megabits=arguments.mbits,
    )
    print(f"{folder.name}: {figures.sync_seconds}", file=sys.stderr)
    return figures.sync_seconds[1:]


def spread(seconds: list[float]) -> str:
    return f"{number(statistics.median(seconds))} ({number(min(seconds))} to {number(max(seconds))})"


if __name__ == "__main__":
    sys.exit(main())
