"""`shoal doctor`."""

import argparse
import functools
import shutil
import subprocess

from shoal import _core
from shoal._cli import _common
from shoal._observe.doctor import report
from shoal._observe.doctor.verdict import verdict_of
from shoal._observe.monitor import serving
from shoal._observe.records.runs import find_run
from shoal._observe.records.state import Process, Stack, State
from shoal._util import timeouts
from shoal._util.words import printable

SUMMARY = "Say what holds a run up, or how it ended."

_CALL_KEYS = ("id", "method", "stream", "failed", "behind", "finished", "missing")
_PROCESS_KEYS = ("id", "condition", "call", "method", "call_seconds", "waiting_for")


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    _common.add_workers(parser)
    parser.add_argument(
        "--all", action="store_true", help="show every group of ranks, frame, thread and task"
    )
    parser.add_argument("--native", action="store_true", help="add the suspect's native stack, from py-spy")
    _common.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    _core.without_collecting(lambda: _examine(arguments))  # a large run's state is all kept until the end


def _examine(arguments: argparse.Namespace) -> None:
    found = find_run(arguments.run)
    state = found.examine()
    chosen = _common.chosen_among(state.shown, arguments, found)
    native = {"native": _native_stack(state)} if arguments.native else {}
    if arguments.json:
        _common.print_json(_as_json(state, chosen, found.host) | native)
        return
    print(*report.lines(state, full=arguments.all, chosen=chosen), *native.values(), sep="\n")
    if state.condition == "elsewhere":
        print(printable(f"This is its last record. For stacks, run this on {found.host}."))


def _as_json(state: State, workers: list[Process], host: str) -> dict[str, object]:
    verdict = verdict_of(state)
    return {
        "run": state.run,
        "condition": state.condition,
        "verdict": {
            "kind": verdict.kind,
            "text": verdict.text,
            "suspects": [suspect.id for suspect in verdict.suspects],
            "call": verdict.call.id if verdict.call else None,
        },
        "calls": [_common.picked(call, _CALL_KEYS) for call in state.calls.values()],
        "driver": _process_json(state.driver, host),
        "workers": [_process_json(worker, host) for worker in workers],
        "notes": state.notes,
    } | serving.as_json(state)


def _process_json(process: Process, host: str) -> dict[str, object]:
    stacks = {"threads": _stacks_json(process.threads), "tasks": _stacks_json(process.tasks)}
    return _common.status_json(process, host) | _common.picked(process, _PROCESS_KEYS) | stacks


def _stacks_json(stacks: list[Stack]) -> list[object]:
    return list(map(_stack_json, stacks))


@functools.lru_cache(64)
def _stack_json(stack: Stack) -> object:
    return [_common.picked(frame, ("file", "line", "function")) for frame in stack]


def _native_stack(state: State) -> str:
    verdict = verdict_of(state)
    candidates = [*verdict.suspects, *state.among(verdict.call.missing if verdict.call else ()), state.driver]
    program = shutil.which("py-spy")
    if state.condition != "running" or program is None:
        return "\nNative stacks need a running process, and py-spy on the PATH."
    process = next(one for one in candidates if one.pid and not one.has_ended)
    if process.host:
        return printable(
            f"\nFor its native stack, run on {process.host}: py-spy dump --native --pid {process.pid}"
        )
    command = [program, "dump", "--native", "--pid", str(process.pid)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeouts.PY_SPY
        )
    except subprocess.TimeoutExpired:
        return f"\npy-spy did not answer in {timeouts.PY_SPY:g} s."
    return printable(f"\npy-spy on {process.label}:\n{(done.stdout + done.stderr).rstrip()}")
