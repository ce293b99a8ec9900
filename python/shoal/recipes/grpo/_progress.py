"""What a run returns, its clock, and its way to the terminal."""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO


@dataclass(frozen=True)
class Result:
    score_before: float  # the mean reward of greedy answers to the held-out prompts, as this run began
    score_after: float
    reward_failures: int  # completions that were left out
    model: Path  # the saved model's folder
    seconds: dict[str, float]  # by phase


class Stopwatch:
    """Divides the run's wall time among its phases, leaving none out."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        started, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - started


def say(text: str) -> None:
    print(_harmless(text, sys.stdout), flush=True)  # progress must show through a pipe too


def warn(text: str) -> None:
    print(_harmless(text, sys.stderr), file=sys.stderr, flush=True)


def _harmless(text: str, stream: TextIO) -> str:
    """Prompts, completions and errors may hold a terminal's control codes, or what its encoding lacks."""
    encoding = stream.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
