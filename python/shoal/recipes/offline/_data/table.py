"""Columns as a reader found them, and the names that they go by."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes.offline._spaces import Array

# Each column's role, and its other names: those of RLlib, Minari, Stable Baselines and imitation.
_NAMES = {
    "observations": ("obs", "observation"),
    "actions": ("acts", "action"),
    "rewards": ("rews", "reward"),
    "next_observations": ("new_obs", "next_obs", "next_observation"),
    "terminals": ("terminateds", "terminations", "terminated", "terminal"),
    "timeouts": ("truncateds", "truncations", "truncated", "timeout"),
    "dones": ("done",),
    "episode_starts": (),
    "episode_id": ("eps_id",),
    "indices": (),
}
_ROLES = {name: role for role, others in _NAMES.items() for name in (role, *others)}
_ENDINGS = "terminals", "timeouts", "dones", "episode_starts"


@dataclass(frozen=True)
class Table:
    source: str
    columns: dict[str, Array]  # by role
    locate: Callable[[int], str] | None = None  # for a table that was joined from several parts

    def refuse(self, faulty: Array, fault: Callable[[int], str]) -> None:
        """Raises `BadInput` for the first row that has anything true in `faulty`."""
        rows = np.flatnonzero(faulty.reshape(len(faulty), -1).any(1)).tolist()
        if rows:
            place = self.locate(rows[0]) if self.locate else f"{self.source}, row {rows[0]}"
            count = f" (the first of {len(rows):,} such rows)" if len(rows) > 1 else ""
            raise BadInput(f"{place}{count}: {fault(rows[0])}")


def roles(path: Path, names: Iterable[str]) -> dict[str, str]:
    """The name of the column that has each role. Other columns are not read."""
    names = list(names)
    found: dict[str, str] = {}
    for name in names:
        if role := _ROLES.get(name.strip().lower()):
            if role in found:
                raise BadInput(f"{path} has both {found[role]!r} and {name!r}. Keep one")
            found[role] = name
    has = f"It has: {', '.join(names) or 'nothing'}"
    for role in "observations", "actions", "rewards":
        if role not in found:
            raise BadInput(f"{path} has no column {role!r} (or {' or '.join(_NAMES[role])}). {has}")
    if not found.keys() & _ENDINGS:
        raise BadInput(f"{path} has no column that says how episodes end ({', '.join(_ENDINGS)}). {has}")
    return found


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
