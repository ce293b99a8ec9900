"""From `--data` and `--env` to checked transitions: a reader gives a `Table`, whatever the format."""

import re
from dataclasses import replace
from pathlib import Path

from gymnasium.envs.registration import EnvSpec

from shoal.recipes import BadInput
from shoal.recipes._options import several
from shoal.recipes.offline import _environment
from shoal.recipes.offline._data import archives, minari_sets, parquet, pendulum, text
from shoal.recipes.offline._data.dataset import Dataset, prepare
from shoal.recipes.offline._data.names import Naming
from shoal.recipes.offline._data.table import Table
from shoal.recipes.offline._options import BUILT_IN_ENV, Options

_READERS = {
    ".npz": archives.read_npz,
    **dict.fromkeys((".hdf5", ".h5"), archives.read_hdf5),
    **dict.fromkeys((".parquet", ".pq"), parquet.read),
    **dict.fromkeys((".csv", ".tsv", ".jsonl", ".ndjson", ".json"), text.read),
}


def load(options: Options, literally: bool = False) -> Dataset:
    """`literally` knows only the libraries' own names for columns, and infers nothing from the values."""
    naming = Naming(several(options.columns), loose=not literally)
    table, own_env = (
        _read(options.data, naming, options.env) if options.data else (pendulum.record(), BUILT_IN_ENV)
    )
    if (name := options.env or own_env) is None:
        raise BadInput(f"{options.data} does not name its environment. Give --env, such as {BUILT_IN_ENV}")
    env = _environment.find(name, options.time_limit)
    if literally:
        options = replace(
            options, time_limit=env.time_limit, in_order=True, unit_actions=bool(options.unit_actions)
        )
    return prepare(table, env, options)


def _read(path: Path, naming: Naming, env: str | None) -> tuple[Table, EnvSpec | None]:
    if not path.exists():
        if not re.fullmatch(r"[-\w][-\w/]*-v\d+", str(path)):
            raise BadInput(f"{path} does not exist")
        return minari_sets.read(str(path), needs_env=env is None)
    if folder := minari_sets.folder_at(path):
        return minari_sets.read(folder, needs_env=env is None)
    reader = parquet.read if path.is_dir() else _READERS.get(path.suffix.lower())
    if reader is None:
        raise BadInput(f"cannot tell the format of {path}: its name must end in one of {', '.join(_READERS)}")
    return reader(path, naming), None
