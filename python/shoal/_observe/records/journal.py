"""A file of JSON lines that any process may add to, and that is thinned when full. It may stop anywhere."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from .events import OtherFormat

_VERSION = 1
_PATIENCE_SECONDS = 5.0  # for the lock, whose holder may be frozen


@dataclass(frozen=True)
class Journal:
    name: str
    most_bytes: int
    thin: Callable[[list[bytes], int], list[bytes]]  # gets the lines, and the bytes that it may keep

    @property
    def header(self) -> bytes:
        return f"shoal-{self.name} {_VERSION}\n".encode()

    def path(self, folder: str) -> str:
        return os.path.join(folder, f"{self.name}.journal")

    def add(self, folder: str, *records: dict[str, Any]) -> None:
        """Notes the time too, so it is for the driver's host."""
        path = self.path(folder)
        with _locked(path) as file:
            size = file.seek(0, os.SEEK_END)
            # A writer that was killed, or whose disk was full, has left part of a line.
            start = self.header if not size else b"\n" * (os.pread(file.fileno(), 1, size - 1) != b"\n")
            added = start + b"".join(line_of(one | {"monotonic_ns": time.monotonic_ns()}) for one in records)
            if size + len(added) <= self.most_bytes:
                file.write(added)
                return
            file.seek(0)
            lines = (file.read() + added).splitlines(keepends=True)[1:]
            with open(path + ".new", "wb") as new:
                new.writelines([self.header, *self.thin(lines, self.most_bytes // 2)])
            os.replace(path + ".new", path)


class Follower:
    """Reads what a journal has gained since the last time."""

    def __init__(self, journal: Journal, folder: str) -> None:
        self._journal, self._path = journal, journal.path(folder)
        self._last, self._end = b"", 0  # the last line that was read, and where it ends

    def read(self) -> tuple[bool, list[bytes]]:
        """Whether it was thinned, so that these are all of its lines, and the lines."""
        try:
            with open(self._path, "rb") as file:
                file.seek(self._end - len(self._last))
                is_anew = file.read(len(self._last)) != self._last
                start = file.seek(0 if is_anew else self._end)
                data = file.read()
        except FileNotFoundError:
            return False, []
        data = data[: data.rfind(b"\n") + 1]
        lines = data.splitlines(keepends=True)
        if lines and not start and not self._journal.header.startswith(lines[0].rstrip()):
            expected = self._journal.header.decode().strip()
            raise OtherFormat(f"{self._path} begins {lines[0][:40]!r}, and this Shoal reads '{expected}'")
        if lines or is_anew:
            self._last, self._end = lines[-1] if lines else b"", start + len(data)
        return is_anew, lines[not start :]


def line_of(record: dict[str, Any]) -> bytes:
    return json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def spread(steps: Sequence[int], most: int) -> list[int]:
    """Of rising steps, the first, the last and others evenly between. Thinning again keeps to the same."""
    if len(steps) <= max(most, 2):
        return list(steps)
    shift = ((steps[-1] - steps[0]) // max(1, most - 2)).bit_length()
    firsts = {step >> shift: step for step in reversed(steps)}
    return sorted({*firsts.values(), steps[-1]})


@contextlib.contextmanager
def _locked(path: str) -> Iterator[BinaryIO]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with open(path, "a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.001)
                continue
            except OSError:
                pass  # some cluster file systems have no locks
            try:
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):  # or it was thinned meanwhile
                    yield file
                    return
            finally:
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if there has been a fork
    raise TimeoutError(f"another process has held {path} for {_PATIENCE_SECONDS:g} s")
