"""Rows from JSON Lines, JSON, CSV or parquet, each with its place in the file."""

import csv
import io
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.recipes import BadInput
from shoal.recipes._text_file import read_text

_EXAMPLE = '{"prompt": "What is 2 + 3?", "answer": "5"}'
_DELIMITERS = ",;\t"
_LONGEST_TITLE = 20  # rows above a header
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Row:
    place: str  # for messages
    columns: dict[str, Any]


def plain(name: str) -> str:
    """A column's name as it is compared."""
    return name.strip().casefold()


def read_rows(path: Path, header_names: Collection[str]) -> list[Row]:
    """Every row but blank ones. A CSV file's header is the row that has one of `header_names`."""
    match path.suffix.casefold():
        case ".parquet":
            rows = list(_parquet(path))
        case ".csv" | ".tsv":
            rows = list(_csv(path, read_text(path), header_names))
        case ".jsonl" | ".json" | ".ndjson":
            text = read_text(path)
            rows = list((_json_array if text.lstrip().startswith("[") else _json_lines)(path, text))
        case _:
            raise BadInput(f"cannot read {path}: its name must end in .jsonl, .json, .csv, .tsv or .parquet")
    if not rows:
        raise BadInput(f"{path} is empty")
    return rows


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
        rows = table.to_pylist()
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    _refuse_repeats(str(path), table.column_names)
    for number, columns in enumerate(rows, start=1):
        yield Row(f"{path}, row {number}", columns)


def _json_lines(path: Path, text: str) -> Iterator[Row]:
    # Not `splitlines`, which also cuts at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip():  # joined files keep each part's byte-order mark
            yield _json_row(f"{path}, line {number}", _parse(path, line, number))


def _json_array(path: Path, text: str) -> Iterator[Row]:
    items = _parse(path, text, 1)
    position, line, counted = text.index("[") + 1, 1, 0
    for item in items:  # a second pass, since the parser does not say where its items begin
        start = _BETWEEN_ITEMS.match(text, position).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        yield _json_row(f"{path}, line {line}", item)
        position = json.JSONDecoder().raw_decode(text, start)[1]


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise BadInput(f"{place}: not valid JSON ({cause}). A row looks like {_EXAMPLE}") from None
    except (ValueError, RecursionError) as error:  # a repeated key, too many digits, or too deep
        raise BadInput(f"{path}, line {first_line}: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common()[0][0]!r} is there twice")
    return value


def _json_row(place: str, value: object) -> Row:
    if not isinstance(value, dict):
        raise BadInput(f"{place}: not a JSON object. A row looks like {_EXAMPLE}")
    _refuse_repeats(place, value)
    return Row(place, value)


def _csv(path: Path, text: str, header_names: Collection[str]) -> Iterator[Row]:
    if not text.strip():
        return
    csv.field_size_limit(sys.maxsize)
    delimiter, first, names = _csv_header(path, text, header_names)
    _refuse_repeats(f"{path}, line {first}", filter(None, names))
    lines = text.split("\n")
    if any(line.strip(_DELIMITERS + " ") for line in lines[: first - 1]):
        print(f"{path}: the header is on line {first}; what is above it counts as a title", file=sys.stderr)

    reader = csv.reader(
        io.StringIO("\n".join(lines[first:])), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    needed = max(index for index, name in enumerate(names) if name) + 1
    while True:
        place = f"{path}, line {first + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise BadInput(f"{place}: {error}. Look for a stray quotation mark") from None
        if not "".join(cells).strip():
            continue
        # Many writers of such files never quote, so there a quotation mark could swallow rows.
        if delimiter == "\t" and any(re.search(r"\t.*\n", cell) for cell in cells):
            raise BadInput(
                f"{place}: a quotation mark takes in the next rows. If that is meant, use JSON Lines"
            )
        if len(cells) < needed or "".join(cells[needed:]).strip():
            raise BadInput(
                f"{place}: {len(cells)} cells, and the header has {needed}. "
                f"Put text that holds {delimiter!r} in double quotes"
            )
        if [plain(cell.lstrip("\ufeff")) for cell in cells[:needed]] == list(map(plain, names[:needed])):
            raise BadInput(f"{place}: the header again. Remove it")
        yield Row(place, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _csv_header(path: Path, text: str, wanted: Collection[str]) -> tuple[str, int, list[str]]:
    """Its delimiter, line and names. Of several candidates, a title has the fewest cells."""
    found = []
    for delimiter in _DELIMITERS:
        for number, line in enumerate(itertools.islice(io.StringIO(text), _LONGEST_TITLE + 1), start=1):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(plain(cell) in wanted for cell in cells):
                found.append((delimiter, number, [cell.strip() for cell in cells]))
    if not found:
        first = text.strip().partition("\n")[0][:80]
        raise BadInput(
            f"{path}, line 1: no header with a {' or '.join(map(repr, wanted))} column (found {first!r}). "
            "Add one, or name the column with --prompt-key"
        )
    # Not a later row of data that happens to hold such a word.
    several = [header for header in found if sum(map(bool, header[2])) > 1]
    return min(several or found, key=lambda header: header[1])


def _refuse_repeats(place: str, names: Iterable[str]) -> None:
    seen = set()
    for name in map(plain, names):
        if name in seen:
            raise BadInput(f"{place}: two columns are named {name!r}")
        seen.add(name)
