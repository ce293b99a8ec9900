"""The report that the agent has printed, by a process of its own, when a run makes no progress."""

import contextlib
import sys
from typing import TypedDict

from shoal._errors import Error
from shoal._util.words import printable, time_span

from ..records import run_folder
from ..records.runs import Run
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
    suspects = [suspect.id for suspect in verdict.suspects]
    with contextlib.suppress(OSError):  # for the dashboard, which takes no stacks itself
        record = {"call": verdict.call and verdict.call.id, "text": verdict.text, "suspects": suspects}
        run_folder.write(folder, STALL_FILE, {"format": run_folder.FORMAT} | record)
    heading = f"shoal: no progress for {time_span(run.stall_after or 0)} (stall_after). Nothing was stopped."
    footer = f"To look again: shoal doctor {run.id}"
    sys.stderr.write("\n".join([heading, *report.lines(state), footer, ""]))
