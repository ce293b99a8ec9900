"""Reads what Ray's logs on this host say of a worker's end.

`ray.kill` ends a worker as `os._exit(1)` does, and Ray sends SIGKILL too, so the status alone cannot tell a
fault. The raylet's log can, even when the driver has already taken Ray's servers down with it.
"""

import glob
import os
import re
import time
from typing import Literal, NamedTuple

from shoal._util import timeouts

from . import processes

Cause = Literal["ray", "constructor", "memory", "itself", "unexpected", "unknown"]

_TAIL_BYTES = 1 << 20
_ORDERS = (
    "Received KillLocalActor",
    "Killing leased worker",
    "leased worker is killed",
    "Force exiting worker",
)
_DISCONNECT = re.compile(r"Disconnecting \w+, graceful=(\w+), disconnect_type=(\d)")
_CAUSES: dict[str, Cause] = {"1": "ray", "2": "constructor", "3": "ray", "4": "memory"}  # WorkerExitType
_CRASH = re.compile(r"^(\*\*\* SIG\w+ received at|\*\*\* StackTrace Information|Fatal Python error: )", re.M)
_MARKER = re.compile(r":(job_id|actor_name|task_name|task_attempt_\w+|info_message):")


class Stderr(NamedTuple):
    lines: list[str]  # the job's own
    crash: str
    quiet_seconds: float


def cause_of_end(logs: str, ray_id: str, raylet: int) -> Cause:
    deadline, pause = time.monotonic() + timeouts.WATCH_RAY_LOG, 0.005
    while True:
        has_raylet = processes.is_alive(raylet)
        text = "".join(map(_tail, glob.glob(os.path.join(glob.escape(logs), "raylet*.out"))))
        if cause := _cause_in(text, ray_id, raylet):
            return cause
        if not has_raylet:
            return "ray"
        if f" I {raylet} " not in text:  # its log is quietened, or goes elsewhere
            return "unknown"
        if time.monotonic() > deadline:  # a fork of the worker keeps its connection open
            return "unexpected"
        time.sleep(pause := pause * 2)


def _cause_in(text: str, ray_id: str, raylet: int) -> Cause | None:
    worker, source = f" worker_id={ray_id}", f" {raylet} {raylet}] "
    for line in text.splitlines():
        if source in line and "Raylet graceful shutdown triggered" in line:
            return "ray"
        if worker not in line:
            continue
        if any(order in line for order in _ORDERS):
            return "ray"
        if found := _DISCONNECT.search(line):
            return _CAUSES.get(found[2], "itself" if found[1] == "true" else "unexpected")
    return None


def got_sigterm(logs: str, ray_id: str, pid: int) -> bool:
    """Ray's handler turns that signal into an ordinary exit."""
    return "receives a SIGTERM" in _tail(os.path.join(logs, f"python-core-worker-{ray_id}_{pid}.log"))


def stderr_in(path: str) -> Stderr:
    text = _tail(path)
    end = found.start() if (found := _CRASH.search(text)) else len(text)
    lines = [line[:300] for line in text[:end].splitlines()[-100:] if line and not _MARKER.match(line)]
    return Stderr(lines, text[end:], max(0, time.time() - os.path.getmtime(path)) if text else 0)


def _tail(path: str) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
