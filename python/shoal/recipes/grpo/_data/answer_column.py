"""Reads the expected answers of a file."""

import re
from collections.abc import Iterable
from decimal import Decimal

from shoal.recipes import BadInput
from shoal.recipes._tables import decimal_mark, is_missing, read_number
from shoal.recipes.grpo._data.answers import number_in
from shoal.recipes.grpo._data.cells import describe, structure
from shoal.recipes.grpo._data.statements import final_answer

_QUANTITY = re.compile(r"(?s)[$€£¥]?\s*(?P<number>.*?)\s*(?:(?P<percent>%)|[$€£¥])?")
_ROUNDED = re.compile(r"-?\d[.,]\d{5}E\+(1[1-9]|[2-9]\d)")  # how a spreadsheet saves a long number
_DEBIT = re.compile(r"\((.+)\)|(.+)-")  # as accounts write a negative number
_NUMERAL = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?")
_PLACEHOLDERS = "", "na", "none", "null", "-", "--", "?", "tbd"  # answers, except among numbers
_LIST_NAMES = "text", "aliases"  # under which SQuAD and TriviaQA keep the accepted answers


class AnswerColumn:
    def __init__(self, values: Iterable[object], delimiter: str | None) -> None:
        """`delimiter` is a CSV file's. All the `values` together show what its decimal mark is."""
        self._delimiter = delimiter
        cells = [_split(str(value))[0] for value in values if not is_missing(str(value))]
        stated = [cell for cell in cells if cell.casefold() not in _PLACEHOLDERS]
        self._is_numeric = bool(stated) and all(map(_NUMERAL.fullmatch, stated))
        numbers = stated if delimiter in (";", "\t") else []
        self._mark = decimal_mark(numbers)
        mixes_marks = {decimal_mark([number]) for number in numbers} >= {".", ","}
        self._doubts_commas = mixes_marks or (delimiter == "," and self._is_numeric)

    def read(self, value: object, column: str) -> str | list[str]:
        """The answer, or the accepted ones. `column` is its name, for messages."""
        if self._delimiter and isinstance(value, str) and re.match(r"""\s*\[\s*["']""", value):
            value = structure(value)
        if isinstance(value, dict):
            names = [name for name in _LIST_NAMES if isinstance(value.get(name), list)]
            names = list(value) if len(value) == 1 else names
            if not names:
                raise BadInput(
                    f"the answer is an object of {', '.join(map(repr, value))}. Score it with --reward "
                    f"FILE.py:FUNCTION, or if one of them is what to say, add --answer-key {column}.NAME"
                )
            value = value[names[0]]
        if isinstance(value, bool):
            return ["true", "yes"] if value else ["false", "no"]
        if not isinstance(value, list):
            return self._cell(value)
        # SQuAD's spans, or a reply as messages.
        value = [one.get("text", one.get("content", one)) if isinstance(one, dict) else one for one in value]
        answers = [_text(one) for one in value if one not in (None, "")]
        if not answers:
            raise BadInput("the answer is empty")
        if len(set(value)) > 1 and not any(isinstance(one, str) for one in value):
            raise BadInput(
                "the answer is a list of numbers, which may be one answer or several accepted ones. "
                "Write it as one text, or as a list of texts"
            )
        return answers

    def _cell(self, value: object) -> str:
        answer = _text(value)
        if is_missing(answer) or (self._is_numeric and answer.casefold() in _PLACEHOLDERS):
            raise BadInput(
                f'the answer is {answer}, which stands for none. To mean that text, write ["{answer}"]'
            )
        if self._delimiter and _ROUNDED.fullmatch(answer):
            raise BadInput(f"the answer {answer!r} has lost digits in a spreadsheet. Format its cell as text")
        if self._delimiter and (debit := _DEBIT.fullmatch(answer)) and number_in(debit[1] or debit[2]):
            raise BadInput(f"the answer {answer!r} may be a negative number. If so, put a minus before it")
        text, percent = _split(answer)
        if self._doubts_commas and decimal_mark([text]) == ",":
            raise BadInput(
                f"the answer {answer!r} may be a number or a list. Give numbers a decimal point, "
                "and lists a space after the comma"
            )
        # A worked solution is prose, which a spreadsheet leaves alone.
        delimiter, mark = (self._delimiter, self._mark) if answer == str(value).strip() else (None, None)
        number = read_number(text, delimiter, mark)
        return answer if number is None or number == number_in(answer) else f"{number:f}{percent}"


def _split(cell: str) -> tuple[str, str]:
    """What may be a number, without its currency, and its percent sign."""
    parts = _QUANTITY.fullmatch(cell.strip())
    assert parts
    return parts["number"], parts["percent"] or ""


def _text(value: object) -> str:
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if is_number and (number := Decimal(str(value))).is_finite():
        return f"{number:f}"
    if not isinstance(value, str):
        raise BadInput(f"the answer must be text or a number, not {describe(value)}")
    if not (answer := final_answer(value)):
        raise BadInput("the answer is empty")
    return answer
