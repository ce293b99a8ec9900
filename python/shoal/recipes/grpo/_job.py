"""What surrounds the loop: resuming, evaluating, checkpoints, preemption and a trainer's death."""

import contextlib
import shlex

import shoal
from shoal.recipes import BadInput
from shoal.recipes._console import say, warn
from shoal.recipes._metrics import Listener
from shoal.recipes._output import Checkpoint, Output
from shoal.recipes._wandb import wandb_run
from shoal.recipes.grpo._data.prompt_order import PromptOrder
from shoal.recipes.grpo._deaths import has_dead
from shoal.recipes.grpo._episodes.summary import Summary
from shoal.recipes.grpo._groups import Groups
from shoal.recipes.grpo._loop import learn
from shoal.recipes.grpo._out_of_memory import is_out_of_memory
from shoal.recipes.grpo._plan import Plan
from shoal.recipes.grpo._reporting.report import Reporter
from shoal.recipes.grpo._reporting.stopwatch import Stopwatch
from shoal.recipes.grpo._result import Result
from shoal.recipes.grpo._roles import Roles, plain_bad_input, spawn_roles
from shoal.recipes.grpo._training.trainer import Trainer

_MOST_ROLLBACKS = 3  # without getting further; more means that the step itself kills the trainers


def run(plan: Plan, output: Output, watch: Stopwatch, callback: Listener | None) -> Result:
    with shoal.start(name=output.run_name, keep_output=True) as cluster, contextlib.ExitStack() as stack:
        with plain_bad_input():
            roles = spawn_roles(cluster, plan)
        if not all(roles.trainer.all(Trainer.sees)(output.lock_file).result()):
            raise BadInput(
                f"a trainer's host does not see {output.folder}. Put --out on a shared file system"
            )
        groups = stack.enter_context(Groups(roles, plan.options))
        if resumed := output.resumed():
            say(f"Resuming after step {resumed.step}")
            _load(roles, resumed)
        groups.begin(_order_after(resumed, plan), resumed.step if resumed else 0)
        watch.lap("start")

        with plain_bad_input():
            first = groups.examine(plan.task.held_out)  # before anything is written, in case it fails
        output.begin(plan.task.digest, roles.sources)
        listeners = [callback] if callback else []
        if plan.options.wandb:
            run = wandb_run(plan.options.wandb, output.folder, plan.options.recorded())
            listeners.insert(0, stack.enter_context(run))
        report = stack.enter_context(
            Reporter(cluster, output.folder, groups.done, plan.options, watch, listeners)
        )
        return _Job(plan, output, roles, groups, report).finish(first)


class _Job:
    def __init__(self, plan: Plan, output: Output, roles: Roles, groups: Groups, report: Reporter) -> None:
        self._plan, self._output = plan, output
        self._roles, self._groups, self._report = roles, groups, report
        self._saved = report.done  # the step of the last checkpoint
        self._out = f"--out {shlex.quote(str(output.folder))}"

    def finish(self, first: Summary) -> Result:
        report = self._report
        before = report.evaluation(first)
        try:
            self._train_through_deaths()
        except BaseException:  # SIGTERM and Ctrl-C too
            self._save_if_whole()
            if self._saved:
                say(f"Step {self._saved} is saved. To go on, add {self._out} --resume")
            raise
        result = report.result(before)
        if (best := self._output.best()) and best.step != report.done:
            flags = f"{self._out} --resume-step {best.step} --steps {best.step}"
            say(f"The checkpoint of step {best.step} scored best. To save its model instead: {flags}")
        return result

    def _train_through_deaths(self) -> None:
        furthest, rollbacks = self._report.done, 0  # since the run last got further
        while True:
            try:
                if rollbacks:
                    self._go_back()
                return self._train()
            except Exception as error:  # a rank that is left alone may be the first to fail
                if self._report.done > furthest:
                    furthest, rollbacks = self._report.done, 0
                if not self._roles.has_dead_trainers() or is_out_of_memory(error):
                    raise
                if (rollbacks := rollbacks + 1) > _MOST_ROLLBACKS:
                    error.add_note(f"The trainers died {rollbacks} times without passing step {furthest}.")
                    raise
                warn(str(error))
                self._save_if_whole()  # as it is if only the reference or the teacher died

    def _train(self) -> None:
        options, roles, report = self._plan.options, self._roles, self._report

        def is_due(every: int) -> bool:
            return report.done == options.steps or (every > 0 and report.done % every == 0)

        for _ in learn(roles, self._groups, options, report):
            saves = bool(options.checkpoint_every) and is_due(options.checkpoint_every)
            if saves or is_due(options.eval_every):  # a score tells the best checkpoint
                report.evaluation(self._groups.examine(self._plan.task.held_out))
            if saves:
                self._save()
        if report.done not in report.held_out:  # a death came between the last step and its score
            report.evaluation(self._groups.examine(self._plan.task.held_out))
        with self._output.publishing("model") as folder:
            roles.trainer.all(Trainer.save_model)(folder).result()
        report.watch.lap("save")

    def _save(self) -> None:
        report = self._report
        with shoal.uninterrupted():
            score, place = report.held_out.get(report.done), self._groups.order.place()
            with self._output.checkpoint(report.done, score, place) as folder:
                self._roles.trainer.all(Trainer.save_checkpoint)(folder).result()
                self._plan.start.note_in(folder)
            self._saved = report.done
        report.watch.lap("save")

    def _save_if_whole(self) -> None:
        """Unless a step is half made, or a trainer is gone."""
        if self._report.begun == self._report.done > self._saved and not has_dead(self._roles.trainer):
            with contextlib.suppress(shoal.Error, OSError):  # the first cause matters more
                self._save()

    def _go_back(self) -> None:
        """Samplers, tools and rewards stay up. What they made with the weights that are lost is abandoned."""
        warn(f"The trainers go back to {f'step {self._saved}' if self._saved else 'the start'}.")
        with shoal.uninterrupted():
            checkpoint = self._output.go_back(self._saved)
            self._report.go_back(self._saved)
            self._groups.go_back(_order_after(checkpoint, self._plan), self._saved)
        self._roles.restart_trainers()
        _load(self._roles, checkpoint)
        self._report.watch.lap("recover")


def _load(roles: Roles, checkpoint: Checkpoint | None) -> None:
    if checkpoint:
        with plain_bad_input():
            roles.trainer.all(Trainer.load_checkpoint)(checkpoint.folder).result()
    roles.samplers.push()


def _order_after(checkpoint: Checkpoint | None, plan: Plan) -> PromptOrder:
    done, place = (checkpoint.step, checkpoint.record().place) if checkpoint else (0, {})
    return PromptOrder(plan.task.train, plan.options, done, place)
