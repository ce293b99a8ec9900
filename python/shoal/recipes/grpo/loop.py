"""The GRPO driver: samplers write completions, rewards score them, trainers learn, weights flow back."""

import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import shoal
from shoal import weights
from shoal.recipes.grpo.checkpoint import Checkpoint
from shoal.recipes.grpo.options import Options
from shoal.recipes.grpo.output import Output
from shoal.recipes.grpo.progress import Result, Stopwatch, say, show_answers, show_result, show_step
from shoal.recipes.grpo.reward import Reward
from shoal.recipes.grpo.sampler import Sampler
from shoal.recipes.grpo.tasks import Task
from shoal.recipes.grpo.trainer import Trainer

P = ParamSpec("P")
T = TypeVar("T")


def run(model: Checkpoint, task: Task, options: Options, output: Output, watch: Stopwatch) -> Result:
    say(f"Training {model.name} on {task.name} ({len(task.train)} prompts)")
    with shoal.start() as cluster:
        sampler = _spawn(cluster, Sampler, options.samplers, options.hosts)(model.folder, options)
        trainer = _spawn(cluster, Trainer, options.trainers, options.hosts)(model.folder, options)
        reward = cluster.spawn(Reward, name="reward")()
        channel = weights.connect(trainer, Trainer.weights, sampler, Sampler.weights)
        watch.lap("start")

        before = _evaluate(task, options, sampler, reward)
        watch.lap("evaluate")

        batches = task.batches(options.prompts, options.seed)
        for step in range(1, options.steps + 1):
            # Each call takes the last one's future, so batches go from mesh to mesh, not through here.
            rollouts = sampler.map(Sampler.sample)(next(batches), step)
            scored = reward.map(Reward.score)(rollouts)
            update = trainer.all(Trainer.step)(shoal.rows(scored))
            seconds = watch.follow(sample=rollouts, reward=scored, train=update)
            stats = update.result()[0]
            if options.push:
                channel.push().result()
                seconds += watch.lap("push")
            show_step(step, options.steps, stats, seconds)

        trainer[0].all(Trainer.save)(output.staging.resolve()).result()
        folder = output.publish()
        watch.lap("save")

        after = _evaluate(task, options, sampler, reward)
        watch.lap("evaluate")

    result = Result(before, after, folder, dict(watch.seconds))
    show_result(result)
    return result


def _evaluate(
    task: Task, options: Options, sampler: shoal.Mesh[Sampler], reward: shoal.Mesh[Reward]
) -> float:
    """The accuracy of the samplers' greedy answers, so it counts only what has been pushed to them."""
    say(f"Answering {len(task.held_out)} held-out prompts")
    scored = reward.map(Reward.score)(sampler.map(Sampler.answer)(task.held_out)).result()
    correct = int(scored.rewards.sum())
    show_answers(correct, task.held_out[0], scored.texts[0][0])
    if options.data is not None and (cut := int((scored.lengths == options.max_new_tokens).sum())):
        say(f"  {cut} reached the limit of {options.max_new_tokens} tokens; see --max-new-tokens")
    return correct / len(task.held_out)


def _spawn(
    cluster: shoal.Cluster, actor: Callable[P, T], workers: int, hosts: int | None
) -> Callable[P, shoal.Mesh[T]]:
    """A mesh of torch workers, tuned for CPUs. The user's own environment variables win."""
    settings = {
        # Idle threads soon sleep, instead of spinning against the next role.
        "GOMP_SPINCOUNT": "10000",
        # Huge pages: large temporaries otherwise cost a page fault every 4 KiB.
        "THP_MEM_ALLOC_ENABLE": "1",
    }
    env = {name: os.environ.get(name, value) for name, value in settings.items()}
    return cluster.spawn(
        actor, workers, name=actor.__name__.lower(), hosts=hosts and min(hosts, workers), env=env
    )
