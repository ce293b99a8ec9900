"""What surrounds the loop: resuming, evaluating, checkpoints and preemption."""

import contextlib
import shlex

import shoal
from shoal.recipes._console import say
from shoal.recipes._needs import require_device
from shoal.recipes._output import Checkpoint, Output
from shoal.recipes.grpo._loop import learn
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._pretrained import Pretrained
from shoal.recipes.grpo._report import Report
from shoal.recipes.grpo._result import Result
from shoal.recipes.grpo._roles import spawn_roles
from shoal.recipes.grpo._stopwatch import Stopwatch
from shoal.recipes.grpo._tasks import Task
from shoal.recipes.grpo._trainer import Trainer


def run(
    start: Pretrained,
    task: Task,
    options: Options,
    output: Output,
    resumed: Checkpoint | None,
    watch: Stopwatch,
) -> Result:
    require_device(options.device)
    say(f"Training {start.name} on {task.name} ({len(task.train)} prompts) with {options.algo}")
    with shoal.start() as cluster:
        roles = spawn_roles(cluster, start, task, options)
        saved = resumed.step if resumed else 0
        if resumed:
            say(f"Resuming after step {saved}")
            roles.trainer.all(Trainer.load_checkpoint)(resumed.folder).result()
            roles.samplers.push(saved)
        watch.lap("start")

        first = roles.examine(task.held_out)  # before anything is written, in case the reward is broken
        output.begin(task.digest())

        def save() -> None:
            nonlocal saved
            with shoal.uninterrupted():
                with output.checkpoint(report.done) as folder:
                    roles.trainer.all(Trainer.save_checkpoint)(folder).result()
                    start.note_in(folder)
                saved = report.done
            watch.lap("save")

        def is_due(step: int, every: int) -> bool:
            return step == options.steps or (every > 0 and step % every == 0)

        with Report(output.folder, saved, options, watch) as report:
            before = after = report.evaluation(task.held_out, *first)
            try:
                for step in learn(roles, task.batches(options, after=saved), options, report):
                    if is_due(step, options.eval_every):
                        roles.samplers.push(step)
                        after = report.evaluation(task.held_out, *roles.examine(task.held_out))
                    if options.checkpoint_every and is_due(step, options.checkpoint_every):
                        save()
                with output.publishing("model") as folder:
                    roles.trainer.all(Trainer.save_model)(folder).result()
                watch.lap("save")
            except BaseException:  # SIGTERM and Ctrl-C too
                if report.begun == report.done > saved:  # no step is half made
                    with contextlib.suppress(shoal.Error, OSError):  # the first cause matters more
                        save()
                if saved:
                    out = shlex.quote(str(output.folder))
                    say(f"Step {saved} is saved. To go on, add --out {out} --resume")
                raise
            return report.result(before, after)
