"""Files of named arrays, npz and HDF5, as D4RL, d3rlpy, Stable Baselines and imitation write them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes.offline._data.names import Naming
from shoal.recipes.offline._data.table import IDS, Table, by_role, join_episodes, reading
from shoal.recipes.offline._spaces import Array


def read_npz(path: Path, naming: Naming) -> Table:
    with reading(path, "npz"), path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
        return _table(path, arrays, naming)


def read_hdf5(path: Path, naming: Naming) -> Table:
    require_extra("offline", "h5py")
    import h5py

    with reading(path, "HDF5"), h5py.File(path, "r") as arrays:
        if "num_episodes" in arrays and "rewards_0" in arrays:
            return _from_d3rlpy(path, arrays)
        return _table(path, arrays, naming)


def _from_d3rlpy(path: Path, arrays: Any) -> Table:
    """The layout of d3rlpy 2: arrays for each episode, and whether it ended in a terminal state."""
    roles = {
        "observations": "observations",
        "actions": "actions",
        "rewards": "rewards",
        "terminals": "terminated",
    }
    episodes = [
        {role: np.asarray(arrays[f"{name}_{number}"]) for role, name in roles.items()}
        for number in range(arrays["num_episodes"][()])
    ]
    return Table(str(path), join_episodes(episodes))


def _table(path: Path, arrays: Mapping[str, Any], naming: Naming) -> Table:
    layout = naming.layout(path, arrays)
    columns = by_role(layout, lambda _, name: np.asarray(arrays[name]))
    for role in columns.keys() & {*IDS, "episode_ends", "steps"}:
        if columns[role].shape[:1] != columns["rewards"].shape[:1]:  # such as a count of them
            del columns[role], layout.roles[role]
    splits = columns.pop("indices", None)
    if (
        splits is not None
        and "terminals" in columns
        and len(columns["observations"]) > len(columns["actions"])
    ):
        columns |= _from_trajectories(path, columns, splits)
    return Table(str(path), columns, layout=layout)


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
