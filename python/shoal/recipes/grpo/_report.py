"""What a run prints and records."""

from pathlib import Path
from typing import Self

from shoal.recipes._console import say, warn
from shoal.recipes._metrics import Metrics, StepLog
from shoal.recipes.grpo._judge import Scores
from shoal.recipes.grpo._options import BUILT_IN_REWARDS, Options
from shoal.recipes.grpo._prompt_file import Problem
from shoal.recipes.grpo._result import Result
from shoal.recipes.grpo._rollouts import Rollouts
from shoal.recipes.grpo._stopwatch import Stopwatch

_PHASES = "push", "sample", "reward", "train"  # of a step's line, which comes before its own push
_TAIL = 32  # characters shown of a prompt or a completion


class Report:
    """A context manager."""

    def __init__(self, folder: Path, done: int, options: Options, watch: Stopwatch) -> None:
        self.begun = self.done = done  # the last steps that the trainers have been given, and have finished
        self.watch = watch
        self._folder, self._options = folder, options
        self._metrics, self._samples = Metrics(folder, done), StepLog(folder / "samples.jsonl", done)
        self._reported = dict.fromkeys(_PHASES, 0.0)
        self._failures = 0

    def step(
        self,
        step: int,
        problems: list[Problem],
        rollouts: Rollouts,
        scores: Scores,
        figures: dict[str, float],
    ) -> None:
        self.done = step
        totals = {phase: self.watch.seconds.get(phase, 0.0) for phase in _PHASES}
        seconds = {f"seconds/{phase}": totals[phase] - self._reported[phase] for phase in _PHASES}
        self._reported = totals
        length = float(rollouts.lengths.mean())
        self._metrics.add(
            step,
            {
                "reward": scores.mean,
                "reward_failures": len(scores.failures),
                "length": length,
                "staleness": step - 1 - int(rollouts.steps_learnt.min()),
                **figures,
                **seconds,
                "seconds/in_samplers": float(rollouts.seconds.max()),
            },
        )
        steps = self._options.steps
        say(
            f"step {step:{len(str(steps))}}/{steps}  reward {scores.mean:.2f}  length {length:.1f}  "
            + (f"kl {figures['kl']:.4f}  " if "kl" in figures else "")
            + f"gradient {figures['gradient_norm']:5.2f}  {sum(seconds.values()):5.1f} s"
        )
        self._record("train", problems, rollouts, scores)

    def evaluation(self, problems: list[Problem], rollouts: Rollouts, scores: Scores) -> float:
        first = f"{_tail(problems[0].prompt)} -> {_tail(rollouts.texts[0][0])}"
        say(f"{self._measure()} {self._spell(scores.mean)} on {len(problems)} prompts. The first: {first}")
        longest = self._options.max_new_tokens
        if self._options.data is not None and (cut := int((rollouts.lengths == longest).sum())):
            say(f"  {cut} reached the limit of {longest} tokens; see --max-new-tokens")
        if not self._metrics.has(self.done, "held_out"):  # as it may after a resume
            self._metrics.add(self.done, {"held_out": scores.mean, "held_out_failures": len(scores.failures)})
        self._record("held_out", problems, rollouts, scores)
        self.watch.lap("evaluate")
        return scores.mean

    def result(self, before: float, after: float) -> Result:
        plot = self._metrics.plot("reward", {"reward": "training samples", "held_out": "held out, greedy"})
        result = Result(before, after, self._failures, self._folder / "model", dict(self.watch.seconds))
        total = sum(result.seconds.values())
        say(f"\nWhere the {total:.1f} s went:")
        for phase, seconds in result.seconds.items():
            say(f"  {phase:9}{seconds:7.1f} s {seconds / total:6.1%}")
        say(f"\n{self._measure()} {self._spell(before)} -> {self._spell(after)}")
        if self._failures:
            say(f"The reward failed on {self._failures} completions; see {self._folder / 'samples.jsonl'}")
        say(f"Saved the model in {result.model}, and a plot in {plot}")
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._metrics.__exit__(*error)

    def _record(self, split: str, problems: list[Problem], rollouts: Rollouts, scores: Scores) -> None:
        """The first group's completions, and all whose reward failed."""
        shown = {(0, copy) for copy in range(len(rollouts.texts[0]))} | scores.failures.keys()
        for row, copy in sorted(shown):
            failure = scores.failures.get((row, copy))
            outcome = {"failure": failure} if failure else {"reward": float(scores.rewards[row, copy])}
            sample = {"split": split, "prompt": problems[row].prompt, "completion": rollouts.texts[row][copy]}
            self._samples.add(self.done, sample | outcome)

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
        return "Held-out accuracy:" if self._options.reward in BUILT_IN_REWARDS else "Held-out reward:"

    def _spell(self, score: float) -> str:
        return f"{score:.1%}" if self._options.reward in BUILT_IN_REWARDS else f"{score:.3f}"


def _tail(prompt: str | list[dict[str, str]]) -> str:
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return repr(text if len(text) <= _TAIL else "..." + text[-_TAIL:])
