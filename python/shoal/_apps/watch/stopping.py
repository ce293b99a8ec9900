"""Ends a job and all that it started on this host, which includes a Ray of its own and never another."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

from shoal._util import timeouts

from .hub_address import FOLDER_VARIABLE


class _ProcessId(NamedTuple):
    pid: int
    started: bytes  # since a pid may be used again


class Stop:
    def __init__(self, drivers: Iterable[int], folder: str) -> None:
        self._mark = os.fsencode(f"\0{FOLDER_VARIABLE}={folder}\0")
        pids = set(drivers)
        self._drivers = {process for process in _parents() if process.pid in pids}
        self._known = set(self._drivers)
        # Found while their children are still theirs. A run of Shoal's in the job has a grace of its own.
        self._agents = set(filter(_is_agent, self._find()))
        pids = {parent for process, parent in _parents().items() if process in self._agents}
        self._drivers |= self._agents | {process for process in self._known if process.pid in pids}
        self._due = time.monotonic() + timeouts.WATCH_GRACE
        self._has_warned_rest = False

    def begin(self) -> None:
        _send(self._drivers, signal.SIGTERM)
        _send(self._drivers, signal.SIGCONT)

    def hurry(self) -> None:
        self._due, self._has_warned_rest, self._agents = 0, True, set()

    def advance(self) -> bool:
        """Whether nothing is left."""
        left = self._find()
        if left & self._agents:  # each ends by itself, that long after its SIGTERM
            self._due = max(self._due, time.monotonic() + timeouts.WATCH_LEFTOVERS)
        if time.monotonic() >= self._due:
            _send(left, signal.SIGKILL)
        elif not left & self._drivers and not self._has_warned_rest:
            _send(left, signal.SIGTERM)
            self._due, self._has_warned_rest = time.monotonic() + timeouts.WATCH_LEFTOVERS, True
        return not left

    def _find(self) -> set[_ProcessId]:
        """Daemons, as from `ray start`, have lost their ancestors but still have the variable."""
        parents = _parents()
        found = {process for process in parents if process in self._known or self._is_marked(process.pid)}
        while True:
            pids = {process.pid for process in found}
            if not (more := {process for process, parent in parents.items() if parent in pids} - found):
                self._known = found
                return found
            found |= more

    def _is_marked(self, pid: int) -> bool:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            return self._mark in b"\0" + file.read()
        return False


def _parents() -> dict[_ProcessId, int]:
    """Of every living process of this user's, but for this one."""
    found = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            os.kill(pid, 0)
            if fields[0] != b"Z" and pid != os.getpid():
                found[_ProcessId(pid, fields[19])] = int(fields[1])
    return found


def _is_agent(process: _ProcessId) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/comm", "rb") as name:
        return name.read() == b"shoal-agent\n"
    return False


def _send(processes: Iterable[_ProcessId], number: int) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process.pid, number)
