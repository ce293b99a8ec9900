"""What runs in Ray's own workers. It travels by value, so that a node without Shoal can say so."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
from typing import Any

import ray
from ray import cloudpickle

STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"

_OF_RAYS_WORKERS = ("RAY_JOB_ID", "RAY_RAYLET_PID", "SPT_NOENV")
_STDERR_BYTES = 4000


def machine() -> tuple[object, ...]:
    """The same for processes that could stand in for each other. Containers on one kernel differ."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        spaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("net", "mnt", "pid")]
        return boot.read(), socket.gethostname(), os.getuid(), *spaces


def granted_gpus() -> list[str]:
    """By the names in the raylet's mask, if it has one, and whether or not Ray sets a mask itself."""
    return list(map(str, ray.get_runtime_context().get_accelerator_ids()["GPU"]))


def wait_at_stop(supervisor: Any, seconds: int, given: str | None) -> int:
    """In a job's supervisor. Only its default is raised, so a user's value wins. Returns what will hold."""
    if given:  # perhaps only in the job's command, where the supervisor would not see it
        os.environ.setdefault(STOP_WAIT, given)
    supervisor.DEFAULT_RAY_JOB_STOP_WAIT_TIME_S = max(seconds, supervisor.DEFAULT_RAY_JOB_STOP_WAIT_TIME_S)
    return int(os.environ.get(STOP_WAIT, supervisor.DEFAULT_RAY_JOB_STOP_WAIT_TIME_S))


def _raylet() -> int:
    """Not always the parent: `uv run` and the like stay in between. A container may hide the raylet."""
    with contextlib.suppress(KeyError, OSError), open(f"/proc/{os.environ['RAY_RAYLET_PID']}/comm") as name:
        if name.read() == "raylet\n":
            return int(os.environ["RAY_RAYLET_PID"])
    return os.getppid() or os.getpid()


class BundleActor:
    """Holds a mesh's part of a bundle that is the user's."""

    def gpus(self) -> list[str]:
        return granted_gpus()


class DaemonLauncher:
    """Starts its node's host daemon, and says how that is doing."""

    def __init__(self) -> None:
        # As this process was started: with the runtime environment, and before Ray set masks and threads.
        with open("/proc/self/environ", "rb") as file:
            pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
        self._variables = {name: value for name, _, value in pairs if name and name not in _OF_RAYS_WORKERS}

    def look(self, paths: list[str]) -> dict[str, Any]:
        return {
            "machine": machine(),
            "cpus": len(os.sched_getaffinity(0)),
            "python": sys.executable,
            "prefix": sys.prefix,
            "directory": os.getcwd(),
            "variables": self._variables,
            "present": list(filter(os.path.exists, paths)),
        }

    def launch(self, command: list[str], directory: str, added: dict[str, str], join_config: bytes) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._guard = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            cwd=directory,
            env=self._variables | added | {"RAY_RAYLET_PID": str(_raylet())},
        )
        assert self._guard.stdin
        with contextlib.suppress(BrokenPipeError), self._guard.stdin:  # news() then says why
            self._guard.stdin.write(join_config)

    def news(self, wait: bool = False) -> tuple[bool, str]:
        """Whether the host daemon has ended, and the end of its stderr."""
        assert self._guard.stdout
        self._guard.poll()
        ended = select.poll()
        ended.register(self._guard.stdout, select.POLLIN)
        has_ended, file = bool(ended.poll(None if wait else 0)), self._stderr.fileno()
        tail = os.pread(file, _STDERR_BYTES, max(0, os.fstat(file).st_size - _STDERR_BYTES))
        return has_ended, tail.decode(errors="replace").strip()


cloudpickle.register_pickle_by_value(sys.modules[__name__])
