"""`shoal ps`."""

import argparse
import os
import shlex
import time
from typing import Any

from shoal._cli import _common
from shoal._errors import Error
from shoal._observe.records.runs import Run, all_runs
from shoal._util.words import table, time_span

SUMMARY = "List this user's runs."

_RECENT = 5
_LONGEST_COMMAND = 50


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help=f"list every ended run, not only the last {_RECENT}"
    )
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    runs = all_runs()
    if not arguments.all:
        hidden = {found.id for found in [found for found in runs if not found.is_running][:-_RECENT]}
        runs = [found for found in runs if found.id not in hidden]
    records = [_record_of(found) for found in runs]
    if arguments.json:
        _common.print_json(records)
    elif records:
        print(table([("RUN", "NAME", "STATE", "AGE", "WORKERS", "PID", "COMMAND"), *map(_row_of, records)]))
    else:
        print("No runs.")


def _record_of(found: Run) -> dict[str, Any]:
    try:
        state = found.status()
        condition, workers = state.condition, state.current
    except Error:
        condition, workers = "unknown", []
    return {
        "run": found.id,
        "name": found.name,
        "condition": condition,
        "started": found.started,
        "workers": sum(condition != "running" or not worker.has_ended for worker in workers),
        "dead": sum(worker.phase == "dead" for worker in workers),
        "host": found.host,
        "pid": found.pid,
        "command": found.command,
        "folder": found.folder,
    }


def _row_of(record: dict[str, Any]) -> tuple[str, ...]:
    program, *words = record["command"] or [""]
    return (
        record["run"],
        "-" if record["name"] == record["run"] else record["name"],
        f"on {record['host']}" if record["condition"] == "elsewhere" else record["condition"],
        time_span(max(0, time.time() - record["started"])),
        f"{record['workers']}, {record['dead']} dead" if record["dead"] else str(record["workers"]),
        str(record["pid"]),
        shlex.join([os.path.basename(program), *words])[:_LONGEST_COMMAND],
    )
