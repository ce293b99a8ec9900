"""AReaL's roles as meshes, and its RL trainer with weights on Shoal. Importing this module imports AReaL."""

from typing import TYPE_CHECKING, Any

from .._interface import require

# Before the imports, which another release may not have.
require(
    "AReaL",
    {
        "areal.api:Scheduler.create_workers": ["job"],
        "areal.api:Scheduler.get_workers": ["role", "timeout"],
        "areal.api:Scheduler.delete_workers": ["role", "reverse_order"],
        "areal.api:Scheduler.fork_workers": ["role", "target_role", "command"],
        "areal.api:Scheduler.set_worker_env": ["worker_id", "env"],
        "areal.api:Scheduler.create_engine": ["worker_id", "engine", "engine_name"],
        "areal.api:Scheduler.call_engine": ["worker_id", "method", "engine_name"],
        "areal.api:Scheduler.async_call_engine": ["worker_id", "method", "engine_name"],
        "areal.infra:RemoteInfEngine._shutdown_one_server": ["server_info"],
        "areal.infra.data_service:DataController._WORKERS_READY_TIMEOUT": [],
        "areal.infra.rpc.rtensor:set_backend": ["backend"],
        "areal.infra.rpc.rtensor:HttpRTensorBackend.fetch": ["shards"],
        "areal.infra.rpc.rtensor:HttpRTensorBackend.delete": ["node_addr", "shard_ids"],
        "areal.infra.rpc.rtensor:RTensor.remotize": ["obj", "node_addr"],
    },
)

from ._scheduler import ShoalScheduler  # noqa: E402

if TYPE_CHECKING:
    from ._trainer import ShoalPPOTrainer

__all__ = ["ShoalPPOTrainer", "ShoalScheduler"]


def __getattr__(name: str) -> Any:
    """Workers import this module too, and have no use for the trainer's logging services."""
    if name != "ShoalPPOTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._trainer import ShoalPPOTrainer

    return ShoalPPOTrainer
