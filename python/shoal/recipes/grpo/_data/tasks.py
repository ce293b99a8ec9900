"""What to train on and what to hold out: a built-in task, or a prompt file."""

import functools
import hashlib
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from shoal.recipes import BadInput
from shoal.recipes._console import warn
from shoal.recipes.grpo._data.cells import squeezed
from shoal.recipes.grpo._data.problem import NO_PROMPT, Problem
from shoal.recipes.grpo._data.prompt_file import PromptFile
from shoal.recipes.grpo._data.word_problems import Fillers, word_problem
from shoal.recipes.grpo._options import Options

_NAMES = """
    Adam Alan Alex Alice Amy Andy Ann Anna Ben Beth Bill Bob Carl Carol Chris Dan Dave Diana Ed Emma Eric Eva
    Frank Fred Gary Grace Greg Hans Harry Helen Henry Ian Jack Jane Jim Joe John Julia Kate Ken Kim Laura Lee
    Leo Lily Lisa Lucy Maria Mark Mary Max Maya Mike Nick Oscar Paul Peter Ray Rose Ruth Ryan Sam Sara Tim
"""
_HELD_OUT_NAMES = 16
_TRAINING_LOOK_UPS = 2000
_FACTS = 3  # in a prompt
_TRAINING_WORD_PROBLEMS = 500
_TRAINING_GAMES = 10_000


@dataclass(frozen=True)
class Task:
    name: str
    train: list[Problem]
    held_out: list[Problem]
    first: Problem  # in the file's order
    held_out_name: str | None = None  # if they have a file of their own

    @property
    def longest_prompt(self) -> int:
        return max(len(problem.tokens) for problem in self.train + self.held_out)

    @property
    def columns(self) -> dict[str, set[str]]:
        """The names that any row has, for each file."""
        files = {self.name: self.train + self.held_out}
        if self.held_out_name:
            files = {self.name: self.train, self.held_out_name: self.held_out}
        return {file: {name for row in rows for name in row.columns} for file, rows in files.items()}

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
    """Nothing that is drawn for a held-out prompt, be it a name or a long number, is drawn in training."""
    rng, names, held_out = random.Random(options.seed), _NAMES.split(), cast(int, options.held_out)
    rng.shuffle(names)
    if options.environment:
        games = [encoded(game(number, options)) for number in range(held_out + _TRAINING_GAMES)]
        return Task(options.environment, games[held_out:], games[:held_out], games[0])
    if options.task == "look-up":
        unseen = [encoded(_look_up(names[:_HELD_OUT_NAMES], rng)) for _ in range(held_out)]
        seen = [encoded(_look_up(names[_HELD_OUT_NAMES:], rng)) for _ in range(_TRAINING_LOOK_UPS)]
        return Task("built-in look-ups", seen, unseen, seen[0])

    to_hold_out, to_train = Fillers.split(names, rng)
    seen = [encoded(word_problem(to_train, rng)) for _ in range(_TRAINING_WORD_PROBLEMS)]
    unseen = [encoded(word_problem(to_hold_out, rng)) for _ in range(held_out)]
    return Task("built-in word problems", seen, unseen, seen[0])


def game(number: int, options: Options) -> Problem:
    """For an environment that makes its own problems. A class is given the row that TRL would give it."""
    row: dict[str, Any] = {"seed": number} if options.server else {"prompt": NO_PROMPT}
    return Problem(NO_PROMPT, None, place="a row with no columns", row=row)


def _look_up(names: list[str], rng: random.Random) -> Problem:
    """`Ann=7 Bob=2 Eva=5. Bob=` has the answer 2."""
    facts = list(zip(rng.sample(names, _FACTS), rng.sample(range(10), _FACTS), strict=True))
    asked, answer = rng.choice(facts)
    prompt = " ".join(f"{name}={digit}" for name, digit in facts) + f". {asked}="
    return Problem(prompt, str(answer), {"answer": str(answer)}, "a built-in look-up")


def task_of(
    file: PromptFile,
    options: Options,
    encoded: Callable[[Problem], Problem],
    held_out: PromptFile | None = None,
) -> Task:
    """`encoded` raises `BadInput` for a row that the model cannot take."""
    problems = _usable(file, options, encoded)
    if held_out:
        unseen = _by_prompt(_usable(held_out, options, encoded), options)[: options.held_out]
        measured = [problem for rows in unseen for problem in rows]
        # By tokens too, since one file may have as text what the other has as messages.
        keys, tokens = (
            set(map(_key, measured)),
            {tuple(one.tokens) for one in measured if one.tokens and not one.row},
        )
        train = [one for one in problems if _key(one) not in keys and tuple(one.tokens) not in tokens]
        if not train:
            raise BadInput(
                f"every prompt of {file.path} is in {held_out.path} too, which leaves none to train on. "
                "Leave out --eval-data to have some held out"
            )
        if leaked := len(problems) - len(train):
            warn(
                f"Not training on {leaked:,} of the rows of {file.path}, as {held_out.path} has their prompts"
            )
        return Task(str(file.path), train, measured, train[0], str(held_out.path))

    repeats = _by_prompt(problems, options)
    if len(repeats) < 2:
        raise BadInput(
            f"{file.path} has only one distinct prompt; one to train on and one to hold out are needed"
        )
    cut = min(cast(int, options.held_out), len(repeats) // 2)
    return Task(
        str(file.path),
        train=[problem for rows in repeats[cut:] for problem in rows],
        held_out=[problem for rows in repeats[:cut] for problem in rows],
        first=problems[0],
    )


def _usable(file: PromptFile, options: Options, encoded: Callable[[Problem], Problem]) -> list[Problem]:
    problems = []
    for problem in file.problems:
        with file.bad_rows.noting(problem.place):
            problems.append(encoded(problem))
    file.bad_rows.settle(len(problems), skip=options.skip_bad_rows)
    return problems


def _by_prompt(problems: list[Problem], options: Options) -> list[list[Problem]]:
    """Shuffled. Rows that repeat a prompt stay on one side, or accuracy would reward memorising."""
    by_prompt: dict[tuple[str, str | None], list[Problem]] = {}
    for problem in problems:
        by_prompt.setdefault(_key(problem), []).append(problem)
    repeats = list(by_prompt.values())
    random.Random(options.seed).shuffle(repeats)
    return repeats


def _key(problem: Problem) -> tuple[str, str | None]:
    """An environment or an agent may make different problems of rows with one prompt."""
    return squeezed(str(problem.row or problem.prompt)), problem.system
