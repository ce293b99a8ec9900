"""Decides whether a completion gives the expected answer."""

import re
from decimal import Decimal

_MARKER = "####"  # GSM8K's: the result follows it
_NUMBER = re.compile(
    r"""
    (?: (?<![\w)]) - )?                            # a sign, but not the minus of "5-3"
    \$?
    (?: (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ )     # "1,234" is one number, "1,2" is two
        (?: \.\d+ )?
      | (?<![\w.]) \.\d+ )
    """,
    re.VERBOSE | re.ASCII,
)


def final_answer(solution: str) -> str:
    """The result of a worked solution; all of it if it marks none."""
    return solution.rpartition(_MARKER)[2].strip()


def is_correct(completion: str, answer: str) -> bool:
    """A number is compared by value with the completion's last one; other answers with its last line.

    Where the completion has a `####`, the first number or line after it counts instead.
    """
    which = 0 if _MARKER in completion else -1
    result = final_answer(completion)
    if _NUMBER.fullmatch(answer):
        numbers = _NUMBER.findall(result)
        return bool(numbers) and _value(numbers[which]) == _value(answer)
    return bool(result) and _plain(result.splitlines()[which]) == _plain(answer)


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
