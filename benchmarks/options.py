"""The command line that the suites share."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any


def parse_arguments(*arguments: Any, **keywords: Any) -> argparse.Namespace:
    """For a suite with no flags of its own. Takes what `make_parser` does."""
    return checked_arguments(make_parser(*arguments, **keywords))


def make_parser(
    package: str,
    description: str | None,
    systems: Collection[str],
    workloads: Collection[str],
    timeout: float,
    trials: int = 3,
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {package}", description=description)
    add = parser.add_argument
    add("--systems", nargs="+", choices=systems, default=list(systems), help="default: %(default)s")
    add("--workloads", nargs="+", choices=workloads, default=list(workloads), help="default: all")
    add("--trials", type=int, default=trials, help="fresh processes for each figure (default: %(default)s)")
    add("--timeout", type=float, default=timeout, help="seconds for each trial (default: %(default)s)")
    add("--json", type=Path, default=Path(f"build/{package}.json"), help="default: %(default)s")
    return parser


def checked_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    if arguments.trials < 1 or arguments.timeout <= 0:
        parser.error("--trials and --timeout must be positive")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    return arguments
