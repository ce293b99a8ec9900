"""Minari data sets that are already on this machine, read through minari."""

import json
import re
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes.offline._data.cells import as_array
from shoal.recipes.offline._data.table import Table, join_episodes, reading
from shoal.recipes.offline._spaces import Array

_FARAMAS_PACKAGES = r"(gymnasium|gymnasium_robotics|minigrid|ale_py)(\.[a-z]\w*)*:"


def folder_at(path: Path) -> Path | None:
    """The `data` folder, if `path` is a data set's own folder, that one, or the HDF5 file in it."""
    candidates = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    is_table = any(path.glob("*.parquet"))
    return next((one for one in candidates if (one / "metadata.json").is_file() and not is_table), None)


def read(source: str | Path, needs_env: bool) -> tuple[Table, EnvSpec | None]:
    """`source` is an id or a `data` folder. Also gives the environment in which to evaluate."""
    require_extra("offline", "minari")
    import minari

    folder = source if isinstance(source, Path) else Path(minari.storage.get_dataset_path(source), "data")
    if not folder.exists():
        raise BadInput(
            f"{source} is not a file or a local Minari data set. Fetch it: minari download {source}"
        )
    with reading(source, "a Minari data set"):
        metadata = json.loads((folder / "metadata.json").read_bytes())
        if "env_spec" in metadata and not {"observation_space", "action_space"} <= metadata.keys():
            _refuse_code(source, metadata["env_spec"])  # minari then makes the environment
        dataset = minari.MinariDataset(folder)
        episodes = [_columns(episode) for episode in dataset.iterate_episodes()]
        if not episodes:
            raise BadInput(f"{source} has no rows")
        columns, spec = join_episodes(episodes), None
        for_evaluation = metadata.get("eval_env_spec")
        if needs_env and (described := for_evaluation or metadata.get("env_spec")):
            _refuse_code(source, described)
            spec = EnvSpec.from_json(for_evaluation) if for_evaluation else dataset.env_spec

    def locate(row: int) -> str:
        episodes = columns["episode_id"]
        return f"{source}, episode {episodes[row]}, step {row - int(np.argmax(episodes == episodes[row]))}"

    return Table(str(source), columns, locate), spec


def _refuse_code(source: str | Path, spec: str) -> None:
    """Making an environment calls whatever its description names, with the arguments that it gives."""
    described = json.loads(spec)
    registered = [known.entry_point for known in gymnasium.registry.values()]
    for part in described, *described.get("additional_wrappers", ()):
        if (name := part["entry_point"]) in registered:
            continue
        try:
            made = load_env_creator(name) if re.match(_FARAMAS_PACKAGES, name) else None
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            raise BadInput(
                f"{source} is evaluated in {described['id']}, which is not installed: {error}"
            ) from None
        if not (isinstance(made, type) and issubclass(made, gymnasium.Env)):
            raise BadInput(
                f"{source} would run {name} to make its environment. "
                f"Name the environment yourself, as in --env MODULE:{described['id']}"
            )


def _columns(episode: Any) -> dict[str, Array]:
    return {
        "observations": as_array(episode.observations),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminals": episode.terminations,
        "timeouts": episode.truncations,
        "episode_id": np.asarray(episode.id),
    }
