"""Decides whether a completion gives the expected answer."""

import re
from decimal import Decimal
from fractions import Fraction

_MARKER = "####"  # GSM8K's: the result follows it
_NUMBER = re.compile(
    r"""
    (?: (?<![\w)]) - )?                            # a sign, but not the minus of "5-3"
    \$?
    (?: (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ )     # "1,234" is one number, "1,2" is two
        (?: \.\d+ )?
      | (?<![\w.]) \.\d+ )
    (?: / [1-9]\d* )?
    """,
    re.VERBOSE | re.ASCII,
)


def final_answer(solution: str) -> str:
    """The result of a worked solution; all of it if it marks none."""
    return solution.rpartition(_MARKER)[2].strip()


def is_correct(completion: str, answer: str) -> bool:
    """A number is compared by value with the completion's last one; other answers with its last line.

    What follows the last `####` counts too, unless it is a Markdown heading.
    """
    completion, answer = (text.replace("\N{MINUS SIGN}", "-").strip() for text in (completion, answer))
    marked = final_answer(completion).partition("\n")[0] if _MARKER in completion else ""
    if _NUMBER.fullmatch(answer):
        numbers = _NUMBER.findall(marked if _NUMBER.fullmatch(_plain(marked)) else completion)
        return bool(numbers) and _value(numbers[-1]) == _value(answer)
    return _plain(answer) in (_plain(marked), _plain(completion.rpartition("\n")[2]))


def _value(number: str) -> Fraction:
    top, _, bottom = number.replace(",", "").replace("$", "").partition("/")
    return Fraction(Decimal(top)) / Fraction(Decimal(bottom or 1))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
