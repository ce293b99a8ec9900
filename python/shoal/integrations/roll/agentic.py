"""For `worker_cls` in ROLL's agentic pipeline."""

from roll.pipeline.agentic import agentic_actor_pg_worker, agentic_actor_worker

from ._infer import InferWorker
from ._trainer import SendsWeights

__all__ = ["ActorPGWorker", "ActorWorker", "InferWorker"]


class ActorWorker(SendsWeights, agentic_actor_worker.ActorWorker):  # type: ignore[misc]
    """In place of `actor_train`'s default."""


class ActorPGWorker(SendsWeights, agentic_actor_pg_worker.ActorWorker):  # type: ignore[misc]
    """In place of the worker that has `pg_variant`."""
