"""Tells whether a mesh has lost a worker, which no wait on a pool would show."""

from typing import Any

import shoal
from shoal.recipes.grpo._training.trainer import Trainer


def has_dead(mesh: shoal.Mesh[Any]) -> bool:
    return any(worker.phase == "dead" for worker in mesh.status())


def raise_if_dead(trainer: shoal.Mesh[Trainer]) -> None:
    """For any wait on the samplers, since one that is replaced may need the trainers for its weights."""
    for worker in trainer.status():
        if worker.phase == "dead":
            trainer[worker.rank].one(Trainer.trained)().result()  # any call raises the cause
