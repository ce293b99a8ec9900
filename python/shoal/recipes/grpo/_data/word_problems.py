"""The rows of `--task calculator`: arithmetic in words, on numbers too long for a small model."""

import random
from typing import Any, NamedTuple

from shoal.recipes.grpo._data.calculator import calculator
from shoal.recipes.grpo._data.problem import Message, Problem

_NUMBERS = range(1000, 10_000)
_THINGS = """
    apples beads bolts books bottles bricks buttons candles cards coins cups eggs hats jars keys lamps maps
    marbles nails pears pens plates ropes seeds shells socks spoons stamps stones tickets tiles toys
"""
_QUESTIONS = {
    "+": (
        "What is {a} plus {b}?",
        "Find the sum of {a} and {b}.",
        "{name} has {a} {things} and finds {b} more. How many are there now?",
        "One shop has {a} {things} and another has {b}. How many do they have together?",
        "{name} counts {a} {things} today and {b} tomorrow. How many is that in total?",
    ),
    "-": (
        "What is {a} minus {b}?",
        "Subtract {b} from {a}.",
        "A shop had {a} {things} and sold {b}. How many are left?",
        "{name} has {a} {things} and loses {b}. How many remain?",
        "Of {a} {things}, {name} gives away {b}. How many are left?",
    ),
    "*": (
        "What is {a} times {b}?",
        "Find the product of {a} and {b}.",
        "Each of {a} boxes holds {b} {things}. How many {things} are there?",
        "{name} makes {a} {things} a day for {b} days. How many is that?",
        "There are {a} rows of {b} {things} each. How many {things} are there?",
    ),
}
# With one example, SmolLM2-135M hardly ever calls the tool, and so has nothing to learn from.
_EXAMPLES = {"What is 52 times 17?": "52 * 17", "Joe had 64 cups and broke 28. How many has he?": "64 - 28"}


class Fillers(NamedTuple):
    """What goes into the questions."""

    names: list[str]
    things: list[str]
    numbers: list[int]

    @classmethod
    def split(cls, names: list[str], rng: random.Random) -> tuple["Fillers", "Fillers"]:
        """A quarter of each kind, and the rest."""
        kinds: list[list[Any]] = [names, _THINGS.split(), list(_NUMBERS)]
        kinds = [rng.sample(kind, len(kind)) for kind in kinds]
        return cls(*(one[: len(one) // 4] for one in kinds)), cls(*(one[len(one) // 4 :] for one in kinds))


def word_problem(fillers: Fillers, rng: random.Random) -> Problem:
    sign, (b, a) = rng.choice(list(_QUESTIONS)), sorted(rng.sample(fillers.numbers, 2))
    words = {"name": rng.choice(fillers.names), "things": rng.choice(fillers.things)}
    question = rng.choice(_QUESTIONS[sign]).format(a=a, b=b, **words)
    examples = [message for example in _EXAMPLES.items() for message in _solved(*example)]
    prompt, answer = [*examples, {"role": "user", "content": question}], calculator(f"{a} {sign} {b}")
    return Problem(prompt, answer, {"answer": answer}, "a built-in word problem")


def _solved(question: str, expression: str) -> list[Message]:
    call = {"name": calculator.__name__, "arguments": {"expression": expression}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "name": calculator.__name__, "content": calculator(expression)},
        {"role": "assistant", "content": calculator(expression)},
    ]
