"""What the commands share."""

import argparse
import json

from shoal._diagnose.state import Process


class BadUsage(Exception):
    """A command cannot be done as it was given. The message is one line, for the user."""


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        nargs="?",
        metavar="RUN",
        help="an id from `shoal ps`, its last characters, a name or a folder "
        "(default: the one running, or the latest)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mesh", metavar="NAME", help="only this mesh")
    parser.add_argument("--rank", type=int, metavar="N", help="only this rank")


def is_chosen(worker: Process, arguments: argparse.Namespace) -> bool:
    return arguments.mesh in (None, worker.mesh) and arguments.rank in (None, worker.rank)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)
