"""The first process of every other pod. It keeps a host daemon going for each run in the job's Secret."""

import contextlib
import os
import signal
import time

from shoal import _core
from shoal._util import timeouts

from ..hosts.registry import daemon_command
from .api import Api
from .driver_pod import ended_children
from .join_configs import JoinConfigs
from .pods import INDEX, JOB_LABEL, Patience, Pod
from .this_pod import TERMINATED, ThisPod
from .watch import Watch


def main(pod: ThisPod) -> int:
    """At SIGTERM its workers go on, since the whole job may be ending and the driver needs them to save."""
    daemons: dict[int, str] = {}  # their runs, by process
    is_ending, code = False, TERMINATED

    def end(*_: object) -> None:
        nonlocal is_ending
        is_ending = True
        if not daemons:
            raise SystemExit(TERMINATED)

    signal.signal(signal.SIGTERM, end)
    api = Api.in_pod(pod.namespace)
    configs, patience = JoinConfigs(api, pod), Patience(pod.settings.pending_timeout)
    watch = Watch(api, "pods", labelSelector=f"{JOB_LABEL}={pod.settings.job},{INDEX} in (0,{pod.number})")
    tries: dict[str, tuple[int, float]] = {}  # by run: the failures, and the time for the next
    reported: set[int] = set()
    while daemons or not is_ending:
        for run, join_config in configs.by_run().items():
            if not (is_ending or run in daemons.values()) and time.monotonic() >= tries.get(run, (0, 0))[1]:
                daemons[_start_daemon(pod.name, join_config)] = run
        for process in daemons if is_ending else ():  # each time, since one that is starting misses it
            os.kill(process, signal.SIGTERM)
        time.sleep(timeouts.POD_LOOK)
        for process, _ in ended_children():
            if run := daemons.pop(process, ""):
                failures = tries.get(run, (0, 0))[0] + 1
                tries[run] = failures, time.monotonic() + min(2 ** (failures - 1), timeouts.API_RETRY)
        # It waits on, since an exit would fail a job that may be doing well without it.
        if (trouble := configs.trouble) and trouble.status not in reported and not is_ending:
            _core.report(f"still trying to read the job's Secret: {trouble}")
            reported.add(trouble.status)
        pods = list(map(Pod, watch.objects()))
        # Process 1 never gets a SIGTERM that comes before its handler, as it does after a short command.
        is_ending |= any(one.fate for one in pods if one.name == pod.name)
        # The Job learns of the command's end late, or never, if a sidecar outlasts it. 0 is not replaced.
        if not is_ending and any(one.is_final for one in pods if one.index == 0):
            is_ending, code = True, 0
        # Or the hosts would hold their GPUs for as long as the driver's pod finds no place.
        if verdict := patience.verdict(one for one in pods if one.index == 0):
            _core.report(f"ending the job, which has no driver: {verdict}.")
            return 1
    return code


def _start_daemon(name: str, join_config: bytes) -> int:
    command, (reading, writing) = daemon_command(name), os.pipe()
    process = os.posix_spawn(
        command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, reading, 0)]
    )
    os.close(reading)
    with contextlib.suppress(BrokenPipeError), open(writing, "wb") as pipe:
        pipe.write(join_config)
    return process
