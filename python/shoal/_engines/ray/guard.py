"""Runs a host daemon apart from the Ray actor that started it, for as long as the node is Ray's.

Ray kills an actor's children with it: when memory is short, and as soon as a driver has gone. A daemon ends
with its driver anyway, and must have the time to clean up. This holds stdout open until then.
"""

import contextlib
import os
import signal
import subprocess
import sys

_POLL_SECONDS = 0.25


def main(*command: str) -> None:
    raylet = int(os.environ.pop("RAY_RAYLET_PID"))
    if os.fork():
        os._exit(0)
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: None)  # as the host daemon does
    _reset_inherited(raylet)
    daemon = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while daemon.poll() is None:
        if not _is_running(raylet):
            daemon.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            daemon.wait(_POLL_SECONDS)
    if code := daemon.returncode:
        sys.exit(f"(killed by signal {-code})" if code < 0 else f"(exit code {code})")


def _reset_inherited(raylet: int) -> None:
    """Ray's workers block SIGINT, yield the CPU, and are the first to be killed for memory."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with contextlib.suppress(OSError):  # it takes privilege
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, raylet))
    with (
        contextlib.suppress(OSError),
        open(f"/proc/{raylet}/oom_score_adj") as theirs,
        open("/proc/self/oom_score_adj", "w") as ours,
    ):
        ours.write(theirs.read())


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
