"""A user's file that is not on the workers' path."""

import enum
import functools
from dataclasses import dataclass
from typing import Generic, NewType, TypeVar

T = TypeVar("T")
Score = NewType("Score", int)

BONUS = 1


def reward(x: Score) -> Score:
    return x + BONUS


def set_bonus(bonus):
    global BONUS
    BONUS = bonus


@functools.lru_cache(64)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def insort(_):
    return "the driver's"


class Level(enum.Enum):
    HARD = 2


@dataclass
class Scores(Generic[T]):
    values: list[T]


class Unfair(Exception):
    def __init__(self, level):
        super().__init__("too hard")
        self.level = level


class Grader:
    def __init__(self, level):
        self.level = level

    def grade(self, scores):
        assert isinstance(scores, Scores)
        return Scores([reward(value * self.level.value) for value in scores.values])

    def refuse(self):
        raise Unfair(self.level)
