"""Builds the commands and variables that start a mesh's workers, the same again for a restart."""

from __future__ import annotations

import copy
import functools
import json
import marshal
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shoal import _core
from shoal._engines.hosts.host import Code, Host, HostFacts, ThisHost, on_each
from shoal._engines.hosts.topology import Topology
from shoal._engines.placement.numa import Binding, binding_of
from shoal._engines.placement.role import Role
from shoal._engines.placement.slots import Slot
from shoal._engines.placement.variables import (
    Variables,
    inherited,
    thread_variables,
    travelling,
    users_threads,
)
from shoal._util.shapes import coordinates
from shoal._util.variable_names import BINDING_VARIABLE, LEFTOVERS_VARIABLE, marks_of
from shoal._version import __version__

_MARSHAL_VERSION = 4  # which every interpreter reads
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_BUILDER = (
    "import sys; sys.path[:] = sys.argv[3:]; from shoal._venvs import build; build.main(*sys.argv[1:3])"
)


class RunSettings(NamedTuple):
    run: str
    memory_limit: int


class Position(NamedTuple):
    """A worker's in its mesh, as `context()` gives it."""

    rank: int
    size: int
    coords: dict[str, int]
    shape: dict[str, int]


class _World(NamedTuple):
    first: int | None  # its first rank in the mesh; None if it is the whole mesh
    rank: int
    size: int


class _HostSetup(NamedTuple):
    """What a mesh's workers on one host have in common."""

    facts: HostFacts
    code: Code
    variables: Variables
    interpreter: str
    store: str  # of environments
    leftovers: str  # the list of a fork server's folders
    workers: int
    share: int  # of its CPUs, for each
    topology: Topology


class _Commands:
    """Makes one host's in turn, each with only the variables that differ from the last of its kind."""

    def __init__(self, directory: str) -> None:
        self._directory = os.fsencode(directory)
        self._latest: dict[str, Variables] = {}

    @property
    def has_begun(self) -> bool:
        return bool(self._latest)

    def make(self, kind: str, words: Iterable[str], variables: Variables) -> _core.Command:
        changes = variables.changes_from(self._latest.get(kind, {}))
        self._latest[kind] = variables
        return list(map(os.fsencode, words)), changes, self._directory


class WorkerLauncher:
    def __init__(self, settings: RunSettings, mesh: str, role: Role, slots: Sequence[Slot]) -> None:
        self.mesh, self.shape = mesh, role.shape
        self.role = role._replace(beside=None)
        self._settings = settings
        points = coordinates(role.shape)
        self.positions = [
            Position(rank, len(points), coords, role.shape) for rank, coords in enumerate(points)
        ]
        self._inherited = inherited()
        self._code = Code.of_this_process()
        self._specification: dict[str, Any] | None = None
        if role.python is not None and not isinstance(role.python, str):
            self._specification = role.python._specification()
        self._hosts: dict[Host, _HostSetup] = {}
        self._worlds: dict[int, _World] = {}  # of ranks that are to meet only each other
        self._ports: dict[int | None, tuple[Host, int]] = {}  # by a world's first rank; None is the mesh's
        self.slots: Sequence[Slot] = ()
        self.place(slots)

    def place(self, slots: Sequence[Slot]) -> None:
        """For the first time, or with new hosts in place of lost ones."""
        if slots is self.slots:
            return
        counts = Counter(slot.host for slot in slots)
        shares = {slot.host: slot.cpus for slot in slots}
        new = [host for host in counts if host not in self._hosts]
        has_gpus = any(slot.gpus for slot in slots)
        self._hosts |= on_each(new, lambda host: self._prepare(host, counts[host], shares[host], has_gpus))
        self._bindings = dict(self._bindings_of(slots)) if has_gpus else {}
        self._reserve_port(None, slots[0].host)
        self.slots, self._has_gpus = slots, has_gpus
        self.ranks_on: dict[Host, list[int]] = {host: [] for host in counts}
        self._local_ranks = []
        for rank, slot in enumerate(slots):
            self._local_ranks.append(len(self.ranks_on[slot.host]))
            self.ranks_on[slot.host].append(rank)

    def for_more(self, role: Role, slots: Sequence[Slot], positions: list[Position]) -> WorkerLauncher:
        """For workers that join the mesh later, with the variables and code that its first ones had."""
        more = copy.copy(self)
        more.role, more.positions = role, positions
        more._hosts, more._worlds, more._ports, more.slots = dict(self._hosts), {}, {}, ()
        more.place(slots)
        return more

    def set_apart(self, ranks: Sequence[int]) -> None:
        """These start without the others from now on, so their RANK, WORLD_SIZE and port are their own."""
        self._reserve_port(ranks[0], self.slots[ranks[0]].host)
        self._worlds |= {rank: _World(ranks[0], index, len(ranks)) for index, rank in enumerate(ranks)}

    def release(self) -> None:
        while self._ports:
            _, (host, port) = self._ports.popitem()
            host.tell(ThisHost.release_port, port)

    def _reserve_port(self, world: int | None, host: Host) -> None:
        if world not in self._ports or self._ports[world][0] is not host:
            self._ports[world] = host, host.run(ThisHost.reserve_port)

    def variables(self, rank: int) -> Variables:
        variables = self._shared_variables(rank)
        variables.apply("rank", self._rank_variables(rank))
        variables.apply("env=", self.role.variables[rank])
        variables.apply("run", marks_of(self._settings.run, self.slots[rank].host.number))
        binding = self._bindings.get(rank)
        variables.apply("run", {BINDING_VARIABLE: binding.text if binding else None})
        return variables

    def launches(self, ranks: Iterable[int], extras: Mapping[int, dict[str, Any]]) -> list[_core.Launch]:
        """For the core to start together, in this order. `extras` add to a rank's setup."""
        commands_on = functools.cache(lambda host: _Commands(self._hosts[host].code.directory))
        return [
            self._launch(rank, extras.get(rank, {}), commands_on(self.slots[rank].host)) for rank in ranks
        ]

    def _prepare(self, host: Host, workers: int, share: int, has_gpus: bool) -> _HostSetup:
        facts = host.run(ThisHost.facts)
        share = share or max(1, facts.cpus // workers)
        if warning := host.run(ThisHost.make_room, self.mesh, workers, self.role.threads or share):
            _core.report(warning)
        store, interpreter = "", self.role.python if isinstance(self.role.python, str) else facts.interpreter
        if self._specification:
            from shoal._venvs.store import interpreter_of

            store = host.run(ThisHost.environments_folder)
            interpreter = interpreter_of(store, self._specification)
        variables = Variables()
        if host.number:
            variables.apply("host", inherited(facts.variables))
            variables.apply("driver", travelling(self._inherited, facts.variables, facts.code is not None))
        else:
            variables.apply("driver", self._inherited)
        variables.apply("host", host.overrides)
        if facts.interface and _GLOO_INTERFACE not in variables:  # or it would go by the host's name
            variables.apply("host", {_GLOO_INTERFACE: facts.interface})
        variables.apply("run", marks_of(self._settings.run, host.number))
        leftovers = host.run(ThisHost.leftovers_file) if self.role.preload else ""
        topology = host.run(ThisHost.topology) if has_gpus else Topology()
        return _HostSetup(
            facts,
            facts.code or self._code,
            variables,
            interpreter,
            store,
            leftovers,
            workers,
            share,
            topology,
        )

    def _bindings_of(self, slots: Sequence[Slot]) -> Iterator[tuple[int, Binding]]:
        gpus_on: defaultdict[Host, list[Sequence[str]]] = defaultdict(list)
        for slot in slots:
            gpus_on[slot.host].append(slot.gpus)
        for rank, (host, gpus, *_) in enumerate(slots):
            there = self._hosts[host]
            users = {**there.variables, **self.role.variables[rank]}
            threads = self.role.threads or users_threads(users)
            if binding := binding_of(there.topology, gpus, gpus_on[host], users, there.share, threads):
                yield rank, binding

    def _shared_variables(self, rank: int) -> Variables:
        there = self._hosts[self.slots[rank].host]
        variables = there.variables.copy()
        if self.role.python is not None:
            variables.apply("python=", _activation(there.interpreter, variables))
        users = {**variables, **self.role.variables[rank]}
        share = self._bindings.get(rank, there).share
        variables.apply("threads", thread_variables(self.role.threads, share, users))
        return variables

    def _rank_variables(self, rank: int) -> dict[str, str | None]:
        host, own, _, visible = self.slots[rank]
        local_rank, masks = self._local_ranks[rank], {}
        if visible and self._has_gpus:
            shown = visible.names if self.role.sees_all_gpus else own
            masks = visible.showing(shown)
            local_rank = shown.index(own[0]) if own else 0  # code passes it to set_device()
        position = self.positions[rank]
        world = self._worlds.get(rank) or _World(None, position.rank, position.size)
        master, port = self._ports.get(world.first, (self.slots[0].host, 0))
        numbers = {
            "RANK": world.rank,
            "WORLD_SIZE": world.size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self._hosts[host].workers,
            "MASTER_ADDR": master.listen_address[0],
            "MASTER_PORT": port,
        }
        return {name: str(value) for name, value in numbers.items()} | masks

    def _launch(self, rank: int, extras: dict[str, Any], commands: _Commands) -> _core.Launch:
        host, gpus, *_ = self.slots[rank]
        there, follows_another = self._hosts[host], commands.has_begun
        boot = [there.interpreter, os.path.join(there.facts.package, "_worker", "boot.py")]
        position = self.positions[rank]
        setup = {
            "folder": there.facts.folder,
            "place": position._asdict() | {"mesh": self.mesh, "host": host.name, "gpus": gpus},
            "memory_limit": self._settings.memory_limit,
            **extras,
        }
        python = self._python_setup(rank, there)
        variables = self.variables(rank)
        variables.apply("", {"SHOAL_PYTHON_SETUP": python, "SHOAL_WORKER_SETUP": _as_text(setup)})
        command = commands.make(
            "worker", [*self.role.wrappers[rank], *boot, f"{self.mesh}[{position.rank}]"], variables
        )

        fork_server = None
        if modules := self.role.preload:
            shared = self._shared_variables(rank)
            shared.apply("", self.role.variables[rank])
            shared.apply("", marks_of(self._settings.run, host.number) | {"SHOAL_PYTHON_SETUP": python})
            shared.apply("", {LEFTOVERS_VARIABLE: there.leftovers})
            fork_server = (
                commands.make("fork server", [*boot, "--preload", *modules], shared),
                f"preloading {', '.join(modules)}",
            )
        builder = self._builder_on(there, commands)
        return command, os.fsencode(there.interpreter), builder, fork_server, host.number, follows_another

    def _python_setup(self, rank: int, there: _HostSetup) -> str:
        added = (self.role.variables[rank].get("PYTHONPATH") or "").split(os.pathsep)
        setup = {
            "version": __version__,
            "abi": there.facts.abi,
            "is_foreign": self.role.python is not None,
            "is_stored": bool(self._specification),
            "added": [entry for entry in added if entry],
            "path": there.code.path,
            "library": there.facts.library,
        }
        return _as_text(setup)

    def _builder_on(self, there: _HostSetup, commands: _Commands) -> _core.Preparation | None:
        if not self._specification:
            return None
        words = [there.facts.interpreter, "-c", _BUILDER, there.store, json.dumps(self._specification)]
        return commands.make(
            "builder", [*words, *there.code.path], there.variables
        ), "building its environment"


def _as_text(setup: dict[str, Any]) -> str:
    return marshal.dumps(setup, _MARSHAL_VERSION).hex()


def _activation(interpreter: str, variables: Mapping[str, str]) -> dict[str, str | None]:
    """So that programs which a worker starts are its environment's too."""
    programs = os.path.dirname(interpreter)
    return {
        "PATH": os.pathsep.join(filter(None, [programs, variables.get("PATH", os.defpath)])),
        "VIRTUAL_ENV": None,
        "PYTHONHOME": None,
    }
