"""Reads the flight recorder's files. docs/run-folder.md gives the format. A file may stop anywhere."""

import bisect
import itertools
import os
import struct
from collections.abc import Iterator, Set
from typing import BinaryIO

from shoal._errors import Error

KINDS = dict(enumerate(["call", "constructor", "stream", "push", "span", "send", "wait", "gap"], 1))
OUTCOMES = {2: "returned", 3: "raised", 4: "paused"}
CALL_KINDS = ("call", "constructor", "stream", "push")
CALL_NUMBERS = {number for number, kind in KINDS.items() if kind in CALL_KINDS}

Event = tuple[int, int, int, int, float, float, float, int, int, int, bytes]
"""Start, length, id, parent, queued, unpacking, packing, outcome, guest, kind and name."""

_MAGIC, _VERSION = b"SHOALREC", 2
_HEADER = struct.Struct("<8sII")
_EVENT = struct.Struct("<qqQQfffB3xIB43s")
_ID_WORD = 2
_LATEST = 1024
LATEST_BYTES = _LATEST * _EVENT.size


class OtherFormat(Error):
    """A record was written by another Shoal."""


def read(folder: str, process: int, since_ns: int | None = None) -> Iterator[Event]:
    """In the order of their ends."""
    for file, count in _files(folder, process):
        yield from _events(file, 0 if since_ns is None else _first_to_end(file, count, since_ns), count)


def latest_ends(folder: str, worker: int, calls: Set[int]) -> dict[int, bool]:
    """Which of these are among the latest that a worker finished, and whether each raised."""
    ends = {}
    try:
        for file, count in _files(folder, worker):
            data = _bytes_of(file, max(0, count - _LATEST), count)
            ids = memoryview(data).cast("Q")[_ID_WORD :: _EVENT.size // 8].tolist()
            for place in itertools.compress(itertools.count(), map(calls.__contains__, ids)):
                _, _, call, *_, outcome, _, kind, _ = _EVENT.unpack_from(data, place * _EVENT.size)
                if kind in CALL_NUMBERS and OUTCOMES.get(outcome) in ("returned", "raised"):
                    ends[call] = OUTCOMES[outcome] == "raised"
    except OtherFormat:
        return {}
    return ends


def _files(folder: str, process: int) -> Iterator[tuple[BinaryIO, int]]:
    """Each with its number of whole events."""
    newest = os.path.join(folder, f"worker-{process}.events" if process else "driver.events")
    for path in newest + ".old", newest:
        try:
            file = open(path, "rb")  # noqa: SIM115 - only the opening may fail quietly
        except OSError:
            continue
        with file:
            if len(header := file.read(_HEADER.size)) < _HEADER.size or not header.startswith(_MAGIC):
                continue
            _, version, size = _HEADER.unpack(header)
            if (version, size) != (_VERSION, _EVENT.size):
                raise OtherFormat(f"{path} has format {version}, and this Shoal reads format {_VERSION}")
            yield file, (os.fstat(file.fileno()).st_size - _HEADER.size) // _EVENT.size


def _events(file: BinaryIO, first: int, end: int) -> Iterator[Event]:
    return _EVENT.iter_unpack(_bytes_of(file, first, end))


def _bytes_of(file: BinaryIO, first: int, end: int) -> bytes:
    data = os.pread(file.fileno(), (end - first) * _EVENT.size, _HEADER.size + first * _EVENT.size)
    return data[: len(data) - len(data) % _EVENT.size]


def _first_to_end(file: BinaryIO, count: int, since_ns: int) -> int:
    def end_of(index: int) -> int:
        return next((start + length for start, length, *_ in _events(file, index, index + 1)), since_ns)

    return bisect.bisect_left(range(count), since_ns, key=end_of)
