"""Locking, listing and removing what is in the store."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .store import KEY_LENGTH
from .use import RECORD

# The folder may be one that the user chose, and hold other things too.
_OURS = re.compile(rf"([0-9a-f]{{{KEY_LENGTH}}})(\.lock|\.[0-9a-f]+\.partial)?")


@dataclass(frozen=True)
class Stored:
    key: str
    prefix: str
    python: str
    specification: dict[str, Any]
    used: float
    in_use: bool


@contextlib.contextmanager
def locked(folder: str, key: str, before_waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """If another process has the lock, waits, or without `before_waiting` raises BlockingIOError."""
    path = os.path.join(folder, f"{key}.lock")
    while True:
        with open(path, "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if before_waiting is None:
                    raise
                before_waiting()
                before_waiting = lambda: None  # noqa: E731
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(lock.fileno()), os.stat(path)):
                    continue
            except FileNotFoundError:  # whoever had it last has removed it, so it guards nothing
                continue
            try:
                yield
            finally:
                Path(path).unlink(missing_ok=True)
            return


def new_partial(folder: str, key: str) -> str:
    """Never the same name twice: what a killed build started may still be writing to its own."""
    return os.path.join(folder, f"{key}.{os.urandom(6).hex()}.partial")


def remove_partials(folder: str, key: str) -> None:
    """The caller has the key's lock."""
    for partial in Path(folder).glob(f"{key}.*.partial"):
        shutil.rmtree(partial, ignore_errors=True)


def remove_remains(folder: str) -> None:
    """Of every killed build, and of no running one."""
    for key in {match[1] for match in _entries(folder) if match[2]}:
        with contextlib.suppress(OSError), locked(folder, key):
            remove_partials(folder, key)


def all_stored(folder: str) -> list[Stored]:
    """The least recently used first."""
    found = []
    for key in (match[1] for match in _entries(folder) if not match[2]):
        prefix = os.path.join(folder, key)
        with (
            contextlib.suppress(OSError, ValueError, KeyError, TypeError),
            open(os.path.join(prefix, RECORD), "rb") as file,
        ):
            record, used = json.load(file), os.fstat(file.fileno()).st_mtime
            in_use = _is_held(file.fileno())
            found.append(Stored(key, prefix, record["python"], record["specification"], used, in_use))
    return sorted(found, key=lambda stored: stored.used)


def remove_if_idle(folder: str, key: str, seconds: float) -> bool:
    """Removes an environment that no process uses, and none has started in for that long."""
    prefix = os.path.join(folder, key)
    try:
        with locked(folder, key), open(os.path.join(prefix, RECORD), "r+b") as record:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if seconds and time.time() - os.fstat(record.fileno()).st_mtime < seconds:
                return False
            os.rename(prefix, new_partial(folder, key))
            remove_partials(folder, key)
    except (BlockingIOError, FileNotFoundError):
        return False
    return True


def _is_held(record: int) -> bool:
    try:
        fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # NFS refuses this lock to a reader, held or not
        return isinstance(error, BlockingIOError)
    return False


def _entries(folder: str) -> list[re.Match[str]]:
    try:
        return list(filter(None, map(_OURS.fullmatch, os.listdir(folder))))
    except FileNotFoundError:
        return []
