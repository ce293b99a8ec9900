"""What a run prints and records."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from shoal.recipes._console import progress_bar, say, warn
from shoal.recipes._metrics import SAMPLES_FILE, Listener, Metrics, StepLog
from shoal.recipes.grpo._data.problem import Problem, Prompt
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._reporting.learning_signal import LearningSignal
from shoal.recipes.grpo._reporting.stopwatch import Stopwatch
from shoal.recipes.grpo._result import Result
from shoal.recipes.grpo._rewards.scores import Scores
from shoal.recipes.grpo._rollouts import Rollouts
from shoal.recipes.grpo._training.batch import Batch, varies
from shoal.recipes.grpo._training.teacher import divergence

_PHASES = "push", "sample", "reward", "train"  # of a step's line, which comes before its own push
_COLUMNS = {
    "reward": "reward {:.2f}",
    "reward_std": "sd {:.2f}",
    "flat_groups": "equal {:4.0%}",
    "teacher_kl": "teacher kl {:.4f}",
    "length": "length {:.1f}",
    "truncated": "cut off {:4.0%}",
    "entropy": "entropy {:.2f}",
    "kl": "kl {:.4f}",
    "gradient_norm": "gradient {:5.2f}",
    "tokens_per_second": "{:4.0f} tokens/s",
}
_PATIENCE = 10  # steps without a gradient, from the start, before a warning
_TAIL = 32  # characters shown of a prompt or a completion


class Reporter:
    """A context manager."""

    def __init__(
        self, folder: Path, done: int, options: Options, watch: Stopwatch, listeners: Sequence[Listener]
    ) -> None:
        self.begun = self.done = done  # the last steps that the trainers have been given, and have finished
        self.watch = watch
        self._folder, self._options = folder, options
        self._open = contextlib.ExitStack()
        self._metrics = self._open.enter_context(Metrics(folder, done, listeners))
        self._samples = StepLog(folder / SAMPLES_FILE)
        self._shown = contextlib.ExitStack()
        self._bar = self._shown.enter_context(progress_bar(done, options.steps))
        self._reported = dict.fromkeys(_PHASES, 0.0)
        self._failures = 0
        self._signal = LearningSignal(options)
        self._is_accuracy = bool(options.built_in_rewards) and options.reward_weights == [1]
        self.held_out: dict[int, float] = {}  # the scores, by step

    def step(
        self,
        step: int,
        problems: list[Problem],
        rollouts: Rollouts,
        scores: Scores,
        batch: Batch,
        figures: dict[str, float],
    ) -> None:
        self.done = step
        totals = {phase: self.watch.seconds.get(phase, 0.0) for phase in _PHASES}
        seconds = {f"seconds/{phase}": totals[phase] - self._reported[phase] for phase in _PHASES}
        self._reported = totals
        figures = {
            **(_reward_figures(scores) if self._options.rewards else {}),
            **({"teacher_kl": divergence(batch)} if self._options.teacher else {}),
            **({"resampled": len(problems) - self._options.prompts} if self._options.resample else {}),
            "length": float(rollouts.lengths.mean()),
            "truncated": float(rollouts.truncated.mean()),
            "staleness": step - 1 - int(rollouts.steps_learnt.min()),
            **figures,
            "tokens_per_second": int(rollouts.lengths.sum()) / sum(seconds.values()),
            **seconds,
            "seconds/in_samplers": float(rollouts.seconds.max()),
        }
        steps = self._options.steps
        columns = [
            form.format(figures[name]) + (_parts(scores) if name == "reward_std" else "")
            for name, form in _COLUMNS.items()
            if name in figures and (name != "truncated" or self._options.data)
        ]
        self._bar.update()
        say(f"step {step:{len(str(steps))}}/{steps}  {'  '.join(columns)}  {sum(seconds.values()):5.1f} s")
        self._record("train", problems, rollouts, scores)
        self._signal.add(rollouts, scores, batch, figures["gradient_norm"])
        if self._signal.steps == _PATIENCE and not self._signal.was_seen and step < steps:
            warn(f"Nothing has been learnt in {_PATIENCE} steps: {self._signal.why_none()}")
        self._metrics.add(step, figures)  # last, since a callback may raise

    def evaluation(self, problems: list[Problem], rollouts: Rollouts, scores: Scores) -> float:
        first = f"{_tail(problems[0].prompt)} -> {_tail(rollouts.texts[0][0])}"
        score = f"{self._spell(scores.mean)}{_parts(scores)} on {len(problems)} prompts"
        if scores.failures:
            score += f", of which {len(scores.failures)} failed and count as {scores.floor:g}"
        say(f"{self._measure()} {score}. The first: {first}")
        if self._options.data is not None and (cut := int(rollouts.truncated.sum())):
            say(f"  {cut} reached the limit of {self._options.max_new_tokens} tokens; see --max-new-tokens")
        self.held_out[self.done] = scores.mean
        self._record("held_out", problems, rollouts, scores)
        if not self._metrics.has(self.done, "held_out"):  # as it may after a resume
            truncated = {"held_out_truncated": float(rollouts.truncated.mean())}
            self._metrics.add(self.done, _figures("held_out", scores) | truncated)
        self.watch.lap("evaluate")
        return scores.mean

    def result(self, before: float, after: float) -> Result:
        self._shown.close()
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
        say(f"\n{self._measure()} {self._spell(before)} -> {self._spell(after)}")
        if self._failures:
            say(f"The reward failed on {self._failures} completions; see {self._folder / SAMPLES_FILE}")
        say(f"Saved the model in {result.model}, and a plot in {plot}")
        if not learnt:
            warn(f"Nothing was learnt in this run: {self._signal.why_none()}")
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._shown.close()
        self._open.close()

    def _record(self, split: str, problems: list[Problem], rollouts: Rollouts, scores: Scores) -> None:
        """The first group's completions, and all whose reward failed."""
        shown = {(0, copy) for copy in range(len(rollouts.texts[0]))} | scores.failures.keys()
        for row, copy in sorted(shown):
            failure = scores.failures.get((row, copy))
            outcome = {"failure": failure} if failure else {"reward": float(scores.rewards[row, copy])}
            problem = problems[row]
            given = {"system": problem.system, "prompt": problem.prompt, "answer": problem.answer}
            sample = {"split": split} | {name: value for name, value in given.items() if value is not None}
            made = {"completion": rollouts.texts[row][copy], "truncated": bool(rollouts.truncated[row, copy])}
            extra = {"extra": extras} if (extras := scores.extras.get((row, copy))) else {}
            self._samples.add(self.done, sample | made | outcome | extra)

        self._failures += len(scores.failures)
        if scores.failures:
            (row, _), cause = next(iter(scores.failures.items()))
            warn(
                f"The reward failed on {len(scores.failures)} of {scores.rewards.size} completions, which "
                f"are left out. The first, for {problems[row].place}: {cause}"
            )
        elif scores.retried:
            warn(f"The reward failed on a group, but not on its completions one by one: {scores.retried[0]}")

    def _measure(self) -> str:
        if not self._options.rewards:
            return "Held-out log-probability under the teacher:"
        return "Held-out accuracy:" if self._is_accuracy else "Held-out reward:"

    def _spell(self, score: float) -> str:
        return f"{score:.1%}" if self._is_accuracy else f"{score:.3f}"


def _figures(name: str, scores: Scores) -> dict[str, float]:
    each = {f"{name}/{reward}": mean for reward, mean in scores.means.items()}
    logged = {f"{name}_log/{key}": mean for key, mean in scores.logged_means.items()}
    return {name: scores.mean, f"{name}_failures": len(scores.failures), **each, **logged}


def _reward_figures(scores: Scores) -> dict[str, float]:
    flat = float((~varies(scores.rewards)).mean())
    return _figures("reward", scores) | {"reward_std": scores.deviation, "flat_groups": flat}


def _parts(scores: Scores) -> str:
    return f" ({', '.join(f'{name} {mean:.2f}' for name, mean in scores.means.items())})" * bool(scores.means)


def _tail(prompt: Prompt) -> str:
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return repr(text if len(text) <= _TAIL else "..." + text[-_TAIL:])
