"""A parquet file, or a folder of them, with a row for each transition or for each of RLlib's episodes."""

import bisect
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes.offline._data import rllib_episodes
from shoal.recipes.offline._data.names import Naming, natural
from shoal.recipes.offline._data.packed import unpack
from shoal.recipes.offline._data.table import IDS, Table, by_role, reading
from shoal.recipes.offline._spaces import Array


def read(path: Path, naming: Naming) -> Table:
    require_extra("offline", "pyarrow")
    files = _files_in(path, naming) if path.is_dir() else [path]
    if rllib_episodes.are_in(files[0], naming):
        return rllib_episodes.read(path, files, naming)
    if not path.is_dir():
        return _read_file(path, naming)
    tables = [_read_file(file, naming) for file in files]
    tables = [table for table in tables if len(table.columns["rewards"])] or tables[:1]
    first = tables[0]
    for table in tables:
        if _form(table) != _form(first):
            raise BadInput(f"{table.source} has {_form(table)}, but {first.source} has {_form(first)}")
    starts = [0, *itertools.accumulate(len(table.columns["rewards"]) for table in tables)]

    def locate(row: int) -> str:
        part = bisect.bisect(starts, row) - 1
        return f"{tables[part].source}, row {row - starts[part]}"

    columns = {role: np.concatenate([table.columns[role] for table in tables]) for role in first.columns}
    return Table(str(path), columns, locate, first.layout)


def _files_in(folder: Path, naming: Naming) -> list[Path]:
    files = sorted(
        file for file in folder.rglob("*") if file.suffix.lower() in (".parquet", ".pq") and file.is_file()
    )
    if not files:
        raise BadInput(f"{folder} holds no parquet files, and is not a Minari data set")
    return sorted(files, key=lambda file: natural(str(file))) if naming.loose else files


def _form(table: Table) -> str:
    return ", ".join(
        f"{role}{list(values.shape[1:]) or ''}" for role, values in sorted(table.columns.items())
    )


def _read_file(path: Path, naming: Naming) -> Table:
    import pyarrow.parquet

    with reading(path, "parquet"), pyarrow.parquet.ParquetFile(path) as file:
        layout = naming.layout(path, file.schema_arrow.names)
        layout.roles.pop("indices", None)
        cells = file.read(list({name for names in layout.roles.values() for name in names}))
        table = Table(str(path), {}, layout=layout)
        table.columns.update(by_role(layout, lambda role, name: _array(table, name, cells[name], role)))
    return table


def _array(table: Table, name: str, column: Any, role: str) -> Array:
    """Lists of any depth, and tensors, become one row of numbers each."""
    import pyarrow.compute

    rows, column = len(column), column.combine_chunks()
    if not rows or role == "steps":  # which are passed over if they are not numbers or times
        return np.asarray(column)

    def refuse(faulty: Any, fault: str) -> None:
        table.refuse(np.asarray(faulty).reshape(rows, -1), lambda _: f"{name!r} {fault}")

    def refuse_ragged(lengths: Array) -> None:
        usual = int(np.median(lengths))
        refuse(lengths != usual, f"does not have {usual} numbers, as other rows do")

    while True:
        column = getattr(column, "storage", column)  # of an extension type
        refuse(column.is_null(), "has a missing value")
        if not hasattr(column.type, "value_field"):
            break
        refuse_ragged(np.asarray(pyarrow.compute.list_value_length(column)))
        column = column.flatten()
    values = np.asarray(column)
    if role in IDS:
        return values.astype(str)
    if len(values) == rows and isinstance(values[0], str | bytes):
        arrays = [unpack(cell) for cell in values]
        refuse([array is None for array in arrays], "holds text that is not an array compressed by RLlib")
        unpacked = [array.ravel() for array in arrays if array is not None]
        refuse_ragged(np.array([len(array) for array in unpacked]))
        values = np.stack(unpacked)
    return values if values.shape == (rows,) else values.reshape(rows, -1)
