"""Files of named arrays, npz and HDF5, as D4RL, Stable Baselines and imitation write them."""

from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes.offline._data.table import Table, reading, roles
from shoal.recipes.offline._spaces import Array


def read_npz(path: Path) -> Table:
    with reading(path, "npz"), path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
        return _table(path, {role: arrays[name] for role, name in roles(path, arrays).items()})


def read_hdf5(path: Path) -> Table:
    require_extra("offline", "h5py")
    import h5py

    with reading(path, "HDF5"), h5py.File(path, "r") as arrays:
        return _table(
            path, {role: np.asarray(arrays[name][()]) for role, name in roles(path, arrays).items()}
        )


def _table(path: Path, columns: dict[str, Array]) -> Table:
    splits = columns.pop("indices", None)
    if (
        splits is not None
        and "terminals" in columns
        and len(columns["observations"]) > len(columns["actions"])
    ):
        columns |= _from_trajectories(path, columns, splits)
    return Table(str(path), columns)


def _from_trajectories(path: Path, columns: dict[str, Array], splits: Array) -> dict[str, Array]:
    """imitation's layout: each episode has one more observation than it has steps, and one `terminal`."""
    observations, steps = columns["observations"], len(columns["actions"])
    ends = np.append(splits, steps).astype(np.int64)
    lengths = np.diff(ends, prepend=0)
    if lengths.min() < 1 or len(observations) != steps + len(ends) or len(columns["terminals"]) != len(ends):
        raise BadInput(
            f"{path}: 'indices' must cut the {steps} actions into {len(ends)} episodes, each with a "
            "'terminal' and a final observation"
        )
    episodes = np.repeat(np.arange(len(ends)), lengths)
    rows = np.arange(steps) + episodes
    terminals = np.zeros(steps, columns["terminals"].dtype)
    terminals[ends - 1] = columns["terminals"]
    return {
        "observations": observations[rows],
        "next_observations": observations[rows + 1],
        "terminals": terminals,
        "episode_id": episodes,
    }
