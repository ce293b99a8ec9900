"""From `--data` and `--env` to checked transitions: a reader gives a `Table`, whatever the format."""

import re
from pathlib import Path

from gymnasium.envs.registration import EnvSpec

from shoal.recipes import BadInput
from shoal.recipes.offline import _environment
from shoal.recipes.offline._data import archives, minari_sets, parquet, pendulum
from shoal.recipes.offline._data.dataset import Dataset, prepare
from shoal.recipes.offline._data.table import Table
from shoal.recipes.offline._options import BUILT_IN_ENV, Options

_READERS = {
    ".npz": archives.read_npz,
    ".hdf5": archives.read_hdf5,
    ".h5": archives.read_hdf5,
    ".parquet": parquet.read,
    ".pq": parquet.read,
}


def load(options: Options) -> Dataset:
    table, own_env = (pendulum.record(), BUILT_IN_ENV) if options.data is None else _read(options.data)
    if (env := options.env or own_env) is None:
        raise BadInput(f"{options.data} does not name its environment. Give --env, such as {BUILT_IN_ENV}")
    return prepare(table, _environment.find(env, options.time_limit), options)


def _read(path: Path) -> tuple[Table, EnvSpec | None]:
    if not path.exists():
        if not re.fullmatch(r"[-\w][-\w/]*-v\d+", str(path)):
            raise BadInput(f"{path} does not exist")
        return minari_sets.read(str(path))
    if folder := minari_sets.folder_at(path):
        return minari_sets.read(folder)
    reader = parquet.read if path.is_dir() else _READERS.get(path.suffix.lower())
    if reader is None:
        raise BadInput(f"cannot tell the format of {path}: its name must end in one of {', '.join(_READERS)}")
    return reader(path), None
