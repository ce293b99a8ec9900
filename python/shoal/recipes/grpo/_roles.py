"""Where each of the recipe's meshes runs."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import shoal
from shoal.recipes import BadInput
from shoal.recipes.grpo._data.tasks import Task
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.reward import Reward
from shoal.recipes.grpo._rewards.reward_pool import RewardPool
from shoal.recipes.grpo._sampling.sampler_mesh import spawn_samplers
from shoal.recipes.grpo._sampling.samplers import Samplers
from shoal.recipes.grpo._training.reference import Reference
from shoal.recipes.grpo._training.trainer import Trainer

# For torch on CPUs. The user's own values win.
_TUNING = {
    # Idle threads soon sleep, instead of spinning against the next role.
    "GOMP_SPINCOUNT": "10000",
    # Huge pages: large temporaries otherwise cost a page fault every 4 KiB.
    "THP_MEM_ALLOC_ENABLE": "1",
    # glibc keeps a layer's temporaries for the next, instead of having the kernel clear them again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


@dataclass(frozen=True)
class Roles:
    samplers: Samplers
    rewards: RewardPool
    reference: shoal.Mesh[Reference] | None
    trainer: shoal.Mesh[Trainer]
    teacher: shoal.Mesh[Reference] | None


@contextlib.contextmanager
def plain_bad_input() -> Iterator[None]:
    """A worker's `BadInput` is about the user's files, and needs no word on where it was raised."""
    try:
        yield
    except BadInput as error:
        raise BadInput(str(error)) from None


def spawn_roles(
    cluster: shoal.Cluster, start: Pretrained, teacher: Pretrained | None, task: Task, options: Options
) -> Roles:
    meshes = spawn_meshes(cluster, start, teacher, task, options)
    trainer = meshes["trainer"]
    samplers, rewards = Samplers(meshes["sampler"], trainer, options), RewardPool(meshes["reward"], options)
    return Roles(samplers, rewards, meshes.get("reference"), trainer, meshes.get("teacher"))


def spawn_meshes(
    cluster: shoal.Cluster, start: Pretrained, teacher: Pretrained | None, task: Task, options: Options
) -> dict[str, shoal.Mesh[Any]]:
    """By name. It calls none of the models' methods, as a dry run puts empty actors in their place."""

    def spread(workers: int) -> int | None:
        return options.hosts and min(options.hosts, workers)

    # First, so that a mistake in the user's file is found before any model is loaded.
    reward = cluster.spawn(
        Reward, options.reward_workers, name="reward", hosts=spread(options.reward_workers)
    )(options, task.columns)
    with plain_bad_input():
        reward.ready()

    each: dict[str, Any] = {
        "env": {name: os.environ.get(name, value) for name, value in _TUNING.items()},
        "gpus": int(options.device == "cuda"),
    }
    trainer = cluster.spawn(
        Trainer, options.trainers, name="trainer", hosts=spread(options.trainers), **each
    )(start, options)
    frozen = {  # they take turns with the trainers, so they share their devices
        name: cluster.spawn(Reference, options.trainers, name=name, beside=trainer, **each)(model, options)
        for name, model in (("reference", start if options.kl else None), ("teacher", teacher))
        if model
    }

    with plain_bad_input():
        sampler = spawn_samplers(cluster, start, options, [trainer, *frozen.values()], each)
    return {"reward": reward, "trainer": trainer, **frozen, "sampler": sampler}
