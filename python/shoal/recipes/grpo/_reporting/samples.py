"""The episodes that a run keeps for people to read, in its folder and for the dashboard."""

from pathlib import Path
from typing import Any

import shoal
from shoal.recipes._metrics import SAMPLES_FILE, StepLog
from shoal.recipes.grpo._data.problem import Message, Problem
from shoal.recipes.grpo._episodes.summary import Shown, Summary

_MOST_LOGGED = 24  # of a step, for the dashboard


class Samples:
    def __init__(self, folder: Path, is_interactive: bool) -> None:
        self.path, self._is_interactive = folder / SAMPLES_FILE, is_interactive
        self._log = StepLog(self.path)

    def add(self, step: int, split: str, summary: Summary) -> None:
        """The first group's episodes, and all that failed or whose reward did."""
        scores = summary.scores
        for index, (place, shown) in enumerate(summary.digest.shown.items()):
            assignment = summary.assignments[place[0]]
            problem = assignment.problem
            failure = scores.failures.get(place) or scores.episode_failures.get(place)
            reward = None if failure else float(scores.rewards[place])
            line: dict[str, Any] = {
                "split": split,
                "system": problem.system,
                "prompt": problem.prompt,
                "answer": problem.answer,
                "completion": shown.text,
                "truncated": shown.is_truncated,
                **({"messages": shown.messages, "ending": shown.ending} if self._is_interactive else {}),
                "failure": failure,
                "reward": reward,
                "extra": scores.extras.get(place),
            }
            self._log.add(step, {name: value for name, value in line.items() if value is not None})
            if index < _MOST_LOGGED:
                shoal.log_episode(
                    step,
                    shown.messages or _single_turn(problem, shown),
                    reward=reward,
                    ending=shown.ending,
                    split=split,
                    group=assignment.position,
                    row=problem.place,
                    answer=problem.answer,
                    error=failure,
                    rewards={name: one[place] for name, one in scores.parts.items()},
                    extra=scores.extras.get(place),
                    counts=shown.counts,
                    seconds=shown.seconds,
                )


def _single_turn(problem: Problem, shown: Shown) -> list[Message]:
    system = [{"role": "system", "content": problem.system}] if problem.system else []
    asked = (
        [{"role": "user", "content": problem.prompt}] if isinstance(problem.prompt, str) else problem.prompt
    )
    reply = {"role": "assistant", "content": shown.text, "versions": shown.versions, "tokens": shown.tokens}
    return [*system, *asked, *[reply] * bool(shown.tokens)]
