"""What a run prints and records."""

import contextlib
import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import shoal
from shoal.recipes._console import progress_bar, say, warn
from shoal.recipes._metrics import BATCHES_FILE, Listener, Metrics, StepLog
from shoal.recipes.grpo._data.problem import Prompt
from shoal.recipes.grpo._episodes.summary import Summary
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._reporting.figures import causes_of_wait, score_figures, step_figures
from shoal.recipes.grpo._reporting.learning_signal import LearningSignal
from shoal.recipes.grpo._reporting.samples import Samples
from shoal.recipes.grpo._reporting.stopwatch import Stopwatch
from shoal.recipes.grpo._result import Result
from shoal.recipes.grpo._rewards.scores import Place, Scores

_PHASES = "push", "sample", "tools", "reward", "train"  # of a step's line, which comes before its own push
_COLUMNS = {
    "reward": "reward {:.2f}",
    "reward_std": "sd {:.2f}",
    "flat_groups": "equal {:4.0%}",
    "teacher_kl": "teacher kl {:.4f}",
    "turns": "turns {:.1f}",
    "length": "length {:.1f}",
    "truncated": "cut off {:4.0%}",
    "entropy": "entropy {:.2f}",
    "kl": "kl {:.4f}",
    "staleness": "stale {:.0f}",
    "gradient_norm": "gradient {:5.2f}",
    "tokens_per_second": "{:4.0f} tokens/s",
}
_FLAGS = {
    "samplers": "--samplers",
    "tools": "--tool-workers",
    "rewards": "--reward-workers",
    "trainers": "--trainers",
}
_PATIENCE = 10  # steps without a gradient, from the start, before a warning
_TAIL = 32  # characters shown of a prompt or a completion


class Reporter:
    """A context manager."""

    def __init__(
        self,
        cluster: shoal.Cluster,
        folder: Path,
        done: int,
        options: Options,
        watch: Stopwatch,
        listeners: Sequence[Listener],
    ) -> None:
        self.begun = self.done = done  # the last steps that the trainers have been given, and have finished
        self.watch = watch
        self._cluster, self._folder, self._options = cluster, folder, options
        self._open = contextlib.ExitStack()
        self._metrics = self._open.enter_context(Metrics(folder, done, listeners))
        self._samples = Samples(folder, options.is_interactive)
        self._batches = StepLog(folder / BATCHES_FILE)
        say(f"To watch it learn: shoal dashboard {shlex.quote(cluster.name)}")
        self._shown = contextlib.ExitStack()
        self._bar = self._shown.enter_context(progress_bar(done, options.steps))
        self._reported = {phase: 0.0 for phase in _PHASES if phase != "tools" or options.is_interactive}
        self._failures = self._episode_failures = 0
        self._counted: set[str] = set()
        self._unshown = {"staleness"} if not options.staleness else set()
        if options.data is None and not options.is_interactive:  # its two tokens are meant to be cut off
            self._unshown.add("truncated")
        self._signal = LearningSignal(options)
        self._is_accuracy = bool(options.built_in_rewards) and options.reward_weights == [1]
        self.held_out: dict[int, float] = {}  # the scores, by step

    def step(self, step: int, summary: Summary, figures: dict[str, float]) -> None:
        self.done = step
        self.watch.divide("episodes", causes_of_wait(summary, self._options))
        totals = {phase: self.watch.seconds.get(phase, 0.0) for phase in self._reported}
        seconds = {f"seconds/{phase}": totals[phase] - self._reported[phase] for phase in totals}
        self._reported = totals
        speed = {"tokens_per_second": summary.digest.tokens / sum(seconds.values())}
        figures = step_figures(step, summary, self._options) | figures | speed | seconds
        steps = self._options.steps
        columns = [
            form.format(figures[name]) + (_parts(summary.scores) if name == "reward_std" else "")
            for name, form in _COLUMNS.items()
            if name in figures and name not in self._unshown
        ]
        self._bar.update()
        say(f"step {step:{len(str(steps))}}/{steps}  {'  '.join(columns)}  {sum(seconds.values()):5.1f} s")
        self._record("train", summary)
        positions = [one.position for one in summary.assignments]
        rows = [one.problem.place for one in summary.assignments]
        self._batches.add(step, {"positions": positions, "rows": rows, "versions": summary.digest.oldest})
        self._signal.add(summary.scores, summary.digest, figures["gradient_norm"])
        if self._signal.steps == _PATIENCE and not self._signal.was_seen and step < steps:
            warn(f"Nothing has been learnt in {_PATIENCE} steps: {self._signal.why_none()}")
        # A curve would otherwise bridge the steps in which there was none.
        self._counted.update(name for name in figures if name.startswith(("count/", "ending/")))
        shoal.log(step, **dict.fromkeys(self._counted - figures.keys(), 0))
        self._metrics.add(step, figures)  # last, since a callback may raise

    def evaluation(self, summary: Summary) -> float:
        scores, digest = summary.scores, summary.digest
        shown = digest.shown[0, 0]
        # An environment adds to the row's prompt, and an agent writes its own.
        asked = list(itertools.takewhile(lambda message: "versions" not in message, shown.messages))
        first = f"{_tail(asked or summary.assignments[0].problem.prompt)} -> {_tail(shown.text)}"
        score = f"{self._spell(scores.mean)}{_parts(scores)} on {digest.episodes} prompts"
        if failed := len(scores.failures) + len(scores.episode_failures):
            score += f", of which {failed} failed and count as {scores.floor:g}"
        say(f"{self._measure()} {score}. The first: {first}")
        if "truncated" not in self._unshown and (cut := digest.truncated):
            say(f"  {cut} reached the limit of {self._options.max_new_tokens} tokens; see --max-new-tokens")
        self.held_out[self.done] = scores.mean
        self._record("held_out", summary)
        if not self._metrics.has(self.done, "held_out"):  # as it may after a resume
            truncated = {"held_out_truncated": digest.truncated / digest.episodes}
            self._metrics.add(self.done, score_figures("held_out", scores) | truncated)
        self.watch.lap("evaluate")
        return scores.mean

    def go_back(self, done: int) -> None:
        """The steps after that one will be made again."""
        self._bar.update(done - self.done)
        self.begun = self.done = done
        self.held_out = {step: score for step, score in self.held_out.items() if step <= done}
        self._metrics.go_back(done)

    def result(self, before: float) -> Result:
        self._shown.close()
        after = self.held_out[self.done]
        curves = {"reward": "training samples", "held_out": "held out, greedy"}
        plot = self._metrics.plot(
            "reward", curves | {f"reward/{one}": one for one in self._options.reward_names}
        )
        learnt = self._signal.was_seen or not self._signal.steps
        result = Result(
            before, after, self._failures, self._folder / "model", dict(self.watch.seconds), learnt
        )
        total = sum(result.seconds.values())
        say(f"\nWhere the {total:.1f} s went:")
        for phase, seconds in result.seconds.items():
            say(f"  {phase:9}{seconds:7.1f} s {seconds / total:6.1%}")
        if slowest := self._cluster.bottleneck():
            helps = slowest.size or slowest.role == "trainers"
            say(f"{slowest.text}\n{slowest.advice}{f' See {_FLAGS[slowest.role]}.' if helps else ''}")
        say(f"\n{self._measure()} {self._spell(before)} -> {self._spell(after)}")
        if self._failures:
            say(f"The reward failed on {self._failures} completions; see {self._samples.path}")
        if self._episode_failures:
            say(f"{self._episode_failures} episodes failed; see {self._samples.path}")
        say(f"Saved the model in {result.model}, and a plot in {plot}")
        if not learnt:
            warn(f"Nothing was learnt in this run: {self._signal.why_none()}")
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._shown.close()
        self._open.close()

    def _record(self, split: str, summary: Summary) -> None:
        self._samples.add(self.done, split, summary)
        scores = summary.scores

        def first_of(failures: dict[Place, str]) -> str:
            (row, _), cause = next(iter(failures.items()))
            return f"which are left out. The first, for {summary.assignments[row].problem.place}: {cause}"

        self._failures += len(scores.failures)
        self._episode_failures += len(scores.episode_failures)
        if failed := scores.episode_failures:
            warn(f"{len(failed)} of {scores.rewards.size} episodes failed, {first_of(failed)}")
        if failed := scores.failures:
            warn(
                f"The reward failed on {len(failed)} of {scores.rewards.size} completions, {first_of(failed)}"
            )
        elif scores.retried:
            warn(f"The reward failed on a group, but not on its completions one by one: {scores.retried[0]}")

    def _measure(self) -> str:
        if not self._options.has_reward:
            return "Held-out log-probability under the teacher:"
        return "Held-out accuracy:" if self._is_accuracy else "Held-out reward:"

    def _spell(self, score: float) -> str:
        return f"{score:.1%}" if self._is_accuracy else f"{score:.3f}"


def _parts(scores: Scores) -> str:
    return f" ({', '.join(f'{name} {mean:.2f}' for name, mean in scores.means.items())})" * bool(scores.means)


def _tail(prompt: Prompt) -> str:
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return repr(text if len(text) <= _TAIL else "..." + text[-_TAIL:])
