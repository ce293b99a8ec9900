"""The command line that the suites share."""

import argparse
from collections.abc import Collection
from pathlib import Path


def parse_arguments(
    package: str,
    description: str | None,
    systems: Collection[str],
    workloads: Collection[str],
    timeout: float,
    trials: int = 3,
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {package}", description=description)
    add = parser.add_argument
    add("--systems", nargs="+", choices=systems, default=list(systems), help="default: all")
    add("--workloads", nargs="+", choices=workloads, default=list(workloads), help="default: all")
    add("--trials", type=int, default=trials, help="fresh processes for each figure (default: %(default)s)")
    add("--timeout", type=float, default=timeout, help="seconds for each trial (default: %(default)s)")
    add("--json", type=Path, default=Path(f"build/{package}.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.trials < 1 or arguments.timeout <= 0:
        parser.error("--trials and --timeout must be positive")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    return arguments
