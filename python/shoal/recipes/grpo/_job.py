"""What surrounds the loop: resuming, evaluating, checkpoints and preemption."""

import contextlib
import shlex

import shoal
from shoal.recipes import BadInput
from shoal.recipes._console import say
from shoal.recipes._metrics import Listener
from shoal.recipes._output import Output
from shoal.recipes._wandb import wandb_run
from shoal.recipes.grpo._data.prompt_order import PromptOrder
from shoal.recipes.grpo._loop import learn
from shoal.recipes.grpo._plan import Plan
from shoal.recipes.grpo._reporting.report import Reporter
from shoal.recipes.grpo._reporting.stopwatch import Stopwatch
from shoal.recipes.grpo._result import Result
from shoal.recipes.grpo._rewards.scores import Scores
from shoal.recipes.grpo._roles import plain_bad_input, spawn_roles
from shoal.recipes.grpo._rollouts import Rollouts
from shoal.recipes.grpo._training.teacher import teachers_scores
from shoal.recipes.grpo._training.trainer import Trainer


def run(plan: Plan, output: Output, watch: Stopwatch, callback: Listener | None) -> Result:
    start, task, options = plan.start, plan.task, plan.options
    resumed, out = output.resumed(), shlex.quote(str(output.folder))
    with shoal.start() as cluster:
        with plain_bad_input():
            roles = spawn_roles(cluster, start, plan.teacher, task, options)
        if not all(roles.trainer.all(Trainer.sees)(output.lock_file).result()):
            raise BadInput(
                f"a trainer's host does not see {output.folder}. Put --out on a shared file system"
            )
        saved = resumed.step if resumed else 0
        if resumed:
            say(f"Resuming after step {saved}")
            with plain_bad_input():
                roles.trainer.all(Trainer.load_checkpoint)(resumed.folder).result()
            roles.samplers.push(saved)
        watch.lap("start")

        def examine(done: int) -> tuple[Rollouts, Scores]:
            """The samplers' greedy answers, so it counts only what has been pushed to them."""
            rollouts = roles.samplers.answer(task.held_out)
            if roles.teacher and not options.rewards:
                return rollouts, teachers_scores(roles.teacher, rollouts, options)
            return rollouts, roles.rewards.score(task.held_out, rollouts, done)

        first = examine(saved)  # before anything is written, in case the reward is broken
        output.begin(task.digest, roles.rewards.sources)
        order = PromptOrder(task.train, options, saved, resumed.record().place if resumed else {})

        def save() -> None:
            nonlocal saved
            with shoal.uninterrupted():
                score, place = report.held_out.get(report.done), order.place_after(report.done)
                with output.checkpoint(report.done, score, place) as folder:
                    roles.trainer.all(Trainer.save_checkpoint)(folder).result()
                    start.note_in(folder)
                saved = report.done
            watch.lap("save")

        def is_due(step: int, every: int) -> bool:
            return step == options.steps or (every > 0 and step % every == 0)

        with contextlib.ExitStack() as stack:
            listeners = [callback] if callback else []
            if options.wandb:
                run = wandb_run(options.wandb, output.folder, options.recorded())
                listeners.insert(0, stack.enter_context(run))
            report = stack.enter_context(Reporter(output.folder, saved, options, watch, listeners))
            before = after = report.evaluation(task.held_out, *first)
            try:
                for step in learn(roles, order, options, report):
                    saves = bool(options.checkpoint_every) and is_due(step, options.checkpoint_every)
                    if saves or is_due(step, options.eval_every):  # a score tells the best checkpoint
                        roles.samplers.push(step)
                        after = report.evaluation(task.held_out, *examine(step))
                    if saves:
                        save()
                with output.publishing("model") as folder:
                    roles.trainer.all(Trainer.save_model)(folder).result()
                watch.lap("save")
            except BaseException:  # SIGTERM and Ctrl-C too
                if report.begun == report.done > saved:  # no step is half made
                    with contextlib.suppress(shoal.Error, OSError):  # the first cause matters more
                        save()
                if saved:
                    say(f"Step {saved} is saved. To go on, add --out {out} --resume")
                raise
            result = report.result(before, after)
            if (best := output.best()) and best.step != report.done:
                flags = f"--out {out} --resume-step {best.step} --steps {best.step}"
                say(f"The checkpoint of step {best.step} scored best. To save its model instead: {flags}")
            return result
