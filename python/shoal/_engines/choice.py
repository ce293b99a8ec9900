"""Which engine a run uses."""

import importlib.util
import os
import sys
from collections.abc import Sequence

from shoal import _core
from shoal._errors import Error

from .engine import Engine
from .hosts.registry import HostRegistry
from .kubernetes import this_pod

NAMES = ("auto", "local", "kubernetes", "ray", "slurm")


def noticed() -> str:
    """Ray goes first, since a Ray cluster is often started inside a SLURM allocation."""
    if "SHOAL_RUN" in os.environ:  # inside a worker, whose allocation is its own driver's
        return "local"
    ray = sys.modules.get("ray")
    if os.environ.get("RAY_ADDRESS") or _is_in_ray_job() or getattr(ray, "is_initialized", bool)():
        return "ray"
    if this_pod.is_drivers():
        return "kubernetes"
    return "slurm" if os.environ.get("SLURM_JOB_ID") and os.environ.get("SLURM_JOB_NODELIST") else "local"


def start_engine(name: str, registry: HostRegistry, srun: Sequence[str]) -> Engine:
    """Says which it chose, unless that is this machine."""
    name = noticed() if name == "auto" else name
    engine = _engine(name, registry, srun)
    try:
        if name != "local":
            _core.report(f"running on {engine.describe()}.")
        if "SHOAL_RUN" not in os.environ:
            _secure_grace(name, registry)
    except BaseException:
        engine.close()
        raise
    return engine


def _engine(name: str, registry: HostRegistry, srun: Sequence[str]) -> Engine:
    if name == "local":
        return Engine(registry)
    if name == "ray":
        if importlib.util.find_spec("ray") is None:
            raise Error("Ray is not installed. Install it, or call shoal.start(engine='local').")
        from .ray.engine import RayEngine

        return RayEngine(registry)
    if name == "kubernetes":
        from .kubernetes.engine import KubernetesEngine

        return KubernetesEngine(registry)
    from .slurm.engine import SlurmEngine

    return SlurmEngine(registry, srun)


def _secure_grace(name: str, registry: HostRegistry) -> None:
    """Whatever the engine, since it is the job around the driver that ends it."""
    if _is_in_ray_job() and importlib.util.find_spec("ray"):
        from .ray import job

        job.extend_stop_wait(registry.grace)
    if name == "slurm" or {"SLURM_JOB_ID", "SLURMD_NODENAME"} <= os.environ.keys():
        from .slurm import time_limit

        time_limit.watch(registry.grace, registry.closed)


def _is_in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
