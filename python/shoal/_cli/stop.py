"""`shoal stop`."""

import argparse

from shoal._cli import _common
from shoal._observe.records.runs import BadRun, find_run
from shoal._util.words import printable

SUMMARY = "End one run: SIGTERM to its driver, and SIGKILL after its grace period."


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="an id from `shoal ps`, its last characters, or a name")
    parser.add_argument("--force", action="store_true", help="kill it now, with no grace period")
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    found = find_run(arguments.run)
    was_running = found.is_running
    if not was_running and found.status().condition == "elsewhere":
        raise BadRun(f"run {found.id} is on {found.host}; stop it from there")
    found.stop(at_once=arguments.force)
    if arguments.json:
        _common.print_json({"run": found.id, "was_running": was_running})
    else:
        print(printable(f"Stopped run {found.id}." if was_running else f"Run {found.id} had already ended."))
