"""What the commands share."""

import argparse
import json
import sys
import time
from collections.abc import Collection, Iterable

from shoal._observe.records.runs import BadRun, Run
from shoal._observe.records.state import Process, names
from shoal._util.words import first_few, printable

_STATUS_KEYS = ("mesh", "rank", "pid", "phase", "seconds", "detail", "thread_count", "resident_bytes")
_MOST_HOSTS = 4
_REST_TIMES = 2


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
    parser.add_argument("--host", metavar="NAME", help="only the workers on this host")


def add_command(parser: argparse.ArgumentParser) -> None:
    """From its first word on, flags are the command's own, even those that Shoal has too."""
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="as in: -- python train.py"
    )


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def chosen_among(
    workers: Collection[Process], arguments: argparse.Namespace, run: Run, *, must_exist: bool = True
) -> list[Process]:
    """By the options of `add_workers`."""
    chosen = [
        worker
        for worker in workers
        if arguments.mesh in (None, worker.mesh)
        and arguments.rank in (None, worker.rank)
        and arguments.host in (None, worker.host or run.host)
    ]
    if must_exist and workers and not chosen:
        as_started = sorted(workers, key=lambda worker: worker.id)
        hosts = first_few(list(dict.fromkeys(worker.host or run.host for worker in as_started)), _MOST_HOSTS)
        where = "" if arguments.host is None else f", on {', '.join(hosts)}"
        raise BadRun(f"run {run.id} has no such worker, only {names(as_started)}{where}")
    return chosen


def rest(seconds: float, began: float) -> None:
    """Between two looks at a run. Longer after one that took long, so that a large run's agent is spared."""
    time.sleep(max(seconds, _REST_TIMES * (time.monotonic() - began)))


def command_of(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.words
    if command := words[1:] if words[:1] == ["--"] else words:
        return command
    raise BadUsage(f"give a command, as in: shoal {arguments.command} -- python train.py")


def picked(record: object, keys: Iterable[str]) -> dict[str, object]:
    return {key: getattr(record, key) for key in keys}


def status_json(process: Process, drivers_host: str) -> dict[str, object]:
    return picked(process, _STATUS_KEYS) | {"host": process.host or drivers_host}


def say_incomplete(hosts: Collection[str]) -> None:
    if hosts:
        named = ", ".join(first_few(sorted(hosts), _MOST_HOSTS))
        text = (
            f"shoal: the records from {named} are incomplete, since Shoal there has not handed over the rest."
        )
        print(printable(text), file=sys.stderr)


def say_of_job(text: str) -> None:
    print(printable(f"shoal submit: {text}"), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)
