"""Deals out the training prompts, and knows where a resumed run goes on."""

import itertools
import random
from collections.abc import Iterable, Mapping
from typing import Any

from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._options import Options


class PromptOrder:
    """Prompts form one endless sequence, each pass shuffled anew.

    Groups are trained on as they finish, so the positions that are spent need not be a prefix.
    """

    def __init__(
        self, problems: list[Problem], options: Options, done: int = 0, place: Mapping[str, Any] = {}
    ) -> None:
        """`place` is from `place()` after step `done`. Without one, each step took `options.prompts`."""
        self._next = start = int(place.get("next", done * options.prompts))
        self._undrawn = undrawn = set(place.get("unused", ()))
        self._open: set[int] = set()
        rng = random.Random(options.seed)
        passes = (rng.sample(problems, len(problems)) for _ in itertools.count())
        sequence = enumerate(itertools.chain.from_iterable(passes))
        self._left = ((at, problem) for at, problem in sequence if at >= start or at in undrawn)

    @property
    def drawn(self) -> int:
        """Since the run's first step."""
        return self._next - len(self._undrawn)

    def draw(self, count: int) -> dict[int, Problem]:
        """By their positions."""
        drawn = dict(itertools.islice(self._left, count))
        self._open.update(drawn)
        self._undrawn.difference_update(drawn)
        self._next = max(self._next, max(drawn) + 1)
        return drawn

    def spend(self, positions: Iterable[int]) -> None:
        """A step has trained on these."""
        self._open.difference_update(positions)

    def place(self) -> dict[str, Any]:
        """For a checkpoint. What is drawn and not spent goes back."""
        return {"next": self._next, "unused": sorted(self._undrawn | self._open)}
