"""`shoal trace`."""

import argparse
import contextlib
import gzip
import math
import os
import sys

from shoal._cli import _common
from shoal._cli._common import BadUsage
from shoal._observe.monitor import trace
from shoal._observe.records.runs import find_run
from shoal._util.words import printable

SUMMARY = "Write a run's timeline as a file that Perfetto opens."


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    _common.add_workers(parser)
    parser.add_argument(
        "-o",
        "--out",
        metavar="FILE",
        help="compressed if it ends in .gz, and - for stdout (default: the run's id and .trace.json)",
    )
    parser.add_argument("--since", type=float, default=0, metavar="SECONDS", help="after the run's start")
    parser.add_argument("--until", type=float, default=math.inf, metavar="SECONDS", help="likewise")


def run(arguments: argparse.Namespace) -> None:
    if not (0 <= arguments.since <= arguments.until and arguments.since < 1e9):
        raise BadUsage("--since and --until are seconds after the run's start, and --since comes first")
    found = find_run(arguments.run)
    state, window = found.glance(), (arguments.since, arguments.until)
    workers = _common.chosen_among(state.workers.values(), arguments, found)
    _common.say_incomplete(found.incomplete_hosts(workers, found.fetch(".events", workers)))
    if arguments.out == "-":
        trace.write(found, state, workers, sys.stdout, *window)
        return
    path = arguments.out or f"{found.id}.trace.json"
    # An earlier file stays whole until the new one is. A device or a link is written through.
    draft = (
        path
        if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path))
        else f"{path}.{os.getpid()}"
    )
    try:
        with gzip.open(draft, "wt") if path.endswith(".gz") else open(draft, "w") as file:
            count = trace.write(found, state, workers, file, *window)
        if draft != path:
            os.replace(draft, path)
    except OSError as error:
        raise BadUsage(f"could not write {path}: {error.strerror}") from None
    finally:
        if draft != path:
            with contextlib.suppress(OSError):
                os.unlink(draft)
    print(printable(f"Wrote {count:,} calls, waits and spans to {path}. Open it at https://ui.perfetto.dev."))
