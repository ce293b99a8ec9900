"""Rows of text with commas, semicolons or tabs between its cells."""

import csv
import itertools
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes._console import warn
from shoal.recipes._tables.row import Malformed, Row, plain, repeated_name

_DELIMITERS = ",;\t"
_LONGEST_TITLE = 20  # rows above a header


def read(path: Path, text: str, wanted: Collection[str], advice: str) -> Iterator[Row | Malformed]:
    if not text or text.isspace():
        return
    csv.field_size_limit(sys.maxsize)
    lines = text.split("\n")
    delimiter, first, names = _header(path, lines, wanted, advice)
    if fault := repeated_name(filter(None, names)):
        raise BadInput(f"{path}, line {first}: {fault}")
    if any(line.strip(_DELIMITERS + " ") for line in lines[: first - 1]):
        warn(f"{path}: the header is on line {first}; what is above it counts as a title")

    header = list(map(plain, names))
    for record in _records(str(path), lines, first, delimiter):
        if isinstance(record, Malformed):
            yield record
            continue
        place, cells = record
        if len(cells) != len(names) and (len(cells) < len(names) or "".join(cells[len(names) :]).strip()):
            hint = f"Put text that holds {delimiter!r} in double quotes"
            if len(cells) < len(names):
                hint = f"The row is {delimiter.join(cells)[:60]!r}"
            yield Malformed(place, f"{len(cells)} cells, and the header has {len(names)}. {hint}")
        elif all(plain(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, header, strict=False)):
            yield Malformed(place, "the header again. Remove it")
        else:
            columns = dict(zip(names, cells, strict=False))
            columns.pop("", None)
            yield Row(place, columns, delimiter, "" if names[0] else cells[0])


def _header(path: Path, lines: list[str], wanted: Collection[str], advice: str) -> tuple[str, int, list[str]]:
    """Its delimiter, line and names. Of several candidates, a title has the fewest cells."""
    found = []
    for delimiter in _DELIMITERS:
        for number, line in enumerate(lines[: _LONGEST_TITLE + 1], start=1):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(plain(cell) in wanted for cell in cells):
                while not cells[-1].strip():
                    cells.pop()
                found.append((delimiter, number, [cell.strip() for cell in cells]))
    if not found:
        first = next(filter(str.strip, lines))[:200]
        raise BadInput(
            f"{path}, line 1: no header with a {' or '.join(map(repr, wanted))} column (found {first!r}). "
            f"Add one{advice and ', or '}{advice}"
        )
    # Not a later row of data that happens to hold such a word.
    several = [header for header in found if sum(map(bool, header[2])) > 1]
    return min(several or found, key=lambda header: header[1])


def _records(
    path: str, lines: list[str], skipped: int, delimiter: str
) -> Iterator[tuple[str, list[str]] | Malformed]:
    """The place and the cells of each record that is not blank. One may take several lines."""
    rest = (line + "\n" for line in itertools.islice(lines, skipped, None))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    while (start := skipped + reader.line_num + 1) <= len(lines):
        place = f"{path}, line {start}"
        try:
            cells = next(reader)
        except csv.Error as error:
            fault = Malformed(place, f"{error}. Look for a stray quotation mark")
            if skipped + reader.line_num > start or lines[start - 1].count('"') % 2:
                raise BadInput(str(fault)) from None  # the next line may be the middle of a cell
            yield fault
            continue
        # Many writers of such files never quote, so there a quotation mark could swallow rows.
        is_long = skipped + reader.line_num > start
        if is_long and delimiter == "\t" and any(re.search(r"\t.*\n", cell) for cell in cells):
            raise BadInput(
                f"{place}: a quotation mark takes in the next rows. If that is meant, use JSON Lines"
            )
        if any(map(str.strip, cells)):
            yield place, cells
