"""Goes through a run's start with empty actors in place of its models."""

import asyncio
import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any, cast

import shoal
from shoal.recipes import BadInput
from shoal.recipes._console import say
from shoal.recipes._output import Output
from shoal.recipes.grpo._empty_actor import EmptyActor
from shoal.recipes.grpo._plan import Plan
from shoal.recipes.grpo._rewards.reward_function import Completion, Group
from shoal.recipes.grpo._rewards.reward_pool import RewardPool
from shoal.recipes.grpo._rewards.scores import Scores
from shoal.recipes.grpo._rewards.tally import Tally
from shoal.recipes.grpo._roles import plain_bad_input, spawn_models, spawn_users_code
from shoal.recipes.grpo._training.variants import variant_of

_TRIED = 4  # prompts of each split that the reward is tried on


def rehearse(plan: Plan, output: Output) -> None:
    variant = variant_of(plan.options)
    settled = {"model": plan.start.name, "clip_low": variant.clip_low, "clip_high": variant.clip_high}
    say("\nSettings:")
    for name, value in (plan.options.recorded() | settled).items():
        if value is not None:
            say(f"  {name} = {json.dumps(value, ensure_ascii=False)}")

    with _leaving_no_files(), shoal.start() as cluster, plain_bad_input():
        rewards, tools = spawn_users_code(cluster, plan)
        models = spawn_models(cast(shoal.Cluster, _WithoutModels(cluster)), plan)
        others = ["reward"] * bool(plan.options.rewards) + ["tool"] * (tools is not None)
        say("\nRoles:")
        for name, mesh in ({name: shoal.find(name) for name in others} | models).items():
            mesh.ready()
            for worker, variables in zip(mesh.status(), mesh.variables(), strict=True):
                gpus = variables.get("CUDA_VISIBLE_DEVICES") if plan.options.device == "cuda" else None
                say(f"  {name}[{worker.rank}] on {worker.host}" + (f", GPU {gpus}" if gpus else ""))
        _check_files(models, plan, output)
        if plan.options.rewards and not rewards.takes_environments:
            _try_reward(rewards, plan)

    start = f"go on after step {resumed.step} in" if (resumed := output.resumed()) else "write to"
    say(f"\nAll checks passed. Without --dry-run, this would {start} {output.folder}")


class _WithoutModels:
    """A cluster that places every mesh as asked, and starts an empty actor in it."""

    def __init__(self, cluster: shoal.Cluster) -> None:
        self._cluster = cluster

    def spawn(self, actor: Any, *arguments: Any, **placement: Any) -> Any:
        return self._cluster.spawn(EmptyActor, *arguments, **placement)


def _check_files(meshes: dict[str, shoal.Mesh[Any]], plan: Plan, output: Output) -> None:
    needs = [(name, plan.start.folder) for name in meshes.keys() - {"teacher"}]
    needs += [("trainer", output.lock_file), *([("teacher", plan.teacher.folder)] if plan.teacher else [])]
    for name, path in needs:
        if not all(meshes[name].all(EmptyActor.sees)(path).result()):
            raise BadInput(f"a {name}'s host does not see {path}. Put it on a shared file system")


def _try_reward(rewards: RewardPool, plan: Plan) -> None:
    problems = plan.task.train[:_TRIED] + plan.task.held_out[:_TRIED]
    texts = [one.accepted[0] if plan.options.built_in_rewards else "1" for one in problems]
    tokenizer = plan.start.tokenizer()
    made_up = [Completion(text, tokenizer.encode(text, add_special_tokens=False), False) for text in texts]
    if plan.options.is_interactive:
        made_up = [one._replace(messages=[{"role": "assistant", "content": one.text}]) for one in made_up]

    async def score() -> list[Scores]:
        groups = [Group(one, [made]) for one, made in zip(problems, made_up, strict=True)]
        return await asyncio.gather(*map(rewards.score, groups))

    scores = Tally(plan.options).join(asyncio.run(score()))
    say(f"\nThe reward, tried on {len(problems)} made-up completions such as {texts[0]!r}: {scores.mean:g}")
    for (row, _), cause in scores.failures.items():
        say(f"  It failed for {problems[row].place}: {cause}")


@contextlib.contextmanager
def _leaving_no_files() -> Iterator[None]:
    """Neither a run's folder, nor the reward's bytecode."""
    with tempfile.TemporaryDirectory() as folder:
        changes = {"SHOAL_RUNS_DIR": folder, "PYTHONDONTWRITEBYTECODE": "1"}
        before = {name: os.environ[name] for name in changes if name in os.environ}
        os.environ.update(changes)
        try:
            yield
        finally:
            for name in changes:
                del os.environ[name]
            os.environ.update(before)
