"""What to train on and what to hold out: the built-in look-ups, or a prompt file."""

import functools
import hashlib
import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shoal.recipes import BadInput
from shoal.recipes.grpo._cells import squeezed
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._problem import Problem
from shoal.recipes.grpo._prompt_file import PromptFile

_NAMES = """
    Adam Alan Alex Alice Amy Andy Ann Anna Ben Beth Bill Bob Carl Carol Chris Dan Dave Diana Ed Emma Eric Eva
    Frank Fred Gary Grace Greg Hans Harry Helen Henry Ian Jack Jane Jim Joe John Julia Kate Ken Kim Laura Lee
    Leo Lily Lisa Lucy Maria Mark Mary Max Maya Mike Nick Oscar Paul Peter Ray Rose Ruth Ryan Sam Sara Tim
"""
_HELD_OUT_NAMES = 16
_TRAINING_LOOK_UPS = 2000
_FACTS = 3  # in a prompt


@dataclass(frozen=True)
class Task:
    name: str
    train: list[Problem]
    held_out: list[Problem]
    first: Problem  # in the file's order

    @property
    def longest_prompt(self) -> int:
        return max(len(problem.tokens) for problem in self.train + self.held_out)

    @property
    def columns(self) -> set[str]:
        return {name for problem in self.train + self.held_out for name in problem.columns}

    def batches(self, options: Options, after: int = 0) -> Iterator[tuple[int, list[Problem]]]:
        """Each step's number and problems, from those after step `after`. Each pass is shuffled anew."""
        rng = random.Random(options.seed)
        passes = (rng.sample(self.train, len(self.train)) for _ in itertools.count())
        problems = itertools.islice(itertools.chain.from_iterable(passes), after * options.prompts, None)
        for step in range(after + 1, options.steps + 1):
            yield step, list(itertools.islice(problems, options.prompts))

    @functools.cached_property
    def digest(self) -> str:
        """Checkpoints hold it, so what goes into it is part of their format."""
        digest = hashlib.sha256()
        for problem in self.train + self.held_out:
            parts = [
                problem.prompt,
                problem.answer,
                problem.columns,
                *filter(None, [problem.system, problem.tools]),
            ]
            digest.update(json.dumps(parts, default=str).encode())
        return digest.hexdigest()


def built_in_task(options: Options, encoded: Callable[[Problem], Problem] = lambda problem: problem) -> Task:
    """`Ann=7 Bob=2 Eva=5. Bob=` has the answer 2. No held-out name appears in training."""
    rng, names = random.Random(options.seed), _NAMES.split()
    rng.shuffle(names)
    unseen = [encoded(_look_up(names[:_HELD_OUT_NAMES], rng)) for _ in range(options.held_out)]
    seen = [encoded(_look_up(names[_HELD_OUT_NAMES:], rng)) for _ in range(_TRAINING_LOOK_UPS)]
    return Task("built-in look-ups", seen, unseen, seen[0])


def _look_up(names: list[str], rng: random.Random) -> Problem:
    facts = list(zip(rng.sample(names, _FACTS), rng.sample(range(10), _FACTS), strict=True))
    asked, answer = rng.choice(facts)
    prompt = " ".join(f"{name}={digit}" for name, digit in facts) + f". {asked}="
    return Problem(prompt, str(answer), {"answer": str(answer)}, "a built-in look-up")


def task_of(file: PromptFile, options: Options, encoded: Callable[[Problem], Problem]) -> Task:
    """`encoded` raises `BadInput` for a row that the model cannot take."""
    problems = []
    for problem in file.problems:
        with file.bad_rows.noting(problem.place):
            problems.append(encoded(problem))
    file.bad_rows.settle(len(problems), skip=options.skip_bad_rows)

    # Rows that repeat a prompt stay on one side, or accuracy would reward memorising.
    by_prompt: dict[tuple[str, str | None], list[Problem]] = {}
    for problem in problems:
        by_prompt.setdefault((squeezed(str(problem.prompt)), problem.system), []).append(problem)
    repeats = list(by_prompt.values())
    if len(repeats) < 2:
        raise BadInput(
            f"{file.path} has only one distinct prompt; one to train on and one to hold out are needed"
        )
    random.Random(options.seed).shuffle(repeats)
    cut = min(options.held_out, len(repeats) // 2)
    return Task(
        str(file.path),
        train=[problem for rows in repeats[cut:] for problem in rows],
        held_out=[problem for rows in repeats[:cut] for problem in rows],
        first=problems[0],
    )
