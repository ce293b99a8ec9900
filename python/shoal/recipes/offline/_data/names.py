"""Which of a file's columns have which role."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes._options import suggestion
from shoal.recipes._tables import plain

# Each role's other names in RLlib, Minari, Stable Baselines and imitation. A file may have only one of them.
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
_STATES = "state", "states", "s"
_SEEN = "observations", "observation", "obs", *_STATES
# Names that count only if the file has none of those. Here the first wins.
_LOOSE_NAMES = {
    "observations": _STATES,
    "actions": ("act", "a"),
    "rewards": ("rew", "r"),
    "next_observations": tuple(
        form.format(name) for name in _SEEN for form in ("next_{}", "{}_next", "new_{}", "{}_prime")
    ),
    "terminals": ("is_terminal", "is_terminated", "termination"),
    "timeouts": ("is_truncated", "truncation", "time_limit_truncated"),
    "dones": ("is_done",),
    "episode_ends": ("episode_ends", "episode_terminals", "episode_end", "is_last"),
    "episode_starts": ("episode_start", "is_first"),
    "episode_id": (
        *(
            name + end
            for name in ("episode", "ep", "trajectory", "traj")
            for end in ("", "_id", "_index", "_idx")
        ),
        *("episodes", "episode_ids", "episode_number", "episode_num"),
    ),
    "env_id": ("env_id", "env_index", "env_idx", "worker", "worker_id", "worker_index", "run_id"),
    "steps": (
        "step",
        "steps",
        "timestep",
        "timesteps",
        "t",
        "step_id",
        "step_index",
        "frame_index",
        "timestamp",
        "time",
        "index",
    ),
}
VECTORS = "observations", "actions", "next_observations"  # these may have a column for each number
PANDAS_INDEX = "__index_level_0__"
_NEEDED = "observations", "actions", "rewards"
_ROLES = [role for role in _NAMES | _LOOSE_NAMES if role != "indices"]
_ASSIGNMENT = re.compile(r"(?:^|[\s,;]+)(\w+)\s*=")


@dataclass(frozen=True)
class ColumnRoles:
    names: list[str]  # all that the file has
    roles: dict[str, list[str]]  # the columns of each role, in the order in which they are joined


class Naming:
    """`assignments` are those of `--columns`. Unless `loose`, only the names in `_NAMES` are known."""

    def __init__(self, assignments: Sequence[str] = (), loose: bool = True) -> None:
        self.loose = loose
        self._given = dict(pair for text in assignments for pair in _parse(text))

    def header_names(self) -> list[str]:
        """One of these is in any header."""
        given = [plain(name) for name in self._given.get("rewards", ())]
        return given or ["rewards", *_NAMES["rewards"], *_LOOSE_NAMES["rewards"]]

    def layout(self, path: Path, names: Iterable[str]) -> ColumnRoles:
        names = list(names)
        has = f"It has: {in_short(names) or 'nothing'}"
        roles = {}
        for role, patterns in self._given.items():
            matches = {pattern: _matching(pattern, names) for pattern in patterns}
            if absent := [pattern for pattern, found in matches.items() if not found]:
                raise BadInput(f"{path} has no column {absent[0]!r}, which --columns names. {has}")
            roles[role] = [name for found in matches.values() for name in found]
        for role in _NAMES | _LOOSE_NAMES:
            if role not in roles:
                taken = {name for found in roles.values() for name in found}
                roles[role] = self._find(path, role, [name for name in names if name not in taken])
        for role in _NEEDED:
            if not roles[role]:
                raise BadInput(
                    f"{path} has no column {role!r} (or {' or '.join(_NAMES[role])}). {has}. "
                    f"Name it with --columns {role}=NAME{',NAME...' * (role in VECTORS)}"
                )
        return ColumnRoles(names, {role: found for role, found in roles.items() if found})

    def _find(self, path: Path, role: str, names: list[str]) -> list[str]:
        known = (role, *_NAMES[role]) if role in _NAMES else ()
        found = [name for name in names if plain(name) in known]
        if len(found) > 1:
            raise BadInput(
                f"{path} has both {found[0]!r} and {found[1]!r}. Choose with --columns {role}=NAME"
            )
        if found or not self.loose:
            return found
        keys = {_key(name): name for name in reversed(names)}
        # A state that is not the observation has a next state that is not the next observation.
        others = [state for state in _STATES if role == "next_observations" and _is_among(state, keys)]
        for candidate in *known, *_LOOSE_NAMES.get(role, ()):
            if set(others) & set(candidate.split("_")):
                continue
            if (key := _key(candidate)) in keys:
                return [keys[key]]
            if role in VECTORS and (numbered := _numbered(path, key, keys)):
                return numbered
        return [PANDAS_INDEX] if role == "steps" and PANDAS_INDEX in names else []


def in_short(names: Sequence[str]) -> str:
    """For a message."""
    return ", ".join(names if len(names) <= 30 else [*names[:20], "...", *names[-9:]])


def natural(name: str) -> list[str | int]:
    """A key that sorts `x2` before `x10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _parse(text: str) -> Iterable[tuple[str, list[str]]]:
    before, *parts = _ASSIGNMENT.split(text.strip())
    if before or not parts:
        raise BadInput(f"--columns takes ROLE=NAME, such as observations=x,y,speed, not {text!r}")
    spellings = {
        other: role for role in _ROLES for other in (role, *_NAMES.get(role, ()), *_LOOSE_NAMES[role])
    }
    for word, listed in zip(parts[::2], parts[1::2], strict=True):
        if (role := spellings.get(plain(word))) is None:
            raise BadInput(
                f"--columns has {word!r}, not one of {', '.join(_ROLES)}{suggestion(word, _ROLES)}"
            )
        yield role, [name.strip() for name in listed.split(",") if name.strip()]


def _matching(pattern: str, names: list[str]) -> list[str]:
    same = [name for name in names if name == pattern] or [
        name for name in names if plain(name) == plain(pattern)
    ]
    return same or sorted(
        (name for name in names if fnmatch.fnmatchcase(plain(name), plain(pattern))), key=natural
    )


def _key(name: str) -> str:
    """The same for `next_obs`, `Next Obs` and `nextObs`. A last `'` or `_` stands for "next"."""
    return re.sub(r"[\W_]", "", re.sub(r"['_]$", "next", plain(name)))


def _is_among(stem: str, keys: Iterable[str]) -> bool:
    return any(re.sub(r"\d+", "", key) == stem for key in keys)


def _numbered(path: Path, stem: str, keys: dict[str, str]) -> list[str]:
    """Such as `obs_0` to `obs_2`, in the order of their numbers."""
    parts = ((re.fullmatch(r"(\D+)(\d+)(\D*)", key), name) for key, name in keys.items())
    found = {int(part[2]): name for part, name in parts if part and part[1] + part[3] == stem}
    if found and (absent := set(range(min(1, *found), min(max(found), len(found) + 2))) - found.keys()):
        raise BadInput(
            f"{path} has a column {found[max(found)]!r}, but none like it with the number {min(absent)}"
        )
    return [found[number] for number in sorted(found)]
