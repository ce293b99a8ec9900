"""Gives a run its grace at the job's time limit, where SLURM would not."""

import math
import os
import re
import shutil
import signal
import threading

from shoal import _core
from shoal._util import timeouts

from . import control
from .batch import WARNING_VARIABLE
from .job import is_in_step
from .notation import seconds_in

_LOOK_SECONDS = 300.0  # a limit can be changed, but the controller is everyone's
_RETRY_SECONDS = 0.1


def watch(grace: float, ended: threading.Event) -> None:
    """On a thread, so that a slow controller does not hold up the start."""
    if shutil.which("scontrol"):  # which a container may lack
        threading.Thread(target=_watch, args=(grace, ended), name="shoal-time-limit", daemon=True).start()


def _watch(grace: float, ended: threading.Event) -> None:
    """Returns when it has given notice, or knows that none is needed, or the run has ended."""
    job = os.environ["SLURM_JOB_ID"]
    record = control.record_of(job)
    if control.field(record, "JobState") != "RUNNING":
        return
    allowed, cause = _time_after_sigterm(record)
    if allowed < grace:
        _core.report(f"if SLURM cancels this job, the run will not get its grace of {grace:g} s: {cause}")
    # A job can be queued again only before its limit, so then KillWait is of no use.
    warning = os.environ.get(WARNING_VARIABLE)
    if (allowed >= grace and not warning) or not _wait_for_limit(job, record, grace, ended):
        return
    _core.report(f"SLURM job {job} is about to reach its time limit.")
    # Without a handler SIGTERM would only end the run sooner. One that has just started has none yet.
    while not callable(signal.getsignal(signal.SIGTERM)):
        if ended.wait(_RETRY_SECONDS):
            return
    if warning:
        control.ask("scancel", "--batch", f"--signal={warning}", control.full_id(job))
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def _time_after_sigterm(record: str) -> tuple[float, str]:
    """Until SIGKILL, and why."""
    if control.field(record, "BatchFlag") != "0" and "SLURMD_NODENAME" in os.environ:
        advice = "End the batch script with `exec python ...`, or use `shoal submit`."
        if is_in_step(os.environ):
            return 0, f"srun kills its tasks at SIGTERM. {advice}"
        if (shell := int(os.environ.get("SLURM_TASK_PID", os.getpid()))) != os.getpid() and _dies(shell):
            return 0, f"SIGTERM ends the batch script, and SLURM then kills the rest. {advice}"
    wait = control.setting("KillWait")
    return int(wait) if wait else math.inf, f"the cluster's KillWait is {wait} s."


def _dies(pid: int) -> bool:
    """Of SIGTERM."""
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            masks = re.findall(rb"(?m)^Sig(?:Blk|Ign|Cgt):\s*(\w+)", status.read())
    except OSError:  # a container hides it
        return False
    return not any(int(mask, 16) >> signal.SIGTERM - 1 & 1 for mask in masks)


def _wait_for_limit(job: str, record: str, grace: float, ended: threading.Event) -> bool:
    """Until only the grace is left, or half of a job that is too short for that. False if the run ends."""
    overtime = _overtime(control.field(record, "Partition"))
    while True:
        limit = seconds_in(control.field(record, "TimeLimit"))
        due = math.inf
        if limit < math.inf:
            lead = min(grace + timeouts.JOB_CLEAN_UP, limit / 2)
            due = limit + overtime - lead - seconds_in(control.field(record, "RunTime"))
        if ended.wait(max(0, min(due, _LOOK_SECONDS))):
            return False
        if due <= 0:
            return True
        record = control.record_of(job)


def _overtime(partition: str) -> float:
    """For how long SLURM lets a job run past its limit."""
    minutes = control.field(control.ask("scontrol", "show", "partition", partition), "OverTimeLimit")
    if minutes in ("", "NONE"):
        minutes = control.setting("OverTimeLimit") or "0"
    return int(minutes) * 60 if minutes.isdecimal() else math.inf
