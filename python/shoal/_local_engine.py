"""The engine for one machine: an agent as a child of the driver, and the command line of each worker."""

import contextlib
import marshal
import math
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping

from . import _core, _layout
from ._errors import Error

Command = tuple[list[bytes], list[bytes], bytes]

_LOOPBACK = "127.0.0.1"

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


def reserve_port() -> socket.socket:
    """Holds a port without listening on it. The kernel then gives it to nobody who asks for any free port,
    but torch's store, which also sets SO_REUSEADDR, can still bind it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    _port_holders.add(holder)
    return holder


class LocalEngine:
    def __init__(self, run: str, host: str, folder: str) -> None:
        self._run = run
        self._host = host
        self._memory_limit = _memory_limit()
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
            self.driver = _core.Driver(ours.detach(), host, os.fsencode(folder), self._memory_limit)

    def commands(
        self, mesh: str, shape: dict[str, int], port: int, variables: Mapping[str, str]
    ) -> list[Command]:
        size = math.prod(shape.values())
        boot = os.path.join(os.path.dirname(__file__), "_worker", "boot.py")
        added = [entry for entry in variables.get("PYTHONPATH", "").split(os.pathsep) if entry]
        path = added + [os.fspath(entry) for entry in sys.path]
        inherited = dict(os.environb)
        # Left by torchrun, it would send rank 0 to a store that nobody runs.
        inherited.pop(b"TORCHELASTIC_USE_AGENT_STORE", None)
        commands = []
        for rank, coords in enumerate(_layout.coordinates(shape)):
            place = {
                "mesh": mesh,
                "rank": rank,
                "size": size,
                "coords": coords,
                "shape": shape,
                "host": self._host,
            }
            setup = {"path": path, "run": self._run, "place": place, "memory_limit": self._memory_limit}
            own = {
                "RANK": rank,
                "WORLD_SIZE": size,
                "LOCAL_RANK": rank,
                "LOCAL_WORLD_SIZE": size,
                "MASTER_ADDR": _LOOPBACK,
                "MASTER_PORT": port,
                **variables,
                "SHOAL_RUN": self._run,
                "SHOAL_WORKER_SETUP": marshal.dumps(setup).hex(),
            }
            environment = inherited | {
                os.fsencode(name): os.fsencode(str(value)) for name, value in own.items()
            }
            arguments = [os.fsencode(word) for word in (sys.executable, "-P", boot, f"{mesh}[{rank}]")]
            commands.append((arguments, [b"=".join(pair) for pair in environment.items()], os.getcwdb()))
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
