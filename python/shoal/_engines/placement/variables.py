"""A worker's environment variables. docs/roles.md gives their order of precedence."""

from __future__ import annotations

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Mapping

from shoal._util.variable_names import MASKS

# torch follows the first two, and tokenizers the last.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")

# Of a driver that torchrun started. One of them would send rank 0 to a store that nobody runs.
_OF_ANOTHER_RANK = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE")

# They describe the driver's host, so they do not travel. The second kind does where the code is the driver's.
_OF_ONE_HOST = (
    *MASKS,
    "SLURM_*",
    "SLURMD_*",
    "RAY_*",
    "PMI_*",
    "PMIX_*",
    "HOSTNAME",
    "TMPDIR",
    "XDG_RUNTIME_DIR",
    "SHOAL_ADDRESS",
)
_OF_ONE_INSTALL = ("PATH", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_*", "LD_*", "PWD")


class Variables(dict[str, str]):
    """Printed, it says where each value came from."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[str, str] = {}

    def apply(self, source: str, values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                self.pop(name, None)
            else:
                self[name], self._sources[name] = value, source

    def copy(self) -> Variables:
        other = Variables()
        other.update(self)
        other._sources = dict(self._sources)
        return other

    def changes_from(self, earlier: Mapping[str, str]) -> list[bytes]:
        """As the core takes them: a bare name for each that is gone."""
        changed = [f"{name}={value}" for name, value in self.items() if earlier.get(name) != value]
        return list(map(os.fsencode, [*changed, *(earlier.keys() - self.keys())]))

    def __str__(self) -> str:
        return "\n".join(
            f"{self._sources.get(name, ''):8}{repr(name)[1:-1]}={value!r}"
            for name, value in sorted(self.items())
        )


def inherited(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not name.startswith(_OF_ANOTHER_RANK)}


def travelling(
    drivers: Mapping[str, str], theirs: Mapping[str, str], own_code: bool
) -> dict[str, str | None]:
    """What another host takes from the driver: what it lacks, and what the program has changed."""
    at_first, stays = _first_variables(), _matcher(_OF_ONE_HOST + _OF_ONE_INSTALL * own_code)
    return {
        name: drivers.get(name)
        for name in {*drivers, *at_first}
        if (name not in theirs or drivers.get(name) != at_first.get(name)) and not stays(name)
    }


@functools.cache
def _first_variables() -> Mapping[str, str]:
    with open("/proc/self/environ", "rb") as file:
        return dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0"))


@functools.cache
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns))).match


def thread_variables(given: int | None, share: int, users: Mapping[str, str | None]) -> dict[str, str]:
    if given is not None:
        return dict.fromkeys(THREAD_VARIABLES, str(given))
    # MKL and OpenBLAS follow OpenMP's count only while their own are unset, so they must not overrule it.
    count = str(users_threads(users) or share)
    return {name: count for name in THREAD_VARIABLES if name not in users}


def users_threads(users: Mapping[str, str | None]) -> int | None:
    count = (users.get("OMP_NUM_THREADS") or "").partition(",")[0]
    return int(count) if count.isdecimal() else None
