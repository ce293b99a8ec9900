"""The Ray job that this driver is in."""

import json
import math
import os
from typing import Any

import ray

from shoal import _core
from shoal._errors import Error
from shoal._util import timeouts

from . import connection, on_node

# As in ray.dashboard.modules.job.common, which needs the dashboard's packages.
_SUPERVISOR, _NAMESPACE = "_ray_internal_job_actor_{}", "SUPERVISOR_ACTOR_RAY_NAMESPACE"


def extend_stop_wait(grace: float) -> None:
    """`ray job stop` sends SIGTERM to all that the job started, and SIGKILL a few seconds later.

    The job's supervisor, an actor, looks up how many only then, so it can still be told.
    """
    config = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
    if not (job := (config.get("metadata") or {}).get("job_submission_id")):
        return
    given = os.environ.get(on_node.STOP_WAIT, "")
    try:
        allowed = _ask(job, math.ceil(grace + timeouts.JOB_CLEAN_UP), given if given.isdecimal() else None)
    except (Error, ValueError, AttributeError, ray.exceptions.RayError) as error:
        _core.report(
            f"could not ask `ray job stop` to wait for the run's grace of {grace:g} s: {error}\n"
            f"  Set {on_node.STOP_WAIT} in the job's runtime environment."
        )
        return
    if allowed < grace:
        _core.report(
            f"after `ray job stop`, the run will not get its grace of {grace:g} s: "
            f"{on_node.STOP_WAIT} is {allowed}."
        )


def _ask(job: str, seconds: int, given: str | None) -> int:
    connection.join()
    try:
        supervisor: Any = ray.get_actor(_SUPERVISOR.format(job), namespace=_NAMESPACE)
        answer = supervisor.__ray_call__.remote(on_node.wait_at_stop, seconds, given)
        return int(ray.get(answer, timeout=timeouts.SCHEDULER_ANSWER))
    finally:
        connection.leave()
