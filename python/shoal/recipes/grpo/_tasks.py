"""What to train on and what to hold out: the built-in look-ups, or a prompt file."""

import hashlib
import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._prompt_file import Problem, read_problems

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

    def digest(self) -> str:
        digest = hashlib.sha256()
        for problem in self.train + self.held_out:
            digest.update(json.dumps([problem.prompt, problem.answer, problem.columns], default=str).encode())
        return digest.hexdigest()


def load_task(options: Options) -> Task:
    rng = random.Random(options.seed)
    if options.data is None:
        return _look_ups(options.held_out, rng)
    return _from_file(options.data, options, rng)


def _look_ups(held_out: int, rng: random.Random) -> Task:
    """`Ann=7 Bob=2 Eva=5. Bob=` has the answer 2. No held-out name appears in training."""
    names = _NAMES.split()
    rng.shuffle(names)
    unseen = [_look_up(names[:_HELD_OUT_NAMES], rng) for _ in range(held_out)]
    seen = [_look_up(names[_HELD_OUT_NAMES:], rng) for _ in range(_TRAINING_LOOK_UPS)]
    return Task("built-in look-ups", seen, unseen)


def _look_up(names: list[str], rng: random.Random) -> Problem:
    facts = list(zip(rng.sample(names, _FACTS), rng.sample(range(10), _FACTS), strict=True))
    asked, answer = rng.choice(facts)
    prompt = " ".join(f"{name}={digit}" for name, digit in facts) + f". {asked}="
    return Problem(prompt, str(answer), {"answer": str(answer)}, "a built-in look-up")


def _from_file(path: Path, options: Options, rng: random.Random) -> Task:
    # Rows that repeat a prompt stay on one side, or accuracy would reward memorising.
    by_prompt: dict[str, list[Problem]] = {}
    for problem in read_problems(path, options):
        by_prompt.setdefault(" ".join(str(problem.prompt).casefold().split()), []).append(problem)
    repeats = list(by_prompt.values())
    if len(repeats) < 2:
        raise BadInput(f"{path} has only one distinct prompt; one to train on and one to hold out are needed")
    rng.shuffle(repeats)
    cut = min(options.held_out, len(repeats) // 2)
    return Task(
        str(path),
        train=[problem for rows in repeats[cut:] for problem in rows],
        held_out=[problem for rows in repeats[:cut] for problem in rows],
    )
