"""The folder that holds what a run leaves on disk. docs/run-folder.md gives the format."""

import contextlib
import json
import os
import re
import socket
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from shoal import _core
from shoal._errors import Error

FORMAT = 1
AGENT_SOCKET = "agent.socket"
JOURNAL_SOCKET = "journal.socket"
POOLS_SOCKET = "pools.socket"

_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
_KEPT_MESHES = 4096
_GOOD_ENDINGS = ("ended", "was ended by its driver", "was stopped by `shoal stop`")
_KEPT_RUNS = 50
_KEPT_SECONDS = 30 * 86400


def runs_folder() -> str:
    if chosen := os.environ.get("SHOAL_RUNS_DIR"):
        return os.path.abspath(chosen)
    folder = os.path.abspath(os.path.join(os.environ.get("TMPDIR") or "/tmp", f"shoal-{os.getuid()}"))
    with contextlib.suppress(OSError):
        os.mkdir(folder, mode=0o700)
    # Anyone could have made it, in a place that all users can write.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if not stat.S_ISDIR((found := os.lstat(folder)).st_mode) or found.st_uid != os.getuid():
            raise Error(f"{folder} is not a folder of this user's. Set SHOAL_RUNS_DIR to another place.")
    return folder


def run_folders() -> list[str]:
    """This user's, with the one that changed last at the end."""
    changed = {}
    with contextlib.suppress(OSError), os.scandir(runs_folder()) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # another run may be pruning it
                if (
                    _RUN_ID.fullmatch(entry.name)
                    and (found := entry.stat(follow_symlinks=False)).st_uid == os.getuid()
                ):
                    changed[entry.path] = found.st_mtime
    return sorted(changed, key=changed.__getitem__)


@contextlib.contextmanager
def socket_address(folder: str, name: str) -> Iterator[str]:
    """By way of a descriptor, since an address holds only 107 bytes of a path."""
    opened = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{opened}/{name}"
    finally:
        os.close(opened)


def connect(folder: str, name: str) -> socket.socket:
    with socket_address(folder, name) as address, socket.socket(socket.AF_UNIX) as peer:
        peer.connect(address)
        return peer.dup()


def has_agent(folder: str) -> bool:
    try:
        connect(folder, AGENT_SOCKET).close()
    except OSError:
        return False
    return True


def write(folder: str, name: str, record: Mapping[str, Any]) -> None:
    """Readers see the old record or the new, never a part."""
    path = os.path.join(folder, name)
    with open(path + ".new", "w", encoding="utf-8") as file:
        file.write(json.dumps(record))
    os.replace(path + ".new", path)


def _prune(host: str) -> None:
    """Failed runs have a count of their own, so that a sweep does not push out the crash before it."""
    failures = 0
    for newer, folder in enumerate(reversed(run_folders())):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            is_young = time.time() - os.stat(folder).st_mtime < _KEPT_SECONDS
            if is_young and newer < _KEPT_RUNS:
                continue
            record = _read(folder, "run.json")
            if record["host"] != host or has_agent(folder):  # another host's may be running
                continue
            if is_young and failures < _KEPT_RUNS and (record.get("error") or not _ended_well(folder)):
                failures += 1
                continue
            for name in os.listdir(folder):
                os.unlink(os.path.join(folder, name))
            os.rmdir(folder)


def _ended_well(folder: str) -> bool:
    try:
        state = _read(folder, "state.json")
        workers = state["workers"] + [worker for host in state.get("hosts", ()) for worker in host["workers"]]
        pooled = {
            origin for pool in state.get("pools", ()) if not pool["failure"] for origin in pool["origins"]
        }
        dead = [worker for worker in workers if worker["phase"] == "dead"]
        return state["ending"] in _GOOD_ENDINGS and all(worker["origin"] in pooled for worker in dead)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _read(folder: str, name: str) -> Any:
    with open(os.path.join(folder, name), "rb") as file:
        return json.load(file)


class RunFolder:
    def __init__(
        self,
        name: str | None,
        host: str,
        stall_after: float | None,
        *,
        pid: int | None = None,
        command: list[str] | None = None,
    ) -> None:
        """`pid` and `command` are the driver's, if that is another process."""
        self.run = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self.name = name or self.run
        self._record: dict[str, Any] = {
            "format": FORMAT,
            "name": self.name,
            "host": host,
            "pid": pid or os.getpid(),
            "started": time.time(),
            "started_monotonic_ns": time.monotonic_ns(),
            "command": command or sys.orig_argv,
            "interactive": hasattr(sys, "ps1") or "ipykernel" in sys.modules,
            "stall_after": stall_after,
            "meshes": [],
            "error": None,
        }
        try:
            self.path = os.path.join(runs_folder(), self.run)
            os.makedirs(self.path, mode=0o700)
            write(self.path, "run.json", self._record)
        except OSError as error:
            raise Error(
                f"could not make this run's folder: {error}. Set SHOAL_RUNS_DIR to another place."
            ) from None
        _prune(host)

    def add_mesh(self, name: str, shape: Mapping[str, int], guest: int, inside: str | None) -> None:
        # One entry for a name, or a run that spawns and stops for a week would have no bound on this file.
        others = [mesh for mesh in self._record["meshes"] if (mesh["name"], mesh["guest"]) != (name, guest)]
        mesh = {"name": name, "shape": dict(shape), "guest": guest, "inside": inside}
        self._record["meshes"] = [*others, mesh][-_KEPT_MESHES:]
        self._update()

    def note_error(self, error: str) -> None:
        self._record["error"] = error
        self._update()

    def _update(self) -> None:
        try:
            write(self.path, "run.json", self._record)
        except OSError as error:
            _core.report(f"could not update this run's record: {error}".encode(errors="replace").decode())
