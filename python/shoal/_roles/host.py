"""A host, as the driver needs to know it to start workers there."""

from __future__ import annotations

import contextlib
import os
import resource
import socket
import sys
import weakref
from typing import NamedTuple, Protocol

from .. import _core
from .._errors import PlacementError
from .gpus import Gpus, gpus_of

_OWN_THREADS = 2  # of each worker
# For each worker, and besides, while one starts.
_AGENTS_DESCRIPTORS, _DRIVERS_DESCRIPTORS, _SPARE_DESCRIPTORS = 5, 1, 32


class Facts(NamedTuple):
    cpus: int
    variables: dict[str, str]
    interpreter: str
    package: str  # Shoal's folder
    folder: str  # the run's


class Host(Protocol):
    name: str
    address: str

    def facts(self) -> Facts: ...
    def gpus(self) -> Gpus: ...
    def environments_folder(self) -> str: ...
    def reserve_port(self) -> int: ...
    def release_port(self, port: int) -> None: ...
    def make_room(self, mesh: str, workers: int, threads: int) -> str:
        """Raises the limits that these new workers need. Returns a warning if their pools will not fit."""


class ThisHost:
    def __init__(self, name: str, address: str, folder: str, agent: int) -> None:
        self.name, self.address = name, address
        self._folder, self._agent = folder, agent
        self._ports: dict[int, socket.socket] = {}
        _these_hosts.add(self)

    def facts(self) -> Facts:
        allocated = os.environ.get("SLURM_CPUS_ON_NODE", "")
        cpus = min(_core.usable_cpus(), (allocated.isdecimal() and int(allocated)) or sys.maxsize)
        package = os.path.dirname(os.path.dirname(__file__))
        return Facts(cpus, dict(os.environ), sys.executable, package, self._folder)

    def gpus(self) -> Gpus:
        return gpus_of(os.environ)

    def environments_folder(self) -> str:
        from .._environments.store import environments_folder

        return environments_folder()

    def reserve_port(self) -> int:
        """Holds a port without listening on it. The kernel then gives it to nobody who asks for any free
        port, but torch's store, which also sets SO_REUSEADDR, can still bind it."""
        holder = socket.socket(socket.AF_INET6 if ":" in self.address else socket.AF_INET)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port: int = holder.getsockname()[1]
        self._ports[port] = holder
        return port

    def release_port(self, port: int) -> None:
        if holder := self._ports.pop(port, None):
            holder.close()

    def make_room(self, mesh: str, workers: int, threads: int) -> str:
        asked = f"mesh '{mesh}' needs {workers} workers on {self.name}"
        try:
            for pid, each in (self._agent, _AGENTS_DESCRIPTORS), (os.getpid(), _DRIVERS_DESCRIPTORS):
                _make_room_for_descriptors(asked, pid, workers * each + _SPARE_DESCRIPTORS)
            return self._make_room_for_threads(asked, workers * _OWN_THREADS, workers * (threads - 1))
        except OSError:  # the agent has gone, which the spawn itself reports
            return ""

    def _make_room_for_threads(self, asked: str, needed: int, in_pools: int) -> str:
        """Workers inherit the agent's limit."""
        limit = _core.room_for_threads(self._agent)
        if limit and limit[0] < needed + in_pools:
            _raise_soft_limit(self._agent, resource.RLIMIT_NPROC)
            limit = _core.room_for_threads(self._agent)
        room, text = limit or (sys.maxsize, "")
        if room < needed:
            raise PlacementError(f"{asked}, with {needed} threads at the least. {text}")
        if room < needed + in_pools:
            return f"{asked}, whose pools may take {needed + in_pools} threads. {text} Lower threads=."
        return ""


def _make_room_for_descriptors(asked: str, pid: int, needed: int) -> None:
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    used = len(os.listdir(f"/proc/{pid}/fd"))
    if used + needed > hard:
        raise PlacementError(
            f"{asked}, and so {needed} more open files in one process. "
            f"The limit (`ulimit -Hn`) is {hard}, and {used} are in use now."
        )
    if used + needed > soft:
        _raise_soft_limit(pid, resource.RLIMIT_NOFILE)


def _raise_soft_limit(pid: int, which: int) -> None:
    with contextlib.suppress(PermissionError):
        _, hard = resource.prlimit(pid, which)
        resource.prlimit(pid, which, (hard, hard))


def _release_ports() -> None:
    for host in _these_hosts:
        for port in list(host._ports):
            host.release_port(port)


_these_hosts: weakref.WeakSet[ThisHost] = weakref.WeakSet()
os.register_at_fork(after_in_child=_release_ports)
