"""For `worker_cls` in ROLL's RLVR pipelines."""

from roll.pipeline.rlvr import actor_pg_worker, actor_worker

from ._infer import InferWorker
from ._trainer import SendsWeights

__all__ = ["ActorPGWorker", "ActorWorker", "InferWorker"]


class ActorWorker(SendsWeights, actor_worker.ActorWorker):  # type: ignore[misc]
    """In place of `actor_train`'s default."""


class ActorPGWorker(SendsWeights, actor_pg_worker.ActorPGWorker):  # type: ignore[misc]
    """In place of the worker that has `pg_variant`."""
