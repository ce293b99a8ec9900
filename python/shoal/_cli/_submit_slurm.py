"""`shoal submit --engine slurm`."""

import argparse
import contextlib
import os
import re
import sys
import time

from shoal._cli import _common
from shoal._cli._common import BadUsage, say_of_job
from shoal._engines.slurm import batch

_WARNING_SECONDS = 60
_READ_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 10.0

_REASONS = {
    "Resources": "the nodes that it needs are busy",
    "Priority": "other jobs are ahead of it",
    "BeginTime": "its earliest start is still to come",
    "Dependency": "it waits for another job",
    "JobHeldUser": "it is held until `scontrol release`",
    "PartitionNodeLimit": "its partition does not allow that many nodes",
    "PartitionTimeLimit": "its partition does not allow that much time",
    "PartitionConfig": "it asks for more than its partition has",
}


def register(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--partition", metavar="P", help="the partition to queue in")
    add("--account", metavar="A", help="the account to charge")
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="any long option of sbatch, as in `--sbatch mem=64G` or `--sbatch=--exclusive`",
    )


def run(arguments: argparse.Namespace) -> int:
    options = _options(arguments)
    script = batch.script(options, _common.command_of(arguments), arguments.requeue)
    if arguments.dry_run:
        sys.stdout.buffer.write(os.fsencode(script))
        return 0
    job = batch.submit(options, script)
    if arguments.detach:
        print(job)
        return 0
    try:
        return _follow(job, batch.state_of(job).output if _has_own_output(arguments) else f"slurm-{job}.out")
    except (KeyboardInterrupt, BrokenPipeError):
        say_of_job(f"job {job} goes on. To cancel it: scancel {job}")
        raise


def _long(option: str) -> str:
    if not (found := re.fullmatch(r"(?s)(?:--)?([a-z][a-z-]+(?:=.*)?)", option)):
        raise BadUsage(f"--sbatch takes one long option, such as mem=64G or exclusive, not {option!r}")
    return f"--{found[1]}"


def _has_own_output(arguments: argparse.Namespace) -> bool:
    return any(_long(option).startswith("--output=") for option in arguments.sbatch)


def _default_output() -> str:
    """SLURM reads the folder's name as a pattern too."""
    if "\\" in (folder := os.getcwd()):
        raise BadUsage(
            "SLURM cannot write to a folder with a backslash in its name; give --sbatch output=FILE"
        )
    return os.path.join(folder.replace("%", "%%"), "slurm-%j.out")


def _options(arguments: argparse.Namespace) -> list[str]:
    values = {
        "job-name": arguments.name,
        "nodes": arguments.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": arguments.cpus_per_node,
        "gpus-per-node": arguments.gpus_per_node,
        "time": arguments.time,
        "partition": arguments.partition,
        "account": arguments.account,
        "output": None if _has_own_output(arguments) else _default_output(),
        "open-mode": "append",
    }
    options = [f"--{name}={value}" for name, value in values.items() if value is not None]
    options += ["--requeue", f"--signal=B:USR1@{_WARNING_SECONDS}"] if arguments.requeue else ["--no-requeue"]
    options += ["--no-kill", *map(_long, arguments.sbatch)]
    for option in options:
        if not option.isprintable():
            raise BadUsage(f"a batch script's option must be one line of text, which {option!r} is not")
        if option.startswith(("--array=", "--clusters=")) and not (arguments.detach or arguments.dry_run):
            raise BadUsage(f"a job with {option} cannot be followed; add --detach")
    return options


def _follow(job: str, path: str) -> int:
    say_of_job(f"submitted job {job}, whose output goes to {path}")
    shown, last_news, changed = 0, "", time.monotonic()
    while not (state := batch.state_of(job)).has_ended:
        if (news := _news(state)) != last_news:
            shown = _show(path, shown)
            say_of_job(f"job {job} {news}")
            last_news, changed = news, time.monotonic()
        # The controller is everyone's, so ask it less often the longer nothing changes.
        next_poll = time.monotonic() + min(0.25 + (time.monotonic() - changed) / 10, _LONGEST_POLL_SECONDS)
        while time.monotonic() < next_poll:
            shown = _show(path, shown)
            time.sleep(_READ_SECONDS)
    _show(path, shown)
    why = "" if state.reason in ("None", "NonZeroExitCode") else f" ({state.reason})"
    say_of_job(f"job {job} ended as {state.name}, with code {state.code}{why}")
    return state.code


def _news(state: batch.JobState) -> str:
    again = f" (restart {state.restarts})" if state.restarts else ""
    if state.name == "RUNNING":
        return f"is running on {state.nodes}{again}"
    if state.name == "UNKNOWN":
        return f"cannot be looked up just now: {state.reason}"
    if state.name != "PENDING" or state.reason == "None":
        return f"is {state.name.lower()}{again}"
    meaning = f"{_REASONS[state.reason]} ({state.reason})" if state.reason in _REASONS else state.reason
    return f"is pending{again}: {meaning}"


def _show(path: str, shown: int) -> int:
    """Opens it anew each time, which is when NFS looks for another host's writes."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(shown if shown <= os.fstat(file.fileno()).st_size else 0)
        while data := file.read(2**20):
            sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return file.tell()
    return shown
