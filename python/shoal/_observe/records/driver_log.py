"""Keeps what the driver prints in a file like its workers' logs. docs/run-folder.md gives the format."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, TextIO

DRIVER_LOG = "driver.log"

_HEADER = b"shoal-log 1\n"
_MOST_BYTES = 4 << 20
_LONGEST_LINE = 1 << 16


class DriverLog:
    """It stands in for `sys.stdout` and `sys.stderr`. The descriptors stay the terminal's."""

    def __init__(self, folder: str) -> None:
        self._path, self._owner = os.path.join(folder, DRIVER_LOG), os.getpid()
        self._lock = threading.RLock()  # a signal's handler may print
        self._unfinished = {"o": "", "e": ""}
        self._is_open = True
        self._append(b"")  # so that the dashboard knows to open on it
        self._copies = {
            name: _Copying(stream, self, mark)
            for name, mark in (("stdout", "o"), ("stderr", "e"))
            if (stream := getattr(sys, name))
        }
        for name, copy in self._copies.items():
            setattr(sys, name, copy)

    def add(self, mark: str, text: str) -> None:
        if not self._is_open or os.getpid() != self._owner:
            return
        with self._lock:
            *lines, rest = (self._unfinished[mark] + text).split("\n")
            self._unfinished[mark] = _as_shown(rest) + "\r" * rest.endswith("\r")
            if lines:
                now = time.time_ns() // 1_000_000
                entries = "".join(f"{now} {mark} {_as_shown(line)}\n" for line in lines)
                self._append(entries.encode(errors="backslashreplace"))

    def close(self) -> None:
        for mark, rest in self._unfinished.items():
            self.add(mark, "\n" * bool(rest.strip()))
        self._is_open = False
        for name, copy in self._copies.items():
            if getattr(sys, name) is copy:  # or else another has wrapped it, and it only passes text on
                setattr(sys, name, copy.stream)

    def _append(self, entries: bytes) -> None:
        with contextlib.suppress(OSError), open(self._path, "ab") as file:  # a full disk fails no print
            file.write(_HEADER * (not file.tell()) + entries)
            if file.tell() >= _MOST_BYTES:
                os.replace(self._path, self._path + ".old")


class _Copying:
    def __init__(self, stream: TextIO, log: DriverLog, mark: str) -> None:
        self.stream, self._log, self._mark = stream, log, mark

    def write(self, text: str) -> int:
        written = self.stream.write(text)
        self._log.add(self._mark, text)
        return written

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _as_shown(line: str) -> str:
    """A progress bar draws over itself."""
    return line.rstrip("\r").rpartition("\r")[2][:_LONGEST_LINE]
