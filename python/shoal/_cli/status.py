"""`shoal status`."""

import argparse
import sys
import time

from shoal._cli import _common
from shoal._observe.monitor import serving, status
from shoal._observe.records.runs import Run, find_run
from shoal._observe.records.state import Process, State
from shoal._util.words import printable, time_span

SUMMARY = "Show the phase of each of a run's workers, and its pools and queues."

_CLEAR_SCREEN = "\x1b[H\x1b[J"


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    _common.add_workers(parser)
    parser.add_argument("--watch", action="store_true", help="show it again every second, until the run ends")
    parser.add_argument("--all", action="store_true", help="give every worker a row, however many are alike")
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    found = find_run(arguments.run)
    while True:
        began = time.monotonic()
        state = found.status()
        chosen = _common.chosen_among(state.shown, arguments, found, must_exist=not arguments.watch)
        if arguments.json:
            workers = [_common.status_json(worker, found.host) for worker in chosen]
            about = {
                "run": found.id,
                "host": found.host,
                "condition": state.condition,
                "ending": state.ending,
            }
            _common.print_json(about | {"workers": workers, "notes": state.notes} | serving.as_json(state))
        else:
            fresh = _CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() else ""
            print(fresh + _text_of(found, state, chosen, arguments.all), flush=True)
        if not arguments.watch or state.condition in ("ended", "lost"):
            return
        _common.rest(1, began)


def _text_of(found: Run, state: State, workers: list[Process], every: bool) -> str:
    age = time_span(max(0, time.time() - state.time))
    condition = {
        "running": f"has been running for {time_span(time.time() - found.started)}",
        "ended": f"{state.ending}, {age} ago",
        "lost": f"was cut off with its agent. This is its last record, from {age} ago",
        "elsewhere": f"cannot be asked from here. This is its last record, from {age} ago",
    }[state.condition]
    heading = printable(f"Run {found.name} on {found.host} {condition}.")
    rows = status.table_of(state, workers, found.host, every=every)
    return "\n".join([heading, *rows, *serving.tables_of(state), *map(printable, state.notes)])
