"""Makes a worker a part of its driver's Ray job, as far as verl can tell.

verl's workers find the rollout's servers and TransferQueue by their Ray names, and ask Ray for their job,
node and GPU.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray._private.runtime_env.setup_hook import load_and_execute_setup_hook

import shoal
from shoal._engines.ray.connection import process_kept


@dataclass(frozen=True)
class Membership:
    """Joins as it is unpickled, since Ray's handles in the arguments after it need the connection."""

    address: str
    namespace: str
    job: str
    runtime_env: dict[str, Any]
    node_address: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _join, astuple(self)


def memberships(bundles: Sequence[tuple[Any, int]]) -> list[Membership]:
    """For a worker in each of these."""
    context = ray.get_runtime_context()
    # Only the hook's name is under this key. The hook itself is found by a variable.
    runtime_env = {key: one for key, one in context.runtime_env.items() if key != "worker_process_setup_hook"}
    job = context.gcs_address, context.namespace, context.get_job_id(), runtime_env
    on_node = {node["NodeID"]: Membership(*job, node["NodeManagerAddress"]) for node in ray.nodes()}
    nodes = {group: ray.util.placement_group_table(group)["bundles_to_node_id"] for group in dict(bundles)}
    return [on_node[nodes[group][index]] for group, index in bundles]


def _join(address: str, namespace: str, job: str, runtime_env: dict[str, Any], node_address: str) -> None:
    with process_kept():
        ray.init(
            address,
            namespace=namespace,
            runtime_env=runtime_env,
            log_to_driver=False,
            logging_level=logging.WARNING,
            _node_ip_address=node_address,
        )
    # To Ray this is a driver, with a job of its own and no GPU. verl names sockets after the job.
    context, gpus = ray.get_runtime_context(), shoal.context().gpus
    held = context.get_accelerator_ids()
    vars(context).update(get_job_id=lambda: job, get_accelerator_ids=lambda: {**held, "GPU": list(gpus)})
    hook = runtime_env.get("env_vars", {}).get(WORKER_PROCESS_SETUP_HOOK_ENV_VAR)
    if hook and (failure := load_and_execute_setup_hook(hook)):
        raise shoal.Error(failure)
