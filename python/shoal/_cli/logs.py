"""`shoal logs`."""

import argparse
import time
from collections import deque

from shoal import _core
from shoal._cli import _common
from shoal._observe.records.logs import Line, Log
from shoal._observe.records.runs import find_run

SUMMARY = "Print what a run's workers wrote, in the order of time."


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    _common.add_workers(parser)
    parser.add_argument("--stderr", action="store_true", help="only what went to stderr")
    parser.add_argument("--tail", type=_count, metavar="N", help="only the last N lines")
    parser.add_argument("--follow", "-f", action="store_true", help="go on printing until the run ends")
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    found = find_run(arguments.run)
    logs: dict[int, Log] = {}
    tail = arguments.tail
    incomplete: set[str] = set()
    while True:
        began = time.monotonic()
        state = found.status()
        is_last = not arguments.follow or state.condition in ("ended", "lost")
        for worker in _common.chosen_among(
            state.workers.values(), arguments, found, must_exist=is_last and not logs
        ):
            if worker.id not in logs:
                logs[worker.id] = Log(found.folder, worker)
        workers = state.among(logs)
        passed_over = found.fetch(".log", workers)
        said, incomplete = incomplete, found.incomplete_hosts(workers, passed_over)
        _common.say_incomplete(incomplete - said)
        lines: list[Line] = []
        for log in logs.values():  # for a tail, no more than one worker's are held whole
            if log.worker.host in passed_over.unsettled and not is_last:
                continue
            lines += deque(
                (one for one in log.read() if one.stream == "stderr" or not arguments.stderr), tail
            )
        lines.sort(key=lambda line: line.time)
        for line in lines if tail is None else lines[max(0, len(lines) - tail) :]:
            _print(line, arguments.json)
        if is_last:
            return
        tail = None
        print(end="", flush=True)
        _common.rest(0.25, began)


def _print(line: Line, as_json: bool) -> None:
    if as_json:
        where = _common.picked(line.worker, ("mesh", "rank", "pid")) | {"stream": line.stream}
        _common.print_json({"time": line.time, **where, "text": line.text.decode(errors="backslashreplace")})
    else:
        print(_core.printable(f"{line.worker.label} | ".encode(errors="backslashreplace") + line.text))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of lines, not {text!r}")
    return int(text)
