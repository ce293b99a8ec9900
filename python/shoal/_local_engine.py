"""The engine for one machine: an agent as a child of the driver, and the command line of each worker."""

import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from . import _core, _layout, _stacks
from ._errors import Error
from ._gpus import MASK
from ._run_folder import RunFolder

Command = tuple[list[bytes], list[bytes], bytes]

_LOOPBACK = "127.0.0.1"
_PACKAGE = os.path.dirname(__file__)
_STALL_REPORTER = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from shoal._diagnose import stall; stall.print_report(sys.argv[1])"
)

_port_holders: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _release_ports() -> None:
    for holder in _port_holders:
        holder.close()


os.register_at_fork(after_in_child=_release_ports)


def _memory_limit() -> int:
    text = os.environ.get("SHOAL_SHARED_MEMORY_MIB") or str(2**20)
    if not text.isdecimal():
        raise ValueError(f"SHOAL_SHARED_MEMORY_MIB must be a whole number, not {text!r}")
    return min(int(text), 2**20) * 2**20


def _folds_output() -> bool:
    mode = os.environ.get("SHOAL_CONSOLE") or "folded"
    if mode not in ("folded", "all"):
        raise ValueError(f"SHOAL_CONSOLE must be 'folded' or 'all', not {mode!r}")
    return mode == "folded"


def _command(arguments: Iterable[str], environment: Mapping[bytes, bytes], directory: bytes) -> Command:
    words = [os.fsencode(word) for word in (sys.executable, "-P", *arguments)]
    return words, [b"=".join(pair) for pair in environment.items()], directory


def reserve_port() -> socket.socket:
    """Holds a port without listening on it. The kernel then gives it to nobody who asks for any free port,
    but torch's store, which also sets SO_REUSEADDR, can still bind it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    _port_holders.add(holder)
    return holder


class Blueprint(NamedTuple):
    """A mesh's workers as they were asked for, so that a restart gives the same again."""

    mesh: str
    shape: dict[str, int]
    gpus: list[tuple[str, ...]] | None  # by rank
    variables: Mapping[str, str]
    inherited: dict[bytes, bytes]
    path: list[str]
    directory: bytes

    @property
    def all_gpus(self) -> list[str]:
        return [gpu for of_rank in self.gpus or () for gpu in of_rank]


class LocalEngine:
    def __init__(self, folder: RunFolder, host: str, stall_after: float | None, grace: float) -> None:
        self._run = folder.run
        self._folder = folder.path
        self._host = host
        self._memory_limit = _memory_limit()
        folds_output = _folds_output()
        path = [os.path.abspath(entry) for entry in sys.path]
        reporter = _command(["-c", _STALL_REPORTER, folder.path, *path], os.environb, b"/")
        program = os.path.join(os.path.dirname(_core.__file__), "shoal-agent")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                # In a session of its own, so that Ctrl-C reaches the driver alone.
                self._agent = subprocess.Popen(
                    [program, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                raise Error(f"could not start Shoal's agent: {error}") from None
            self.driver = _core.Driver(
                stack_file=os.dup(_stacks.serve_in_driver()),
                agent_socket=ours.detach(),
                host=host,
                folder=os.fsencode(folder.path),
                package=os.fsencode(_PACKAGE),
                memory_limit=self._memory_limit,
                grace_ns=round(grace * 1e9),
                stall_ns=round((stall_after or 0) * 1e9),
                stall_reporter=reporter,
                fold_output=folds_output,
            )

    def blueprint(
        self,
        mesh: str,
        shape: dict[str, int],
        gpus: list[tuple[str, ...]] | None,
        variables: Mapping[str, str],
    ) -> Blueprint:
        added = [entry for entry in variables.get("PYTHONPATH", "").split(os.pathsep) if entry]
        path = added + [os.fspath(entry) for entry in sys.path]
        inherited = dict(os.environb)
        # Left by torchrun, it would send rank 0 to a store that nobody runs.
        inherited.pop(b"TORCHELASTIC_USE_AGENT_STORE", None)
        return Blueprint(mesh, shape, gpus, variables, inherited, path, os.getcwdb())

    def commands(
        self, plan: Blueprint, ranks: Iterable[int], port: socket.socket, channels: Mapping[int, list[str]]
    ) -> list[Command]:
        """`channels` are, by rank, those that must push to a worker before it serves."""
        boot = os.path.join(_PACKAGE, "_worker", "boot.py")
        coordinates = _layout.coordinates(plan.shape)
        size = len(coordinates)
        commands = []
        for rank in ranks:
            gpus = plan.gpus[rank] if plan.gpus else ()
            place = {
                "mesh": plan.mesh,
                "rank": rank,
                "size": size,
                "coords": coordinates[rank],
                "shape": plan.shape,
                "host": self._host,
                "gpus": gpus,
            }
            setup = {
                "path": plan.path,
                "folder": self._folder,
                "place": place,
                "channels": channels.get(rank, []),
                "memory_limit": self._memory_limit,
            }
            own = {
                "RANK": rank,
                "WORLD_SIZE": size,
                "LOCAL_RANK": 0 if gpus else rank,  # code passes it to set_device()
                "LOCAL_WORLD_SIZE": size,
                "MASTER_ADDR": _LOOPBACK,
                "MASTER_PORT": port.getsockname()[1],
                **({MASK: ",".join(gpus)} if plan.gpus else {}),
                **plan.variables,
                "SHOAL_RUN": self._run,
                "SHOAL_WORKER_SETUP": marshal.dumps(setup).hex(),
            }
            environment = plan.inherited | {
                os.fsencode(name): os.fsencode(str(value)) for name, value in own.items()
            }
            commands.append(_command([boot, f"{plan.mesh}[{rank}]"], environment, plan.directory))
        return commands

    def close(self) -> None:
        self.driver.close()
        if self._agent.wait() < 0:
            self._end_orphans()

    def _end_orphans(self) -> None:
        """A killed agent takes its workers along, but not what they started."""
        ended: set[int] = set()
        while orphans := set(filter(self._is_of_run, _process_ids())) - ended:
            for pid in orphans:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            ended |= orphans

    def _is_of_run(self, pid: int) -> bool:
        # Either mark can be lost: the session to setsid(), and the variable to a new process title.
        try:
            if os.getsid(pid) == self._agent.pid:
                return True
            with open(f"/proc/{pid}/environ", "rb") as variables:
                return f"SHOAL_RUN={self._run}".encode() in variables.read().split(b"\0")
        except OSError:
            return False


def _process_ids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]
