"""The GRPO loop: samplers write completions, rewards score them, trainers learn, weights flow back."""

from collections.abc import Iterator

import shoal
from shoal.recipes.grpo._data.prompt_order import PromptOrder
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._reporting.report import Reporter
from shoal.recipes.grpo._roles import Roles
from shoal.recipes.grpo._training.batch import Batch, make_batch, varies
from shoal.recipes.grpo._training.reference import Reference
from shoal.recipes.grpo._training.teacher import taught
from shoal.recipes.grpo._training.trainer import Trainer


def learn(roles: Roles, order: PromptOrder, options: Options, report: Reporter) -> Iterator[int]:
    """Yields each step's number when it is done."""
    for step, problems, rollouts in roles.samplers.sample(order.batches()):
        report.watch.lap("sample")

        scores = roles.rewards.score(problems, rollouts, step - 1)
        report.watch.lap("reward")

        for attempt in range(1, options.resample + 1):  # DAPO: new prompts for the groups that teach nothing
            if not (missing := options.prompts - int(varies(scores.rewards).sum())):
                break
            problems = problems + (drawn := order.draw(step, missing))
            rollouts += (more := roles.samplers.sample_more(step, attempt, drawn))
            report.watch.lap("sample")
            scores += roles.rewards.score(drawn, more, step - 1)
            report.watch.lap("reward")

        batch = make_batch(rollouts, scores.rewards, options)
        if roles.teacher:
            batch = taught(roles.teacher, batch)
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
