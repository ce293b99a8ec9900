"""A read is one push of a channel made for it. Its two ends swap their descriptions over a Unix socket."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import struct
import threading
import time
import weakref
from typing import Any, NamedTuple

from shoal import Error, WaitTimeout, weights

_CREDENTIALS = struct.Struct("iII")  # pid, user and group
_RETRY_SECONDS = 0.1

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Address(NamedTuple):
    host: str
    pid: int
    socket: str  # abstract, so that no file is left behind


class TensorServer:
    """Serves this process's results, whatever its actor is doing."""

    def __init__(self, timeout: float) -> None:
        self.results: dict[str, list[Any]] = {}
        self.address = Address(socket.gethostname(), os.getpid(), f"\0shoal-ray-{os.urandom(16).hex()}")
        self._timeout = timeout
        self._listener = socket.socket(socket.AF_UNIX)
        _sockets.add(self._listener)
        self._listener.bind(self.address.socket)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="shoal-tensors", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                threading.Thread(
                    target=self._serve, args=self._listener.accept()[:1], name="shoal-send", daemon=True
                ).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, which may pass
                time.sleep(_RETRY_SECONDS)

    def _serve(self, peer: socket.socket) -> None:
        # The reader reports every failure that it lives to see.
        with peer, contextlib.suppress(OSError, EOFError, pickle.UnpicklingError, Error):
            _admit(peer, self._timeout)
            key, theirs = _hear(peer)
            with contextlib.ExitStack() as ends:
                try:
                    if (tensors := self.results.get(key)) is None:
                        raise Error("Ray has freed the result")
                    sender = ends.enter_context(weights.Sender(_named(tensors)))
                    own = sender.describe()
                    sender.connect([own, theirs])
                except Exception as error:
                    _say(peer, str(error))
                    return
                _say(peer, own)
                sender.send(timeout=self._timeout)


def read(server: Address, key: str, tensors: list[Any], timeout: float) -> None:
    """Fills `tensors` with that result."""
    kind = Error
    try:
        return _read(server, key, tensors, timeout)
    except TimeoutError:
        kind, why = WaitTimeout, f"it was silent for {timeout:g} s. It is stopped, or holds the GIL."
    except (ConnectionError, EOFError):
        why = "it has ended, or is in another container."
        if server.host != (here := socket.gethostname()):
            why = (
                f'this is {here}, and tensor_transport="shoal" works within one host. '
                "Place both actors on one node, or give this method another transport."
            )
    except Error as error:
        why = str(error)
    # Not chained: Ray keeps the error, and the cause's frames would keep the channel's memory.
    raise kind(f"cannot read tensors from pid {server.pid} on {server.host}: {why}")


def _read(server: Address, key: str, tensors: list[Any], timeout: float) -> None:
    with socket.socket(socket.AF_UNIX) as peer, weights.Receiver(_named(tensors)) as receiver:
        own = receiver.describe()
        peer.connect(server.socket)
        _admit(peer, timeout)
        _say(peer, (key, own))
        if isinstance(theirs := _hear(peer), str):
            raise Error(theirs)
        receiver.connect([own, theirs])
        receiver.receive(timeout=timeout)


def _named(tensors: list[Any]) -> dict[str, Any]:
    return {f"tensor {index}": tensor for index, tensor in enumerate(tensors)}


def _admit(peer: socket.socket, timeout: float) -> None:
    """An abstract socket has no permissions, so nothing is unpickled before this."""
    _sockets.add(peer)
    _, user, _ = _CREDENTIALS.unpack(
        peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    if user != os.geteuid():
        raise Error("it is another user's process")
    peer.settimeout(timeout)


def _say(peer: socket.socket, message: object) -> None:
    peer.sendall(pickle.dumps(message), socket.MSG_NOSIGNAL)


def _hear(peer: socket.socket) -> Any:
    """Each end says one thing, so reading ahead loses nothing."""
    with peer.makefile("rb") as stream:
        return pickle.load(stream)


def _close_sockets() -> None:
    """A fork that kept them would hide its parent's death."""
    for one in list(_sockets):
        if (descriptor := one.detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_sockets)
