"""`shoal doctor`."""

import argparse
import shutil
import subprocess

from shoal._cli import _common
from shoal._diagnose import report
from shoal._diagnose.runs import find_run
from shoal._diagnose.state import State
from shoal._diagnose.verdict import verdict_of

SUMMARY = "Say what holds a run up, or how it ended."

_PY_SPY_SECONDS = 10


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    parser.add_argument(
        "--all", action="store_true", help="show every group of ranks, frame, thread and task"
    )
    parser.add_argument("--native", action="store_true", help="add the suspect's native stack, from py-spy")
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    found = find_run(arguments.run)
    state = found.examine()
    native = {"native": _native_stack(state)} if arguments.native else {}
    if arguments.json:
        _common.print_json(report.as_json(state) | native)
        return
    print(*report.lines(state, full=arguments.all), *native.values(), sep="\n")
    if state.condition == "elsewhere":
        print(report.printable(f"This is its last record. For stacks, run this on {found.host}."))


def _native_stack(state: State) -> str:
    verdict = verdict_of(state)
    candidates = [*verdict.suspects, *state.among(verdict.call.missing if verdict.call else ()), state.driver]
    program = shutil.which("py-spy")
    if state.condition != "running" or program is None:
        return "\nNative stacks need a running process, and py-spy on the PATH."
    process = next(one for one in candidates if one.pid and not one.has_ended)
    if process.host:
        return report.printable(
            f"\nFor its native stack, run on {process.host}: py-spy dump --native --pid {process.pid}"
        )
    command = [program, "dump", "--native", "--pid", str(process.pid)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PY_SPY_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"\npy-spy did not answer in {_PY_SPY_SECONDS} s."
    return report.printable(f"\npy-spy on {process.label}:\n{(done.stdout + done.stderr).rstrip()}")
