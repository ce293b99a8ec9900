"""A worker's environment variables. docs/roles.md gives their order of precedence."""

from __future__ import annotations

import os
from collections.abc import Mapping

# torch follows the first two, and tokenizers the last.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")

# Of a driver that torchrun started. One of them would send rank 0 to a store that nobody runs.
_OF_ANOTHER_RANK = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE")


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

    def encoded(self) -> list[bytes]:
        return [os.fsencode(f"{name}={value}") for name, value in self.items()]

    def __str__(self) -> str:
        return "\n".join(
            f"{self._sources.get(name, ''):8}{repr(name)[1:-1]}={value!r}"
            for name, value in sorted(self.items())
        )


def inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_OF_ANOTHER_RANK)}


def thread_variables(given: int | None, share: int, users: Mapping[str, str | None]) -> dict[str, str]:
    if given is not None:
        return dict.fromkeys(THREAD_VARIABLES, str(given))
    # MKL and OpenBLAS follow OpenMP's count only while their own are unset, so they must not overrule it.
    count = (users.get("OMP_NUM_THREADS") or "").partition(",")[0]
    count = count if count.isdecimal() and int(count) else str(share)
    return {name: count for name in THREAD_VARIABLES if name not in users}
