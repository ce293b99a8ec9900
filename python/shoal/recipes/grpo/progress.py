"""What a run prints, and the figures that it returns."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shoal
from shoal.recipes.grpo.prompt_file import Problem


@dataclass(frozen=True)
class StepStats:
    reward: float  # mean over the step's completions
    length: float  # likewise, in tokens
    gradient_norm: float  # before clipping


@dataclass(frozen=True)
class Result:
    accuracy_before: float  # on the held-out prompts, from 0 to 1
    accuracy_after: float
    folder: Path  # of the saved model
    seconds: dict[str, float]  # by phase


class Stopwatch:
    """Divides the run's wall time among its phases, leaving none out."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> float:
        """Charge the time since the last lap to `phase`, and return it."""
        started, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - started
        return self._last - started

    def follow(self, **calls: shoal.Future[Any]) -> float:
        """Time calls that each wait for the one before, without bringing their results to the driver."""
        seconds = 0.0
        for phase, call in calls.items():
            next(shoal.as_completed([call]))
            seconds += self.lap(phase)
        return seconds


def say(line: str) -> None:
    print(line, flush=True)  # progress must show through a pipe too


def show_step(step: int, steps: int, stats: StepStats, seconds: float) -> None:
    say(
        f"step {step:{len(str(steps))}}/{steps}  reward {stats.reward:.2f}  length {stats.length:.1f}  "
        f"gradient {stats.gradient_norm:5.2f}  {seconds:5.1f} s"
    )


def show_answers(correct: int, first: Problem, completion: str) -> None:
    say(
        f"  {correct} right. The first: {_tail(first.prompt)} -> {_tail(completion)} (answer: {first.answer})"
    )


def show_result(result: Result) -> None:
    total = sum(result.seconds.values())
    say(f"\nWhere the {total:.1f} s went:")
    for phase, seconds in result.seconds.items():
        say(f"  {phase:9}{seconds:7.1f} s {seconds / total:6.1%}")
    before, after = result.accuracy_before, result.accuracy_after
    say(f"\nHeld-out accuracy: {before:.1%} -> {after:.1%} ({100 * (after - before):+.1f} points)")
    say(f"Saved the model in {result.folder}")


def _tail(text: str, width: int = 32) -> str:
    return repr(text if len(text) <= width else "..." + text[-width:])
