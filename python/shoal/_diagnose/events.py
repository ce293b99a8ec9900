"""Reads the flight recorder's files. docs/architecture.md gives the format."""

import os
import struct

_HEADER = struct.pack("<8sII", b"SHOALREC", 1, 64)
_EVENT = struct.Struct("<8xQ12xB35x")  # the call, and what happened
_RETURNED, _RAISED = 3, 4
_LATEST = 1024


def ends_in(path: str) -> dict[int, bool]:
    """The latest calls that a worker finished, and whether each raised. A file may stop anywhere."""
    try:
        with open(path, "rb") as file:
            if file.read(len(_HEADER)) != _HEADER:
                return {}
            count = (os.fstat(file.fileno()).st_size - len(_HEADER)) // _EVENT.size
            file.seek(max(0, count - _LATEST) * _EVENT.size, os.SEEK_CUR)
            data = file.read(min(count, _LATEST) * _EVENT.size)
    except OSError:
        return {}
    return {call: what == _RAISED for call, what in _EVENT.iter_unpack(data) if what in (_RETURNED, _RAISED)}
