"""The first process of the driver's pod. It runs the command, passes signals on, and reaps orphans."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterator

from shoal import _core
from shoal._util import timeouts

from .this_pod import TERMINATED, ThisPod

_PASSED_ON = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ
_SET_CHILD_SUBREAPER = 36


def main(pod: ThisPod, command: list[str]) -> int:
    """After SIGTERM the code is always the same, so that a job that was cut short never counts as done."""
    if not pod.settings.runs_command(pod.failures, pod.disruptions):
        why = "was killed or failed" if pod.failures else "was ended, and the job has no --requeue"
        _core.report(f"the command is not run again, since the driver's pod before this one {why}.")
        return 1
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))  # where this is not process 1
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited := [*_PASSED_ON, signal.SIGCHLD])
    try:
        child = os.posix_spawnp(
            command[0], command, os.environ, setpgroup=0, setsigmask=[], setsigdef=_IGNORED_BY_PYTHON
        )
    except (OSError, ValueError) as error:
        _core.report(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}")
        return 127 if isinstance(error, FileNotFoundError) else 126

    is_ending = False
    while (code := dict(ended_children()).get(child)) is None:
        if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
            is_ending |= number == signal.SIGTERM
            os.kill(child, number)
    # The command may be a script that has died of SIGTERM, with the driver under it.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGTERM)
    _wait_for_the_rest(pod.settings.grace if is_ending else timeouts.JOB_CLEAN_UP)
    return TERMINATED if is_ending else code


def ended_children() -> Iterator[tuple[int, int]]:
    """Each one's id, and its code as a shell would give it."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            yield ended[0], 128 - code if code < 0 else code


def _wait_for_the_rest(seconds: float) -> None:
    """The kernel kills them when this process ends, and an agent may still be writing the run's record."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(ChildProcessError):
        while (left := deadline - time.monotonic()) > 0:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal.sigtimedwait([signal.SIGCHLD], left)
