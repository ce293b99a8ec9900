"""Reads the log files of workers, and the driver's. docs/run-folder.md gives the format."""

import copy
import os
from collections.abc import Iterator
from typing import NamedTuple

from .driver_log import DRIVER_LOG
from .runs import BadRun
from .state import Process

_STREAMS = {b"o": "stdout", b"e": "stderr"}
_STAMP_DIGITS = 19


class Line(NamedTuple):
    time: float
    worker: Process
    stream: str
    text: bytes


class Log:
    """One worker's lines. Each read gives the new ones, even if a full file was replaced meanwhile."""

    def __init__(self, folder: str, worker: Process) -> None:
        self._path = os.path.join(folder, f"worker-{worker.id}.log" if worker.id else DRIVER_LOG)
        self.worker = worker
        self._read: dict[tuple[int, bytes], int] = {}  # how much of each file

    def read(self) -> Iterator[Line]:
        before, self._read = self._read, {}
        for path in (self._path + ".old", self._path):
            try:
                with open(path, "rb") as file:
                    # With its first entry, since a new file may get the inode of a deleted one.
                    identity = (os.fstat(file.fileno()).st_ino, file.readline() + file.readline())
                    start = file.seek(before.get(identity, 0))
                    data = file.read()
            except FileNotFoundError:
                continue
            except OSError as error:
                raise BadRun(f"could not read {path}: {error.strerror}") from None
            whole = data.rfind(b"\n") + 1
            self._read[identity] = start + whole
            yield from self._parse(data[:whole])

    def peek(self) -> Iterator[Line]:
        """What a read would give. The next read starts from the same place."""
        return copy.copy(self).read()

    def _parse(self, data: bytes) -> Iterator[Line]:
        for entry in data.split(b"\n"):
            stamp, _, rest = entry.partition(b" ")
            if stamp.isdigit() and len(stamp) <= _STAMP_DIGITS and rest[:1] in _STREAMS:
                yield Line(int(stamp) / 1000, self.worker, _STREAMS[rest[:1]], rest[2:])
