"""What to train on and what to hold out: the built-in look-ups, or a prompt file."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes.grpo.options import Options
from shoal.recipes.grpo.prompt_file import Problem, read_problems

_NAMES = """
    Adam Alan Alex Alice Amy Andy Ann Anna Ben Beth Bill Bob Carl Carol Chris Dan Dave Diana Ed Emma Eric Eva
    Frank Fred Gary Grace Greg Hans Harry Helen Henry Ian Jack Jane Jim Joe John Julia Kate Ken Kim Laura Lee
    Leo Lily Lisa Lucy Maria Mark Mary Max Maya Mike Nick Oscar Paul Peter Ray Rose Ruth Ryan Sam Sara Tim
"""
_HELD_OUT_NAMES = 16
_FACTS = 3  # in a prompt


@dataclass(frozen=True)
class Task:
    name: str
    train: list[Problem]
    held_out: list[Problem]

    def batches(self, size: int, seed: int) -> Iterator[list[Problem]]:
        """Training problems without end, shuffled anew for each pass."""
        rng = random.Random(seed)
        passes = (rng.sample(self.train, len(self.train)) for _ in itertools.count())
        problems = itertools.chain.from_iterable(passes)
        while True:
            yield list(itertools.islice(problems, size))


def load_task(options: Options) -> Task:
    rng = random.Random(options.seed)
    if options.data is None:
        return _look_ups(options.steps * options.prompts, options.held_out, rng)
    return _from_file(Path(options.data), options.held_out, rng)


def _look_ups(train: int, held_out: int, rng: random.Random) -> Task:
    """`Ann=7 Bob=2 Eva=5. Bob=` has the answer 2. No held-out name appears in training."""
    names = _NAMES.split()
    rng.shuffle(names)
    # Drawn first, so that runs of different lengths are measured on the same prompts.
    unseen = [_look_up(names[:_HELD_OUT_NAMES], rng) for _ in range(held_out)]
    seen = [_look_up(names[_HELD_OUT_NAMES:], rng) for _ in range(train)]
    return Task("built-in look-ups", seen, unseen)


def _look_up(names: list[str], rng: random.Random) -> Problem:
    facts = list(zip(rng.sample(names, _FACTS), rng.sample(range(10), _FACTS), strict=True))
    asked, answer = rng.choice(facts)
    return Problem(" ".join(f"{name}={digit}" for name, digit in facts) + f". {asked}=", str(answer))


def _from_file(path: Path, held_out: int, rng: random.Random) -> Task:
    # Rows that repeat a prompt stay on one side, or accuracy would reward memorising.
    by_prompt: dict[str, list[Problem]] = {}
    for problem in read_problems(path):
        by_prompt.setdefault(" ".join(problem.prompt.casefold().split()), []).append(problem)
    repeats = list(by_prompt.values())
    if len(repeats) < 2:
        raise BadInput(f"{path} has only one distinct prompt; one to train on and one to hold out are needed")
    rng.shuffle(repeats)
    cut = min(held_out, len(repeats) // 2)
    return Task(
        str(path),
        train=[problem for rows in repeats[cut:] for problem in rows],
        held_out=[problem for rows in repeats[:cut] for problem in rows],
    )
