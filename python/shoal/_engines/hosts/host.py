"""A host, as the driver needs to know it to start workers there."""

from __future__ import annotations

import abc
import contextlib
import os
import resource
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Concatenate, NamedTuple, ParamSpec, TypeVar

from shoal import _core
from shoal._errors import PlacementError
from shoal._runtime import PACKAGE

from .gpus import Gpus, gpus_of
from .topology import Topology, topology_of

T = TypeVar("T")
P = ParamSpec("P")

_HOSTS_AT_ONCE = 128
_OWN_THREADS = 2  # of each worker
# For each worker, and besides, while one starts.
_AGENTS_DESCRIPTORS, _DRIVERS_DESCRIPTORS, _SPARE_DESCRIPTORS = 5, 1, 32


class HostFacts(NamedTuple):
    cpus: int
    variables: dict[str, str]
    interpreter: str
    abi: str
    library: str  # the interpreter's own
    package: str  # Shoal's folder
    folder: str  # the run's
    code: Code | None  # if the user's is not where the driver has it
    interface: str | None  # on which the other hosts reach it


class Code(NamedTuple):
    directory: str
    path: list[str]

    @classmethod
    def of_this_process(cls) -> Code:
        return cls(os.getcwd(), [os.fspath(entry) for entry in sys.path])


class Host(abc.ABC):
    def __init__(self, number: int, name: str) -> None:
        self.number, self.name = number, name  # the driver's is number 0
        self.listen_address = "127.0.0.1", 0  # where it listens, once the run has several hosts
        self.overrides: dict[str, str | None] = {}  # its engine's, of the driver's variables

    @property
    def loss(self) -> str:
        """Why it was lost, if it was."""
        return ""

    @abc.abstractmethod
    def run(self, function: Callable[Concatenate[ThisHost, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs one of Shoal's own functions there."""

    def tell(
        self, function: Callable[Concatenate[ThisHost, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """As `run`, but never waits for another host, since a stop must not depend on its daemon."""
        self.run(function, *args, **kwargs)

    @abc.abstractmethod
    def cpus(self) -> int: ...

    @abc.abstractmethod
    def gpus(self) -> Gpus: ...


class ThisHost(Host):
    def __init__(self, number: int, name: str, folder: str, agent: int, own_code: bool = False) -> None:
        super().__init__(number, name)
        self._folder, self._agent, self._has_own_code = folder, agent, own_code
        self.has_had_workers = False
        self._ports: dict[int, socket.socket] = {}
        self._leftovers: IO[bytes] | None = None
        _these_hosts.add(self)

    def run(self, function: Callable[Concatenate[ThisHost, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return function(self, *args, **kwargs)

    def facts(self) -> HostFacts:
        address, port = self.listen_address
        return HostFacts(
            cpus=usable_cpus(),
            variables=dict(os.environ),
            interpreter=sys.executable,
            abi=sys.implementation.cache_tag + sys.abiflags,
            library=os.path.dirname(os.__file__),
            package=PACKAGE,
            folder=self._folder,
            code=Code.of_this_process() if self._has_own_code else None,
            interface={text: name for name, text in _core.interfaces()}.get(address) if port else None,
        )

    def cpus(self) -> int:
        return usable_cpus()

    def gpus(self) -> Gpus:
        return gpus_of(os.environ)

    def topology(self) -> Topology:
        """Workers inherit the agent's affinity, which the kernel keeps within its cgroup's."""
        try:
            return topology_of(os.sched_getaffinity(self._agent))
        except OSError:  # the agent has gone, which the spawn itself reports
            return Topology()

    def environments_folder(self) -> str:
        from shoal._venvs.store import environments_folder

        return environments_folder()

    def leftovers_file(self) -> str:
        """Where fork servers list the temporary folders of their imports, since they end by SIGKILL."""
        import tempfile

        self._leftovers = self._leftovers or tempfile.TemporaryFile()  # noqa: SIM115
        return f"/proc/{os.getpid()}/fd/{self._leftovers.fileno()}"

    def remove_leftovers(self) -> None:
        """Once the agent has ended."""
        if listing := self._leftovers:
            import shutil

            with listing:
                self._leftovers = None
                for folder in listing.read().split(b"\0")[:-1]:
                    shutil.rmtree(folder, ignore_errors=True)

    def reserve_port(self) -> int:
        """Holds a port without listening on it. The kernel then gives it to nobody who asks for any free
        port, but torch's store, which also sets SO_REUSEADDR, can still bind it."""
        bound = socket.socket(socket.AF_INET6 if ":" in self.listen_address[0] else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("", 0))
        port: int = bound.getsockname()[1]
        self._ports[port] = bound
        return port

    def release_port(self, port: int) -> None:
        if bound := self._ports.pop(port, None):
            bound.close()

    def make_room(self, mesh: str, workers: int, threads: int) -> str:
        """Raises the limits that these new workers need. Returns a warning if their pools will not fit."""
        self.has_had_workers = True
        asked = f"mesh '{mesh}' needs {workers} workers on {self.name}"
        try:
            for pid, each in (self._agent, _AGENTS_DESCRIPTORS), (os.getpid(), _DRIVERS_DESCRIPTORS):
                _make_room_for_descriptors(asked, pid, workers * each + _SPARE_DESCRIPTORS)
            return self._make_room_for_threads(asked, workers * _OWN_THREADS, workers * (threads - 1))
        except OSError:  # the agent has gone, which the spawn itself reports
            return ""

    def _make_room_for_threads(self, asked: str, needed: int, optional: int) -> str:
        """Workers inherit the agent's limit."""
        limit = _core.room_for_threads(self._agent)
        if limit and limit[0] < needed + optional:
            _raise_soft_limit(self._agent, resource.RLIMIT_NPROC)
            limit = _core.room_for_threads(self._agent)
        room, text = limit or (sys.maxsize, "")
        if room < needed:
            raise PlacementError(f"{asked}, with {needed} threads at the least. {text}")
        if room < needed + optional:
            return f"{asked}, whose pools may take {needed + optional} threads. {text} Lower threads=."
        return ""


def usable_cpus() -> int:
    allocated = os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("SHOAL_POD_CPUS", "")
    return min(_core.usable_cpus(), (allocated.isdecimal() and int(allocated)) or sys.maxsize)


def on_each(hosts: Iterable[Host], work: Callable[[Host], T]) -> dict[Host, T]:
    """Many at once. On daemon threads, which Ctrl-C and the exit need not wait for."""
    hosts = list(dict.fromkeys(hosts))
    if len(hosts) < 2:
        return {host: work(host) for host in hosts}
    from concurrent.futures import Future

    outcomes: dict[Host, Future[T]] = {host: Future() for host in hosts}

    waiting = iter(hosts)

    def attend() -> None:
        for host in waiting:
            try:
                outcomes[host].set_result(work(host))
            except BaseException as error:
                outcomes[host].set_exception(error)

    for _ in hosts[:_HOSTS_AT_ONCE]:
        threading.Thread(target=attend, daemon=True).start()
    return {host: outcome.result() for host, outcome in outcomes.items()}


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
