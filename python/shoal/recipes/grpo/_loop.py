"""The GRPO loop: samplers write completions, rewards score them, trainers learn, weights flow back."""

from collections.abc import Iterator

import shoal
from shoal.recipes.grpo._batch import Batch, make_batch
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._problem import Problem
from shoal.recipes.grpo._reference import Reference
from shoal.recipes.grpo._report import Reporter
from shoal.recipes.grpo._roles import Roles
from shoal.recipes.grpo._trainer import Trainer


def learn(
    roles: Roles, batches: Iterator[tuple[int, list[Problem]]], options: Options, report: Reporter
) -> Iterator[int]:
    """Yields each step's number when it is done."""
    for step, problems, rollouts in roles.samplers.sample(batches):
        report.watch.lap("sample")

        scores = roles.rewards.score(problems, rollouts)
        report.watch.lap("reward")

        batch = make_batch(rollouts, scores.rewards, options)
        rows: Batch | shoal.Future[Batch] = batch
        if roles.reference:
            rows = roles.reference.map(Reference.annotate)(shoal.rows(batch, cost="cost"))
        with shoal.uninterrupted():
            report.begun = step
            figures = roles.trainer.all(Trainer.step)(shoal.rows(rows, cost="cost")).result()[0]
            report.watch.lap("train")
            figures["restarts"] = roles.samplers.restarts
            report.step(step, problems, rollouts, scores, batch, figures)

        if roles.samplers.are_free():  # always, unless they run ahead
            report.watch.lap("sample")
            roles.samplers.push(step)
            report.watch.lap("push")
        yield step
