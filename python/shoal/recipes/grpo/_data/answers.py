"""The built-in rewards: whether a completion gives the expected answer."""

import functools
import logging
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from shoal.recipes.grpo._data.statements import Statements, statements_of

_NUMBER = re.compile(
    r"""
    (?: (?<![\w)]) - )?                            # a sign, but not the minus of "5-3"
    [$€£¥]?
    (?: (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ )     # "1,234" is one number, "1,2" is two
        (?: \.\d+ )?
      | (?<![\w.]) \.\d+ )
    (?: [eE][+-]?\d{1,3} \b | / [1-9]\d* )?
    (?: [ ]? (?: % | percent\b | [€£¥°] ) )?
    """,
    re.VERBOSE | re.ASCII,
)
_WITH_UNIT = re.compile(rf"({_NUMBER.pattern}) (?: [ ] [a-z]{{2,}} )*", _NUMBER.flags)
_OPENING_NUMBER = re.compile(rf"{_WITH_UNIT.pattern} (?: $ | (?: [.,;][ ] | [ ]\( ) [^\W\d] )", _NUMBER.flags)
_OPENING_VERDICT = re.compile(r"(?i)\W*(yes|no|true|false)[*_]*[,.!]\s")
# What makes a number a mere part of a formula, as the 2 of `\frac{1}{2}` or of `2\pi`.
_FORMULA_BEFORE = re.compile(r"(\^\{?|\}\{|sqrt[{(]?|√|\\frac)$")
_FORMULA_AFTER = re.compile(r" ?(\\pi|\\sqrt|π|√)|\^[\w{]")
_CHOICE = re.compile(
    r"""(?i: option[ ] | choice[ ] )? [(\[]? (?P<letter> [A-Z] | [a-z](?=\)?$) )
        (?! \)?,?[ ]? (?: or\b | and\b | / | , ) [ ]? \(? [A-Z]\b )    # "A or B" is no choice
        (?! \W* is [ ] (?: not | wrong | incorrect ) \b )
        (?: [)\]]?$ | \)?[.:,](?:[ ]|$) | \)[ ] | [ ](?: [-(] | (?:because|since|is|which)\b ) )""",
    re.VERBOSE,
)
_LISTED_CHOICE = re.compile(r"^\W*[A-Z][.):]", re.MULTILINE)
_SPELLINGS = {
    r"\\(?:left|right)(?![a-z])|\\! ?|\\displaystyle": "",
    r"\^(\{\\circ\}|\\circ)": "°",
    r"\\[dt]frac": r"\\frac",
    r"\\([$%])|\{(,)\}": r"\1\2",
    r"\N{MINUS SIGN}|(?<![\w)])\N{EN DASH}(?=\d)": "-",
    r"(?<=\d)(?:\\,|[\xa0\u2009\u202f])(?=\d{3}\b)": ",",
    r"[\u2018\u2019]": "'",
}
_DRESSING = re.compile(r"\\(?:text\w*|math(?:rm|bf)|mbox)\{([^{}]*)\}")
_AROUND = re.compile(r"^(?:[\s*_`\"“$]|\\[(\[]|#+ )+")
_AROUND_END = ' *_`"”$.。'


def is_correct(
    completion: str, answer: str | Sequence[str], *, truncated: bool = False, by_maths: bool = False
) -> bool:
    """Whether it gives the answer, or one of several. docs/grpo.md has the rules.

    `by_maths` has math-verify read every completion, in place of taking its last number.
    """
    said = statements_of(_normalised(completion), truncated=truncated)
    expected = [_result(one) for one in ([answer] if isinstance(answer, str) else answer)]
    letters = {choice[1] for one in expected if (choice := re.fullmatch(r"\(?([A-Z])\)?", _bare(one)))}
    if letters and _plain(said.boxed or said.labelled or said.text) in map(_plain, expected):
        return True  # the choice "E. coli" is not the choice E
    if letters and (letter := _chosen_letter(said)):
        return letter in letters
    if letters and _LISTED_CHOICE.match(said.last_line):  # it only repeats the choices
        return False
    return any(_gives(said, one, by_maths) for one in expected)


def can_be_earned(answer: str, *, by_maths: bool) -> bool:
    """Whether a completion that gives this answer as a model would, on a line or in a box, is correct."""
    result = _result(answer)
    line = rf"\boxed{{{result}}}" if _is_formula(result) else result.rpartition("\n")[2]
    return is_correct(line, answer, by_maths=by_maths)


def number_in(answer: str) -> Fraction | None:
    """Its value, if the rewards take all of it for a number."""
    return _value(answer) if _NUMBER.fullmatch(answer) else None


def _result(answer: str) -> str:
    """Of a worked solution; all of it if it marks none."""
    said = statements_of(_normalised(answer), truncated=False)
    is_last = said.labelled and said.last_line.endswith(said.labelled)
    return said.boxed or (said.labelled if is_last else said.text)


def _gives(said: Statements, answer: str, by_maths: bool) -> bool:
    plain = _plain(answer)
    if _NUMBER.fullmatch(plain):
        if number := _stated_number(said) or (not by_maths and _last_number(said)):
            return _same_number(number, plain)
        return bool(said.boxed or by_maths or _NUMBER.search(said.text)) and _equal_in_maths(said, answer)
    if any(_plain(one) == plain for one in said.candidates):
        return True
    if not (said.boxed or said.marked or said.is_truncated):
        verdict = _OPENING_VERDICT.match(said.labelled or said.text)
        if verdict and verdict[1].casefold() == plain:
            return True
    is_maths = _is_formula(answer) or (by_maths and not plain.replace(" ", "").isalpha())
    return is_maths and _equal_in_maths(said, answer)


def _stated_number(said: Statements) -> str | None:
    if said.boxed:
        number = _WITH_UNIT.fullmatch(_plain(said.boxed))
        return number and number[1]
    marked = _plain(said.marked)
    numbers = (
        (_NUMBER if said.is_truncated else _WITH_UNIT).fullmatch(marked),
        _NUMBER.fullmatch(_plain(said.text)),
        said.is_declared and _OPENING_NUMBER.match(_bare(said.labelled.replace("*", ""))),
        _WITH_UNIT.fullmatch(said.set_off),
    )
    return next((number[number.lastindex or 0] for number in numbers if number), None)


def _last_number(said: Statements) -> str | None:
    if said.boxed or said.is_truncated or not (numbers := list(_NUMBER.finditer(said.text))):
        return None
    start, end = numbers[-1].span()
    is_part = _FORMULA_BEFORE.search(said.text[:start]) or _FORMULA_AFTER.match(said.text[end:])
    return None if is_part else numbers[-1][0]


def _chosen_letter(said: Statements) -> str | None:
    stated = [said.boxed] if said.boxed else [said.marked, said.labelled, said.set_off]
    lines = said.text.splitlines()
    if not said.boxed and len(_LISTED_CHOICE.findall(said.text)) < 2:  # not where it goes through them all
        stated += [said.last_line, said.predicate, *lines[:1]]
    if said.is_truncated and not said.boxed:
        stated = [said.marked, said.text if len(_bare(said.text)) <= len("(A)") else ""]
    choices = (_CHOICE.match(re.sub(r"[*$]", "", _bare(one))) for one in stated)
    return next((choice["letter"].upper() for choice in choices if choice), None)


def _same_number(first: str, second: str) -> bool:
    """50% is both 50 and 0.5, but not 0.5%."""
    percent, other = sorted((first, second), key=_is_percent, reverse=True)
    scales = (1, 100) if _is_percent(percent) and not _is_percent(other) else (1,)
    return any(_value(percent) == _value(other) * scale for scale in scales)


def _is_percent(number: str) -> bool:
    return number.endswith(("%", "percent"))


def _value(number: str) -> Fraction:
    top, _, bottom = re.sub(r"percent|[^-+\d./eE]", "", number).partition("/")
    return Fraction(Decimal(top)) / Fraction(Decimal(bottom or 1))


def _is_formula(text: str) -> bool:
    """Not words, dates or codes, which math-verify would take for products and differences."""
    symbols = re.sub(r"\\(?:begin|end|text\w*|mbox)\{[^{}]*\}|\\[a-zA-Z]+", "\\\\", text)
    has_operator = re.search(r"[\\^=+*<>(\[]| - |\d[a-z]\b", _bare(symbols))
    return bool(has_operator and re.search(r"\w", text)) and not re.search(r"[^\W\d_]{3}", symbols)


def _equal_in_maths(said: Statements, answer: str) -> bool:
    # Of a truncated text only its mark can count, as `3+4` may be the start of anything.
    stated = [said.boxed or said.marked] if said.is_truncated else said.candidates
    formulas = [one for one in stated if one and (said.boxed or _is_formula(one) or _NUMBER.fullmatch(one))]
    texts = [rf"\boxed{{{one.strip('$ .')}}}" for one in formulas]
    if not (said.boxed or said.is_truncated):
        texts.append(said.text)
    expected = answer if answer.count("$") > 1 else f"${answer}$"
    return any(_math_verify().verify(_parsed(expected), _parsed(one), timeout_seconds=None) for one in texts)


@functools.lru_cache(64)  # a group shares its answer
def _parsed(text: str) -> Any:
    return _math_verify().parse(text.replace("°", r"^\circ"), parsing_timeout=None)


@functools.cache
def _math_verify() -> Any:
    import math_verify

    # Its own time limits would turn a hang into a wrong answer. It warns when they are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return math_verify


def _normalised(text: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return unicodedata.normalize("NFC", text)


def _bare(text: str) -> str:
    """Without the Markdown, quotation marks and LaTeX that only dress it."""
    text = " ".join(re.sub(r"(?<!\\)\\[ ,;]", " ", _DRESSING.sub(r" \1", text)).split())
    bare = _AROUND.sub("", text).rstrip(_AROUND_END).removesuffix("\\)").removesuffix("\\]").rstrip()
    return re.sub(r"^'(.+)'$|(?<=[^\W\d]{2})!$", r"\1", bare) or text


def _plain(text: str) -> str:
    """As it is compared. Spaces count only between two words or numbers."""
    return re.sub(r"(?<!\w) | (?!\w)", "", _bare(text).casefold())
