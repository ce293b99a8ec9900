"""Starts a job's hub."""

import glob
import json
import os
import socket
import subprocess
import sys
from typing import Any

from shoal._errors import Error
from shoal._runtime import PACKAGE

from . import hub_address

_PROGRAM = "import runpy, sys; runpy.run_path(sys.argv[1])['load']('hub').main()"


def start_hub(*, has_console: bool, **job: Any) -> str:
    """Returns the run's folder. The hub is nobody's child, and gets none of the job's signals."""
    hub = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM, os.path.join(PACKAGE, "_apps", "watch", "launch.py")],
        input=json.dumps(job | {"has_console": has_console}).encode(),
        stdout=subprocess.PIPE,
        stderr=None if has_console else subprocess.DEVNULL,
        start_new_session=True,
    )
    answer = json.loads(hub.stdout or '{"error": "the watch did not start"}')
    if "error" in answer:
        raise Error(answer["error"])
    return str(answer["folder"])


def beside_worker() -> hub_address.HubAddress:
    import ray

    job_id, address = ray.get_runtime_context().get_job_id(), ray.util.get_node_ip_address()
    job = next(job for job in ray._private.state.jobs() if job["JobID"] == job_id)
    is_here = job["DriverIPAddress"] == address and _is_driver(job["DriverPid"], job_id)
    folder = start_hub(
        has_console=False,
        name=f"ray-job-{job_id}",
        command=job["Entrypoint"].split(),
        pid=job["DriverPid"],
        driver_host="" if is_here else job["DriverIPAddress"],
    )
    run = os.path.basename(folder)
    print(f"shoal: watching this job. On {socket.gethostname()}, try: shoal doctor {run}", file=sys.stderr)
    return hub_address.read(folder).narrowed(address)


def _is_driver(pid: int, job_id: str) -> bool:
    """By its open log, since in another container the same number names a stranger."""
    files = map(os.path.realpath, glob.glob(f"/proc/{pid}/fd/*"))
    return any(f"python-core-driver-{job_id}" in file for file in files)
