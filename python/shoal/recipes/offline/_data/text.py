"""CSV and JSON files, with a row for each transition. In JSON, a row may also hold a whole episode."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes._tables import Row, plain, read_rows
from shoal.recipes.offline._data.cells import BadCell, Cells, as_array
from shoal.recipes.offline._data.names import PANDAS_INDEX, VECTORS, ColumnRoles, Naming
from shoal.recipes.offline._data.table import FLAGS, IDS, Table, by_role, join_episodes, reading
from shoal.recipes.offline._spaces import Array

_BATCH = 4096  # rows that are held as Python objects at a time


def read(path: Path, naming: Naming) -> Table:
    advice = "name the columns with --columns 'rewards=NAME observations=NAME,NAME actions=NAME'"
    rows = read_rows(path, naming.header_names(), advice=advice, only_numbers=True)
    batch = list(itertools.islice(rows, _BATCH))
    names = list(batch[0].columns)
    known = set(map(plain, names))
    names += {plain(name): name for row in batch for name in row.columns if plain(name) not in known}.values()
    layout = naming.layout(path, [*names, *[PANDAS_INDEX] * bool(batch[0].label)])
    rewards = _column(batch, layout.roles["rewards"][0])
    with reading(path, "transitions"):
        if any(isinstance(cell, list) and len(cell) > 1 for cell in rewards):
            return _episodes(path, layout, [*batch, *rows])
        return _transitions(path, layout, batch, rows)


def _transitions(path: Path, layout: ColumnRoles, batch: list[Row], rest: Iterator[Row]) -> Table:
    cells = Cells(batch[0].delimiter)
    numeric = [name for role in (*VECTORS, "rewards") for name in layout.roles.get(role, ())]
    places: list[str] = []
    parts: list[dict[str, Array]] = []
    while batch:
        if batch[0].delimiter:
            cells.learn_mark(row.columns[name] for name in numeric for row in batch)
        parts.append(_arrays(layout, cells, batch))
        for role, values in parts[-1].items():
            if (shape := values.shape[1:]) != (first := parts[0][role].shape[1:]):
                raise BadInput(
                    f"{batch[0].place}: {role} has {shape[0]} numbers, and earlier rows {first[0]}"
                )
        places += (row.place for row in batch)
        batch = list(itertools.islice(rest, _BATCH))
    columns = {role: np.concatenate([part[role] for part in parts]) for role in parts[0]}
    return Table(str(path), columns, places.__getitem__, layout)


def _arrays(layout: ColumnRoles, cells: Cells, rows: list[Row]) -> dict[str, Array]:
    readers = {"steps": cells.steps} | dict.fromkeys(IDS, cells.ids) | dict.fromkeys(FLAGS, cells.flags)

    def read(role: str, name: str) -> Array:
        try:
            return readers.get(role, cells.numbers)(_column(rows, name))
        except BadCell as error:
            raise BadInput(f"{rows[error.index].place}: {name!r} {error.fault}") from None

    return by_role(layout, read)


def _episodes(path: Path, layout: ColumnRoles, rows: list[Row]) -> Table:
    def episode(row: Row) -> dict[str, Array]:
        return by_role(layout, lambda _, name: as_array(_column([row], name)[0]))

    episodes = list(map(episode, rows))
    counts = [len(one["rewards"]) for one in episodes]

    def locate(row: int) -> str:
        number = int(np.searchsorted(np.cumsum(counts), row, "right"))
        return f"{rows[number].place}, step {row - sum(counts[:number])}"

    return Table(str(path), join_episodes(episodes), locate, layout)


def _column(rows: list[Row], name: str) -> list[Any]:
    if name == PANDAS_INDEX and rows[0].delimiter:
        return [row.label for row in rows]
    try:
        return [row.columns[name] for row in rows]
    except KeyError:  # rows of JSON each have names of their own
        return [{plain(key): cell for key, cell in row.columns.items()}.get(plain(name)) for row in rows]
