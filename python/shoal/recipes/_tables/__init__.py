"""Rows from JSON Lines, JSON, CSV or parquet, each with its place in the file."""

from collections.abc import Collection, Iterator
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes._tables import csv_rows, json_rows
from shoal.recipes._tables.numbers import decimal_mark, is_missing, read_number
from shoal.recipes._tables.row import Malformed, Row, plain, repeated_name
from shoal.recipes._text_file import read_text

__all__ = ["Row", "decimal_mark", "is_missing", "plain", "read_number", "read_rows"]


def read_rows(
    path: Path,
    header_names: Collection[str],
    *,
    advice: str = "",
    malformed: list[str] | None = None,
    only_numbers: bool = False,
) -> Iterator[Row]:
    """Every row but blank ones, as it is read.

    `header_names` are plain names, of which the rows have at least one. They tell a CSV file's header from
    its title, and a JSON document's rows from what wraps them. `advice` ends the error if no header is found.

    A malformed row is an error, unless there is a `malformed` list to take its message. Damage that hides
    where rows begin is always an error. With `only_numbers`, a CSV file's text may be in any code page.
    """
    rows: Iterator[Row | Malformed]
    match path.suffix.casefold():
        case ".parquet":
            rows = _parquet(path)
        case ".csv" | ".tsv":
            text = read_text(path, "backslashreplace" if only_numbers else "strict")
            rows = csv_rows.read(path, text, header_names, advice)
        case ".jsonl" | ".json" | ".ndjson":
            rows = json_rows.read(path, read_text(path), header_names)
        case ".xlsx" | ".xls" | ".ods":
            raise BadInput(f"cannot read {path}: it is a workbook. Save its sheet as 'CSV UTF-8'")
        case _:
            raise BadInput(f"cannot read {path}: its name must end in .jsonl, .json, .csv, .tsv or .parquet")
    row = None
    for row in rows:
        if isinstance(row, Row):
            yield row
        elif malformed is None:
            raise BadInput(str(row))
        else:
            malformed.append(str(row))
    if row is None:
        raise BadInput(f"{path} is empty: it has no rows")


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
        rows = table.to_pylist()
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if fault := repeated_name(table.column_names):
        raise BadInput(f"{path}: {fault}")
    for number, columns in enumerate(rows, start=1):
        yield Row(f"{path}, row {number}", columns)
