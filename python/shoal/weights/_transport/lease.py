"""An open IPC handle keeps its sender's memory from being freed. A lease says for how long it may stay open.

It is a pipe, which becomes readable when the sender frees any of that memory, drops the lease or dies.
"""

import os
import select
import threading
import weakref
from collections.abc import Callable, Collection
from typing import NamedTuple

from shoal._serde import allocations

_CHECK_SECONDS = 0.5


class LeaseAddress(NamedTuple):
    pid: int
    descriptor: int
    nonce: bytes  # since descriptors are used again


class Lease:
    def __init__(self, covered: Collection[allocations.Allocation]) -> None:
        self._covered = covered
        self._has_ended = threading.Event()
        pipe = os.pipe()
        self.address = LeaseAddress(os.getpid(), pipe[0], os.urandom(8))
        weakref.finalize(self, self._has_ended.set)
        _start(_end_when_freed, covered, self._has_ended, pipe)

    def holds(self) -> bool:
        return not self._has_ended.is_set() and allocations.are_alive(self._covered)


def call_at_end(lease: LeaseAddress, holder: object, release: Callable[[], object]) -> None:
    """From another thread, unless `holder` has gone by then. Raises OSError if the sender has."""
    pipe = os.open(f"/proc/{lease.pid}/fd/{lease.descriptor}", os.O_RDONLY | os.O_NONBLOCK)
    _start(_release_at_end, pipe, weakref.ref(holder), release)


def _end_when_freed(
    covered: Collection[allocations.Allocation], has_ended: threading.Event, pipe: tuple[int, int]
) -> None:
    while not has_ended.wait(_CHECK_SECONDS) and allocations.are_alive(covered):
        pass
    has_ended.set()
    os.write(pipe[1], b"\0")  # closing would not show while a forked child has it open
    for end in pipe:
        os.close(end)


def _release_at_end(pipe: int, holder: Callable[[], object], release: Callable[[], object]) -> None:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    while not poller.poll(_CHECK_SECONDS * 1000) and holder() is not None:
        pass
    os.close(pipe)
    if holder() is not None:
        release()


def _start(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="shoal-ipc-lease", daemon=True).start()
