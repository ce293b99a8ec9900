"""`shoal status`."""

import argparse
import sys
import time

from shoal._cli import _common
from shoal._observe.monitor import serving
from shoal._observe.records.runs import Run, find_run
from shoal._observe.records.state import Process, State, names
from shoal._util.words import printable, table, time_span

SUMMARY = "Show the phase of each of a run's workers, and its pools and queues."

_CLEAR_SCREEN = "\x1b[H\x1b[J"
_MOST_SINGLE_ROWS = 16


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    parser.add_argument("--watch", action="store_true", help="show it again every second, until the run ends")
    parser.add_argument("--all", action="store_true", help="give every worker a row, however many are alike")
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    found = find_run(arguments.run)
    while True:
        state = found.status()
        if arguments.json:
            workers = [_common.status_json(worker, found.host) for worker in state.shown]
            about = {
                "run": found.id,
                "host": found.host,
                "condition": state.condition,
                "ending": state.ending,
            }
            _common.print_json(about | {"workers": workers, "notes": state.notes} | serving.as_json(state))
        else:
            fresh = _CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() else ""
            print(fresh + _text_of(found, state, arguments.all), flush=True)
        if not arguments.watch or state.condition in ("ended", "lost"):
            return
        time.sleep(1)


def _text_of(found: Run, state: State, every: bool) -> str:
    age = time_span(max(0, time.time() - state.time))
    condition = {
        "running": f"has been running for {time_span(time.time() - found.started)}",
        "ended": f"{state.ending}, {age} ago",
        "lost": f"was cut off with its agent. This is its last record, from {age} ago",
        "elsewhere": f"cannot be asked from here. This is its last record, from {age} ago",
    }[state.condition]
    every = every or len(state.current) <= _MOST_SINGLE_ROWS
    groups: dict[object, list[Process]] = {}
    for worker in state.shown:
        alike = (worker.mesh, worker.phase, worker.method if worker.phase == "running" else worker.detail)
        groups.setdefault(worker.id if every else alike, []).append(worker)
    rows = [("WORKER", "PID", "PHASE", "FOR", "THREADS", "MEMORY", "DETAIL"), *map(_row_of, groups.values())]
    if any(worker.host for worker in state.shown):
        hosts = ["HOST", *(_hosts_of(group, found.host) for group in groups.values())]
        rows = [(row[0], host, *row[1:]) for row, host in zip(rows, hosts, strict=True)]
    heading = printable(f"Run {found.name} on {found.host} {condition}.")
    return "\n".join([heading, table(rows), *serving.tables_of(state), *map(printable, state.notes)])


def _hosts_of(group: list[Process], drivers: str) -> str:
    hosts = {(worker.host or drivers) + " (silent)" * worker.is_silent for worker in group}
    return hosts.pop() if len(hosts) == 1 else f"{len(hosts)} hosts"


def _row_of(group: list[Process]) -> tuple[str, ...]:
    """Of several workers, the longest time and the most threads and memory."""
    first = group[0]
    threads = max(worker.thread_count for worker in group)
    return (
        names(group),
        str(first.pid) if first.pid and len(group) == 1 else "-",
        first.phase,
        time_span(max(worker.seconds for worker in group)),
        str(threads or "-"),
        f"{max(worker.resident_bytes for worker in group) / 2**20:,.0f} MiB" if threads else "-",
        first.detail.partition("\n")[0],
    )
