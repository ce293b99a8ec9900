"""What the chaos commands share: their options, their stage and their reports."""

import argparse
import collections
import contextlib
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from .stage import Stage


def command_line(package, description, kinds):
    parser = argparse.ArgumentParser(f"python -m {package}", description=description)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="by default a new one")
    add("--faults", type=int, default=100, help="how many to inject")
    add("--kinds", nargs="+", choices=kinds, default=kinds, metavar="KIND", help="%(choices)s")
    add("--first-run", type=int, default=1, help="start at this run of the seed's")
    add("--patience", type=float, default=60, help="seconds after which a wait is a hang")
    return parser


@contextlib.contextmanager
def staged(seed):
    """Gives a stage, and a counter of the faults that have passed, which it prints at the end."""
    print(f"seed {seed}", flush=True)
    began, counts = time.monotonic(), collections.Counter()
    with tempfile.TemporaryDirectory(prefix="shoal-chaos-") as folder, Stage(Path(folder)) as stage:
        try:
            yield stage, counts
        finally:
            for name, count in counts.most_common():
                print(f"{count:6} {name}")
            print(f"{counts.total():6} faults passed in {time.monotonic() - began:.0f} s")


def show(violation, run):
    print(f"{violation}\n\nThe doctor's report:\n{run.doctor()}\nThe end of the driver's stderr:")
    lines = [line for line in run.driver.raw_stderr.splitlines() if "| at version" not in line]
    print(*lines[-40:], sep="\n")


def run_as_program(main):
    # A background job ignores SIGINT, and so would its drivers. SIGTERM must clean up too.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
