"""Where each of the recipe's meshes runs."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import shoal
from shoal.recipes import BadInput
from shoal.recipes.grpo._deaths import has_dead
from shoal.recipes.grpo._episodes.actor import Episodes, Vocabulary
from shoal.recipes.grpo._episodes.batcher import Batcher
from shoal.recipes.grpo._episodes.group import Group
from shoal.recipes.grpo._interaction import ToolWorker, sources, spawn_tools
from shoal.recipes.grpo._plan import Plan
from shoal.recipes.grpo._rewards.reward import Reward
from shoal.recipes.grpo._rewards.reward_pool import RewardPool
from shoal.recipes.grpo._sampling.sampler import unshown_tokens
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
_UNBOUNDED = 1 << 50  # bytes; the schedule bounds the queue, and a put that waited could hold up an older one


@dataclass(frozen=True)
class Roles:
    episodes: shoal.Pool[Episodes]
    samplers: Samplers
    queue: shoal.Queue[Group]
    batcher: shoal.Mesh[Batcher]
    teacher: shoal.Mesh[Reference] | None
    reference: shoal.Mesh[Reference] | None
    trainer: shoal.Mesh[Trainer]
    sources: dict[str, str]  # a digest of each of the user's files

    def has_dead_trainers(self) -> bool:
        """The reference and the teacher count as trainers."""
        return any(has_dead(mesh) for mesh in (self.trainer, self.reference, self.teacher) if mesh)

    def restart_trainers(self) -> None:
        """All ranks, since a process group cannot take in a newcomer."""
        self.trainer.restart()
        for mesh in (self.reference, self.teacher):
            if mesh and has_dead(mesh):
                mesh.restart()


@contextlib.contextmanager
def plain_bad_input() -> Iterator[None]:
    """A worker's `BadInput` is about the user's files, and needs no word on where it was raised."""
    try:
        yield
    except BadInput as error:
        raise BadInput(str(error)) from None


def spawn_roles(cluster: shoal.Cluster, plan: Plan) -> Roles:
    start, options = plan.start, plan.options
    rewards, tools = spawn_users_code(cluster, plan)
    models = spawn_models(cluster, plan)
    trainer, samplers = models["trainer"], models["sampler"].pool("dp")
    queue = cluster.queue("groups", bytes=_UNBOUNDED)
    vocabulary = Vocabulary(start.tokenizer(), unshown_tokens(start), start.longest_sequence)
    episodes = cluster.spawn(
        Episodes, options.episode_workers, name="episode", hosts=options.hosts_for(options.episode_workers)
    )(vocabulary, options, samplers, tools, rewards, queue)
    batcher = cluster.spawn(Batcher, options.trainers, name="batcher", inside=trainer)(queue, options)
    for mesh in models["sampler"], episodes:
        mesh.ready()
    return Roles(
        episodes=episodes.pool(),
        samplers=Samplers(samplers, trainer, options),
        queue=queue,
        batcher=batcher[0],
        teacher=models.get("teacher"),
        reference=models.get("reference"),
        trainer=trainer,
        sources=rewards.sources | sources(tools),
    )


def spawn_users_code(cluster: shoal.Cluster, plan: Plan) -> tuple[RewardPool, shoal.Pool[ToolWorker] | None]:
    """It waits for them, so that a mistake in the user's files is found before any model is loaded."""
    options, rewards = plan.options, None
    if options.rewards:
        rewards = cluster.spawn(
            Reward, options.reward_workers, name="reward", hosts=options.hosts_for(options.reward_workers)
        )(options, plan.task.columns)
    tools = spawn_tools(cluster, options, options.hosts_for(options.tool_workers))
    return RewardPool(rewards and rewards.ready(), options), tools


def spawn_models(cluster: shoal.Cluster, plan: Plan) -> dict[str, shoal.Mesh[Any]]:
    """By name. It calls none of their methods, as a dry run puts empty actors in their place."""
    start, options = plan.start, plan.options
    each: dict[str, Any] = {
        "env": {name: os.environ.get(name, value) for name, value in _TUNING.items()},
        "gpus": int(options.device == "cuda"),
    }
    trainer = cluster.spawn(
        Trainer, options.trainers, name="trainer", hosts=options.hosts_for(options.trainers), **each
    )(start, options)
    frozen = {  # they take turns with the trainers, so they share their devices
        name: cluster.spawn(Reference, options.trainers, name=name, beside=trainer, **each)(model, options)
        for name, model in (("reference", start if options.kl else None), ("teacher", plan.teacher))
        if model
    }
    sampler = spawn_samplers(cluster, start, options, [trainer, *frozen.values()], each)
    return {"trainer": trainer, **frozen, "sampler": sampler}
