"""Columns as a reader found them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes.offline._data.names import ColumnRoles
from shoal.recipes.offline._spaces import Array

IDS = "episode_id", "env_id"  # together they tell episodes apart
FLAGS = "terminals", "timeouts", "dones", "episode_ends", "episode_starts"


@dataclass(frozen=True)
class Table:
    source: str
    columns: dict[str, Array]  # by role
    locate: Callable[[int], str] | None = None  # for rows that are not simply counted from 0
    layout: ColumnRoles | None = None  # for a file whose columns have names of its writer's choice

    def refuse(self, faulty: Array, fault: Callable[[int], str]) -> None:
        """Raises `BadInput` for the first row that has anything true in `faulty`."""
        rows = np.flatnonzero(faulty.reshape(len(faulty), -1).any(1)).tolist()
        if rows:
            place = self.locate(rows[0]) if self.locate else f"{self.source}, row {rows[0]}"
            count = f" (the first of {len(rows):,} such rows)" if len(rows) > 1 else ""
            raise BadInput(f"{place}{count}: {fault(rows[0])}")


def by_role(layout: ColumnRoles, read: Callable[[str, str], Array]) -> dict[str, Array]:
    """`read` takes a role and a column's name. A role's several columns are put side by side."""
    columns = {}
    for role, names in layout.roles.items():
        parts = [read(role, name) for name in names]
        if len(parts) > 1:
            parts = [np.hstack([part.reshape(len(part), part[:1].size) for part in parts])]
        columns[role] = parts[0]
    return columns


def join_episodes(episodes: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """Each may have a final observation, and one flag or id for all its steps."""
    parts = []
    for number, episode in enumerate(episodes):
        steps, part = len(episode["rewards"]), dict(episode)
        if len(seen := part["observations"]) == steps + 1:
            part = {"next_observations": seen[1:]} | part | {"observations": seen[:-1]}
        for role in part.keys() & FLAGS:
            if part[role].ndim == 0:
                part[role] = (np.arange(steps) == steps - 1) * part[role]
        part["episode_id"] = np.broadcast_to(part.get("episode_id", number), steps)
        if "env_id" in part:
            part["env_id"] = np.broadcast_to(part["env_id"], steps)
        if "steps" in part and part["steps"].shape != (steps,):  # a count of them
            part["steps"] = np.full(steps, np.nan)
        for role, values in part.items():
            if values.shape[:1] != (steps,):
                raise ValueError(
                    f"episode {number} has {steps} rewards, and {role} of the shape {values.shape}"
                )
        parts.append(part)
    return {role: np.concatenate([part[role] for part in parts]) for role in parts[0]}


@contextlib.contextmanager
def reading(path: Path | str, form: str) -> Iterator[None]:
    """Blames the file for whatever a library raises: each has its own errors for each kind of damage."""
    try:
        if isinstance(path, Path) and path.is_file() and path.stat().st_size == 0:
            raise BadInput(f"{path} is empty")
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"cannot read {path} as {form}: {' '.join(str(error).split())}") from error
