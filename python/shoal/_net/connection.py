"""A socket between hosts whose bytes pass through TLS. The core does that, since `ssl` has no shared keys."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import os
import select
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from shoal import _core

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

T = TypeVar("T")

_MOST_AT_ONCE = 1 << 17


@functools.cache
def load_libssl() -> None:
    """Python's own if it has one, as conda's has. Raises if there is none."""
    with contextlib.suppress(ImportError):
        importlib.import_module("_ssl")
    _core.load_libssl()


def has_unread(peer: socket.socket) -> bool:
    """Whether it holds bytes that poll() cannot see."""
    return isinstance(peer, Connection) and peer.has_unread


class Connection(socket.socket):
    """Either Python sends and receives on it, or it is detached unused.

    One thread may send while another receives. Bytes that were changed on the way raise
    ConnectionAbortedError. Whoever polls it asks `has_unread` first.
    """

    _tls: _core.TlsSession | None = None
    _cores_key = b""
    _is_caller = _is_used = False

    def protect(self, own_key: bytes, cores_key: bytes, *, is_caller: bool) -> None:
        """Until then it is plain."""
        load_libssl()
        # The listener is TLS's client, which speaks last. So a caller's success means that it was admitted.
        self._tls = _core.TlsSession(self.fileno(), own_key, not is_caller)
        self._cores_key, self._is_caller = cores_key, is_caller

    @property
    def has_unread(self) -> bool:
        return self._tls is not None and self.fileno() >= 0 and self._tls.has_unread

    def shake_hands(self) -> None:
        """Next after `protect`. If it raises BlockingIOError, call it again once it is readable."""
        if tls := self._tls:
            self._flush(tls, lambda: select.POLLOUT if tls.has_unsent else select.POLLIN, self._deadline())

    def detach(self) -> tuple[int, bytes, bool]:  # type: ignore[override]
        """For the core: the descriptor, its key, and whether this end called.

        The core starts a session of its own, because one cannot be passed to another process.
        """
        if self._is_used:
            raise RuntimeError("a connection that has carried bytes cannot be detached")
        self._let_go()
        return super().detach(), self._cores_key, self._is_caller

    def close(self) -> None:
        self._let_go()
        super().close()

    def send(self, data: ReadableBuffer, flags: int = 0, /) -> int:
        if self._tls is None:
            return super().send(data, flags | socket.MSG_NOSIGNAL)
        return self._send(self._tls, data, self._deadline())

    def sendall(self, data: ReadableBuffer, flags: int = 0, /) -> None:
        if self._tls is None:
            super().sendall(data, flags | socket.MSG_NOSIGNAL)
            return
        rest, deadline = memoryview(data).cast("B"), self._deadline()
        while rest:
            rest = rest[self._send(self._tls, rest, deadline) :]

    def recv(self, bufsize: int, flags: int = 0, /) -> bytes:
        if self._tls is None:
            return super().recv(bufsize, flags)
        buffer = memoryview(bytearray(min(bufsize, _MOST_AT_ONCE)))
        return bytes(buffer[: self.recv_into(buffer, 0, flags)])

    def recv_into(self, buffer: WriteableBuffer, nbytes: int = 0, flags: int = 0) -> int:
        if (tls := self._tls) is None:
            return super().recv_into(buffer, nbytes, flags)
        if flags & ~socket.MSG_DONTWAIT:
            self._refuse()
        self._is_used, room = True, memoryview(buffer).cast("B")[: nbytes or None]
        if not room:
            return 0
        if flags:
            return tls.receive(room)
        return self._retry(lambda: tls.receive(room), lambda: select.POLLIN, self._deadline())

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("that would go round TLS")

    dup = recvfrom = recvfrom_into = recvmsg = recvmsg_into = _refuse
    sendfile = sendmsg = sendto = _refuse

    def _send(self, tls: _core.TlsSession, data: ReadableBuffer, deadline: float | None) -> int:
        self._is_used = True
        if not memoryview(data).nbytes:
            return 0
        sent = self._retry(lambda: tls.send(data), lambda: select.POLLOUT, deadline)
        if tls.has_unsent:
            self._flush(tls, lambda: select.POLLOUT, deadline)  # even once a receive has sent the rest
        return sent

    def _flush(self, tls: _core.TlsSession, event: Callable[[], int], deadline: float | None) -> None:
        def flush() -> None:
            if not tls.flush():
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))

        self._retry(flush, event, deadline)

    def _deadline(self) -> float | None:
        return None if (seconds := self.gettimeout()) is None else time.monotonic() + seconds

    def _retry(self, step: Callable[[], T], event: Callable[[], int], deadline: float | None) -> T:
        while (descriptor := self.fileno()) >= 0:
            try:
                return step()
            except BlockingIOError:
                if self.gettimeout() == 0:
                    raise
            poll = select.poll()
            poll.register(descriptor, event())
            left = None if deadline is None else max(0, deadline - time.monotonic())
            if not poll.poll(left and 1000 * left):
                raise TimeoutError("timed out")
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))

    def _let_go(self) -> None:
        if self._tls:
            self._tls.let_go()
