"""Questions to SLURM's controller. Each answer is empty if it gives none."""

import functools
import os
import re
import subprocess

from shoal import _core
from shoal._util import timeouts


def ask(*command: str) -> str:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SCANCEL_")}
    try:
        done = subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeouts.SCHEDULER_ANSWER,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        _core.report(f"could not run {command[0]}: {error}")
        return ""
    return os.fsdecode(done.stdout)


def record_of(job: str) -> str:
    """SLURM adds those of an array's other tasks, and of a heterogeneous job's other components."""
    records = re.split(r"(?m)^(?=JobId=)", ask("scontrol", "--details", "show", "job", job))
    return next((record for record in records if record.startswith(f"JobId={job} ")), "")


def field(record: str, name: str) -> str:
    """The first line is passed over, since the job's name there may be any text."""
    found = re.search(rf" {name}=(\S+)", record.partition("\n")[2])
    return found[1] if found else ""


def setting(name: str) -> str:
    """Of the cluster, without its unit."""
    found = re.search(rf"(?m)^{name} += (\S+)", _configuration())
    return found[1] if found else ""


def full_id(job: str) -> str:
    """An array's last task has the array's own id, which to scancel means all of its tasks."""
    array = [os.environ.get(f"SLURM_ARRAY_{kind}_ID", "") for kind in ("JOB", "TASK")]
    return "_".join(array) if all(array) else job


@functools.cache
def _configuration() -> str:
    return ask("scontrol", "show", "config")
