"""Minari data sets that are already on this machine, read through minari."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes.offline._data.table import Table, reading
from shoal.recipes.offline._spaces import Array


def folder_at(path: Path) -> Path | None:
    """The `data` folder, if `path` is a data set's own folder, that one, or the HDF5 file in it."""
    candidates = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    is_table = any(path.glob("*.parquet"))
    return next((one for one in candidates if (one / "metadata.json").is_file() and not is_table), None)


def read(source: str | Path) -> tuple[Table, EnvSpec | None]:
    """`source` is an id or a `data` folder. Also gives the environment in which to evaluate."""
    require_extra("offline", "minari")
    import minari

    with reading(source, "a Minari data set"):
        try:
            dataset = minari.load_dataset(source) if isinstance(source, str) else minari.MinariDataset(source)
        except FileNotFoundError:
            if isinstance(source, Path):
                raise
            raise BadInput(
                f"{source} is not a file or a local Minari data set. Fetch it: minari download {source}"
            ) from None
        parts = [_columns(episode) for episode in dataset.iterate_episodes()]
        if not parts:
            raise BadInput(f"{source} has no rows")
        columns = {role: np.concatenate([part[role] for part in parts]) for role in parts[0]}
        for_evaluation = dataset.storage.metadata.get("eval_env_spec")
        spec = EnvSpec.from_json(for_evaluation) if for_evaluation else dataset.env_spec

    def locate(row: int) -> str:
        episodes = columns["episode_id"]
        return f"{source}, episode {episodes[row]}, step {row - int(np.argmax(episodes == episodes[row]))}"

    return Table(str(source), columns, locate), spec


def _columns(episode: Any) -> dict[str, Array]:
    seen, steps = episode.observations, len(episode.rewards)
    parts = [seen[key] for key in sorted(seen)] if isinstance(seen, Mapping) else [seen]
    observations = np.hstack([np.reshape(part, (steps + 1, -1)) for part in parts])
    return {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminals": episode.terminations,
        "timeouts": episode.truncations,
        "episode_id": np.full(steps, episode.id),
    }
