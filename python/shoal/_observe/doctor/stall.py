"""The report that the agent has printed, by a process of its own, when a run makes no progress."""

import contextlib
import os
import sys
from typing import TypedDict

from shoal._errors import Error
from shoal._util.words import printable, time_span

from ..records import run_folder
from ..records.runs import BadRun, Run, read_record
from . import report
from .verdict import verdict_of

STALL_FILE = "stall.json"


class SavedStall(TypedDict):
    call: int | None
    text: str
    suspects: list[int]


def print_report(folder: str) -> None:
    try:
        run = Run.at(folder)
        state = run.examine()
    except Error as error:
        sys.exit(printable(f"shoal: this run has stalled, and no report can be made: {error}"))
    is_at_prompt = run.interactive and not state.calls and state.driver.condition.startswith("blocked")
    if state.condition != "running" or is_at_prompt:
        return
    verdict = verdict_of(state)
    record = SavedStall(
        call=verdict.call.id if verdict.call else None,
        text=verdict.text,
        suspects=[one.id for one in verdict.suspects],
    )
    # In an asynchronous loop one worker may wait for long while the rest get on, so the agent keeps asking.
    if (state.pools or state.queues) and (verdict.kind == "progressing" or _was_reported(folder, record)):
        return
    with contextlib.suppress(OSError):  # for the dashboard, which takes no stacks itself
        run_folder.write(folder, STALL_FILE, {"format": run_folder.FORMAT, **record})
    heading = f"shoal: no progress for {time_span(run.stall_after or 0)} (stall_after). Nothing was stopped."
    footer = f"To look again: shoal doctor {run.id}"
    sys.stderr.write("\n".join([heading, *report.lines(state), footer, ""]))


def _was_reported(folder: str, stall: SavedStall) -> bool:
    try:
        last = read_record(os.path.join(folder, STALL_FILE), SavedStall)
    except BadRun:
        return False
    return bool(last["call"] == stall["call"] and last["suspects"] == stall["suspects"])
