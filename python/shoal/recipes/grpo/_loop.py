"""The GRPO loop: trainers learn from groups of episodes as those finish, and weights flow back.

With a staleness of 0, a step's groups start only when the step before it has been pushed.
"""

from collections.abc import Iterator

import shoal
from shoal.recipes.grpo._groups import Groups
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._reporting.report import Reporter
from shoal.recipes.grpo._roles import Roles
from shoal.recipes.grpo._training.batch import Batch, varies
from shoal.recipes.grpo._training.reference import Reference
from shoal.recipes.grpo._training.trainer import Trainer


def learn(roles: Roles, groups: Groups, options: Options, report: Reporter) -> Iterator[int]:
    """Yields each step's number when it is done."""
    for step in range(report.done + 1, options.steps + 1):
        played = groups.take()
        for _ in range(options.resample):  # DAPO: new prompts for the groups that teach nothing
            if missing := options.prompts - sum(varies(one.receipt.scores.rewards).item() for one in played):
                played += groups.take_more(missing)
        roles.samplers.make_way()
        report.watch.lap("episodes")

        batch, summary = groups.batch(played)
        if roles.teacher:
            batch = roles.teacher.map(Reference.teach)(shoal.rows(batch, cost="cost"))
        if roles.reference:
            batch = roles.reference.map(Reference.annotate)(shoal.rows(batch, cost="cost"))
        next(shoal.as_completed([batch]))  # so that only the update itself holds up a notice to stop
        with shoal.uninterrupted():
            report.begun = step
            try:
                figures = roles.trainer.all(Trainer.step)(shoal.rows(batch, cost="cost")).result()[0]
            except Exception:
                if _has_failed(batch):  # so no trainer began, and the step before can still be saved
                    report.begun = report.done
                raise
            report.watch.lap("train")
            groups.order.spend(one.position for one in summary.assignments)
            report.step(step, summary, figures | groups.figures())

        roles.samplers.push()
        groups.advance()
        report.watch.lap("push")
        yield step


def _has_failed(batch: shoal.Future[Batch]) -> bool:
    try:
        batch.result()
    except shoal.HostLost:  # which may have taken only the result
        return False
    except Exception:
        return True
    return False
