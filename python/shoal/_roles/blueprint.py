"""A mesh's workers as they were asked for, so that a restart gives the same again."""

from __future__ import annotations

import json
import marshal
import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import __version__, _core, _layout
from .host import Facts, Host
from .placement import Seat
from .role import Role
from .variables import Variables, inherited, thread_variables

_MARSHAL_VERSION = 4  # which every interpreter reads
_BUILDER = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from shoal._environments import build; build.main(*sys.argv[1:3])"
)


class RunSettings(NamedTuple):
    run: str
    memory_limit: int


class Blueprint:
    def __init__(self, settings: RunSettings, mesh: str, role: Role, seats: Sequence[Seat]) -> None:
        self.mesh, self.seats, self.shape = mesh, seats, role.shape
        self._settings = settings
        self._role = role._replace(beside=None)
        self._coordinates = _layout.coordinates(role.shape)
        self._inherited = inherited()
        self._path = [os.fspath(entry) for entry in sys.path]
        self._directory = os.getcwd()
        self._counts = Counter(seat.host for seat in seats)
        self._facts = {host: host.facts() for host in self._counts}
        self._gpus = {host: host.gpus() for host in {seat.host for seat in seats if seat.gpus}}
        self._local_ranks = _local_ranks(seats)
        self._specification: dict[str, Any] | None = None
        if role.python is not None and not isinstance(role.python, str):
            self._specification = role.python._specification()
        self._stores = {host: host.environments_folder() for host in self._counts if self._specification}
        self._interpreters = {host: self._interpreter_on(host) for host in self._counts}
        self._port = 0

    def make_room(self) -> None:
        for host, workers in self._counts.items():
            if warning := host.make_room(self.mesh, workers, self._role.threads or self._share_on(host)):
                _core.report(warning)
        self._port = self.seats[0].host.reserve_port()

    def release(self) -> None:
        self.seats[0].host.release_port(self._port)
        self._port = 0

    def variables(self, rank: int) -> Variables:
        variables = self._shared_variables(rank)
        variables.apply("rank", self._rank_variables(rank))
        variables.apply("env=", self._role.variables[rank])
        variables.apply("run", {"SHOAL_RUN": self._settings.run})
        return variables

    def launches(self, ranks: Iterable[int], extras: Mapping[int, dict[str, Any]]) -> list[_core.Launch]:
        """`extras` add to a rank's setup."""
        return [self._launch(rank, extras.get(rank, {})) for rank in ranks]

    def _share_on(self, host: Host) -> int:
        return max(1, self._facts[host].cpus // self._counts[host])

    def _interpreter_on(self, host: Host) -> str:
        if self._specification:
            from .._environments.store import interpreter_of

            return interpreter_of(self._stores[host], self._specification)
        return self._role.python if isinstance(self._role.python, str) else self._facts[host].interpreter

    def _shared_variables(self, rank: int) -> Variables:
        host, variables = self.seats[rank].host, Variables()
        variables.apply("driver", self._inherited)
        if self._role.python is not None:
            variables.apply("python=", _activation(self._interpreters[host], variables))
        users = {**variables, **self._role.variables[rank]}
        variables.apply("threads", thread_variables(self._role.threads, self._share_on(host), users))
        return variables

    def _rank_variables(self, rank: int) -> dict[str, str | None]:
        host, own = self.seats[rank]
        local_rank, masks = self._local_ranks[rank], {}
        if gpus := self._gpus.get(host):
            shown = gpus.names if self._role.sees_all_gpus else own
            masks = gpus.showing(shown)
            local_rank = shown.index(own[0]) if own else 0  # code passes it to set_device()
        numbers = {
            "RANK": rank,
            "WORLD_SIZE": len(self.seats),
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self._counts[host],
            "MASTER_ADDR": self.seats[0].host.address,
            "MASTER_PORT": self._port,
        }
        return {name: str(value) for name, value in numbers.items()} | masks

    def _launch(self, rank: int, extras: dict[str, Any]) -> _core.Launch:
        host, gpus = self.seats[rank]
        facts, interpreter = self._facts[host], self._interpreters[host]
        boot = [interpreter, os.path.join(facts.package, "_worker", "boot.py")]
        place = {"mesh": self.mesh, "rank": rank, "size": len(self.seats), "coords": self._coordinates[rank]}
        setup = {
            "folder": facts.folder,
            "place": place | {"shape": self.shape, "host": host.name, "gpus": gpus},
            "memory_limit": self._settings.memory_limit,
            **extras,
        }
        python = self._python_setup(rank)
        variables = self.variables(rank)
        variables.apply("", {"SHOAL_PYTHON_SETUP": python, "SHOAL_WORKER_SETUP": _as_text(setup)})
        command = self._command([*self._role.wrappers[rank], *boot, f"{self.mesh}[{rank}]"], variables)

        fork_server = None
        if modules := self._role.preload:
            shared = self._shared_variables(rank)
            shared.apply("", self._role.variables[rank])
            shared.apply("", {"SHOAL_RUN": self._settings.run, "SHOAL_PYTHON_SETUP": python})
            fork_server = (
                self._command([*boot, "--preload", *modules], shared),
                f"preloading {', '.join(modules)}",
            )
        return command, os.fsencode(interpreter), self._builder_on(host, facts), fork_server

    def _python_setup(self, rank: int) -> str:
        added = (self._role.variables[rank].get("PYTHONPATH") or "").split(os.pathsep)
        setup = {
            "version": __version__,
            "abi": sys.implementation.cache_tag + sys.abiflags,
            "is_foreign": self._role.python is not None,
            "is_stored": bool(self._specification),
            "added": [entry for entry in added if entry],
            "path": self._path,
            "library": os.path.dirname(os.__file__),
        }
        return _as_text(setup)

    def _builder_on(self, host: Host, facts: Facts) -> _core.Preparation | None:
        if not self._specification:
            return None
        variables = Variables()
        variables.apply("driver", self._inherited | {"SHOAL_RUN": self._settings.run})
        words = [facts.interpreter, "-c", _BUILDER, self._stores[host], json.dumps(self._specification)]
        return self._command([*words, *self._path], variables), "building its environment"

    def _command(self, words: Iterable[str], variables: Variables) -> _core.Command:
        return list(map(os.fsencode, words)), variables.encoded(), os.fsencode(self._directory)


def _as_text(setup: dict[str, Any]) -> str:
    return marshal.dumps(setup, _MARSHAL_VERSION).hex()


def _local_ranks(seats: Iterable[Seat]) -> list[int]:
    seen: Counter[Host] = Counter()
    ranks = []
    for seat in seats:
        ranks.append(seen[seat.host])
        seen[seat.host] += 1
    return ranks


def _activation(interpreter: str, variables: Mapping[str, str]) -> dict[str, str | None]:
    """So that programs which a worker starts are its environment's too."""
    programs = os.path.dirname(interpreter)
    return {
        "PATH": os.pathsep.join(filter(None, [programs, variables.get("PATH", os.defpath)])),
        "VIRTUAL_ENV": None,
        "PYTHONHOME": None,
    }
