"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Iterable
from decimal import Decimal

from shoal.recipes import BadInput

# Not "NA", "None" or "null", each of which is the answer to some question.
_MISSING = re.compile(r"(?i:n/a)|NaN|nan|<NA>|#N/A|#(DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?")
_TO_ASCII = {ord("\N{MINUS SIGN}"): "-"} | {ord(sign) + 0xFEE0: sign for sign in "0123456789+-.,"}
_GROUPING = "'\u2019\u00a0\u2009\u202f"  # apostrophes, and spaces that do not part two numbers
_FORMS = {
    mark: re.compile(
        rf"""(?P<whole> [+-]? (?=[{mark}]?\d)
                (?: \d* | [1-9]\d{{0,2}} (?P<gap>[{other}{_GROUPING}]) \d{{3}} (?: (?P=gap)\d{{3}} )* ) )
             (?: [{mark}] (?P<fraction>\d*) )?
             (?P<exponent> [eE][+-]?\d{{1,3}} )?""",
        re.VERBOSE | re.ASCII,
    )
    for mark, other in (".,", ",.")
}


def is_missing(cell: str) -> bool:
    """Whether it is what people, pandas or a spreadsheet write where there is no value."""
    return bool(_MISSING.fullmatch(cell.strip()))


def read_number(cell: str, delimiter: str | None, mark: str | None = None) -> Decimal | None:
    """The number, or None for other text. Raises `BadInput` if the cell is ambiguous, or `is_missing`.

    `delimiter` is the row's, and `mark` is the `decimal_mark` of the cell's neighbours. Without a mark,
    a comma may be decimal only among semicolons or tabs, and a point part thousands only among semicolons.
    """
    if is_missing(cell):
        raise BadInput(f"{cell.strip()!r} stands for a missing value")
    readings = _readings(cell)
    if mark in readings:
        return readings[mark]
    if not (mark or delimiter == ";" or (delimiter == "\t" and "," in cell)):
        return readings.get(".")
    if len(values := sorted(set(readings.values()), key=abs)) > 1:
        small, large = values
        raise BadInput(
            f"{cell.strip()!r} may be a fraction or the whole number {large:f}. Write {small:f}0 or {large:f}"
        )
    return values[0] if values else None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The point or the comma, if some cells can only be read with it, and none only with the other."""
    marks = {mark for readings in map(_readings, cells) if len(readings) == 1 for mark in readings}
    return marks.pop() if len(marks) == 1 else None


def _readings(cell: str) -> dict[str, Decimal]:
    """Its value with each decimal mark that fits."""
    text, readings = cell.translate(_TO_ASCII).strip(), {}
    for mark, form in _FORMS.items():
        if parts := form.fullmatch(text):
            whole = parts["whole"].replace(parts["gap"] or " ", "")
            readings[mark] = Decimal(f"{whole}.{parts['fraction'] or ''}{parts['exponent'] or ''}")
    return readings
