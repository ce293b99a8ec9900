"""Which engine a run uses."""

import importlib.util
import os
import sys
from collections.abc import Sequence

from .. import _core
from .._errors import Error
from .engine import Engine
from .fleet import Fleet

NAMES = ("auto", "local", "ray", "slurm")


def noticed() -> str:
    """Ray goes first, since a Ray cluster is often started inside a SLURM allocation."""
    if "SHOAL_RUN" in os.environ:  # inside a worker, whose allocation is its own driver's
        return "local"
    ray = sys.modules.get("ray")
    in_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if os.environ.get("RAY_ADDRESS") or in_ray_job or getattr(ray, "is_initialized", bool)():
        return "ray"
    return "slurm" if os.environ.get("SLURM_JOB_ID") and os.environ.get("SLURM_JOB_NODELIST") else "local"


def start_engine(name: str, fleet: Fleet, srun: Sequence[str]) -> Engine:
    """Says which it chose, unless that is this machine."""
    engine: Engine
    name = noticed() if name == "auto" else name
    if name == "local":
        return Engine(fleet)
    if name == "ray":
        if importlib.util.find_spec("ray") is None:
            raise Error("Ray is not installed. Install it, or call shoal.start(engine='local').")
        from .ray.engine import RayEngine

        engine = RayEngine(fleet)
    else:
        from .slurm.engine import SlurmEngine

        engine = SlurmEngine(fleet, srun)
    _core.report(f"running on {engine.describe()}.")
    return engine
