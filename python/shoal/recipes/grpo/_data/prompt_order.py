"""Deals the training prompts to steps, and knows where a resumed run goes on."""

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._options import Options


class PromptOrder:
    """Prompts form one endless sequence, each pass shuffled anew.

    Later steps may have drawn theirs before a step draws again, so the used ones need not be a prefix.
    """

    def __init__(
        self, problems: list[Problem], options: Options, done: int = 0, place: Mapping[str, Any] = {}
    ) -> None:
        """`place` is `place_after(done)`. Without one, each step took `options.prompts`."""
        self._options, self._done = options, done
        self._next = start = int(place.get("next", done * options.prompts))
        self._unused = unused = set(place.get("unused", ()))
        self._drawn: dict[int, list[int]] = {}  # positions, by step
        rng = random.Random(options.seed)
        passes = (rng.sample(problems, len(problems)) for _ in itertools.count())
        sequence = enumerate(itertools.chain.from_iterable(passes))
        self._left = ((at, problem) for at, problem in sequence if at >= start or at in unused)

    def batches(self) -> Iterator[tuple[int, list[Problem]]]:
        """Each step's number and problems."""
        for step in range(self._done + 1, self._options.steps + 1):
            yield step, self.draw(step, self._options.prompts)

    def draw(self, step: int, count: int) -> list[Problem]:
        drawn = dict(itertools.islice(self._left, count))
        self._drawn.setdefault(step, []).extend(drawn)
        self._unused.difference_update(drawn)
        self._next = max(self._next, max(drawn) + 1)
        return list(drawn.values())

    def place_after(self, done: int) -> dict[str, Any]:
        """For a checkpoint. What later steps have drawn goes back."""
        self._drawn = {step: drawn for step, drawn in self._drawn.items() if step > done}
        return {"next": self._next, "unused": sorted(self._unused.union(*self._drawn.values()))}
