"""Connections whose ends have both proved that they hold the run's secret.

    caller    greeting: magic, version, a fresh number, and what the connection is for
    listener  greeting: the same
    caller    HMAC of both greetings
    listener  another HMAC of both, if the caller's was right
    both      TLS 1.3, begun by the listener, with a third HMAC of both greetings as its pre-shared key

Every message before TLS has a fixed size, and nothing else is read before the last. A caller that wants no
TLS says so by the label of its HMAC, which nobody without the secret can change.
"""

import contextlib
import hmac
import os
import selectors
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from shoal import _core
from shoal._errors import Error, Unreachable
from shoal._version import __version__

from .addresses import in_words
from .connection import Connection, load_libssl

S = TypeVar("S", bound=socket.socket)

CONNECT_SECONDS = 5.0  # for another host's kernel to take a connection
PROOF_SECONDS = 5.0  # for a caller to show that it has the run's secret
_PATIENCE_SECONDS = 60.0  # for a listener that has taken the connection, and may be short of CPU
_NO_END_SECONDS = 1e6
_MOST_PENDING = 512
_IP_BIND_ADDRESS_NO_PORT = 24  # in `socket` only from Python 3.12

_MAGIC = b"SHOALNET"
_VERSION = f"{__version__}/{_core.PROTOCOL}".encode()
_GREETING = struct.Struct("8s32s32s56s")
_PROOF_BYTES = 32
_CALLER, _PLAIN_CALLER = b"caller", b"plain caller"

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class NotListening(Unreachable):
    """The host answered, and nothing there takes connections at that port."""


class TurnedAway(Unreachable):
    """The listener hung up in the handshake: the secret is another run's, or it has too many callers."""


def connect(address: str, port: int, source: str | None = None) -> Connection:
    """With no handshake."""
    peer = _new_socket(address, Connection)
    try:
        peer.settimeout(CONNECT_SECONDS)
        if source:
            # Otherwise bind() takes a port for this socket alone, and a host has only about 28,000.
            peer.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
            peer.bind((source, 0))
        peer.connect((address, port))
    except OSError as error:
        peer.close()
        why = f"no answer in {CONNECT_SECONDS:g} s" if isinstance(error, TimeoutError) else error.strerror
        kind = NotListening if isinstance(error, ConnectionRefusedError) else Unreachable
        raise kind(f"{in_words(address, port)}: {why}") from None
    return peer


def dial(
    address: str,
    port: int,
    secret: bytes,
    purpose: str,
    source: str | None = None,
    *,
    is_plain: bool = False,
    patience: float = _PATIENCE_SECONDS,
    lost_after: float = 0,
) -> Connection:
    """Returns a blocking socket. `purpose` is at most 56 bytes, and travels in the clear.

    A busy or stopped listener has `patience` to answer, or with `lost_after`, as long as its kernel does.
    """
    if not is_plain:
        load_libssl()
    peer = connect(address, port, source)
    try:
        if lost_after:
            keep_alive(peer, lost_after)
        deadline = time.monotonic() + (_NO_END_SECONDS if lost_after else patience)
        mine = _greeting(purpose)
        peer.sendall(mine)
        theirs = _read(peer, _GREETING.size, deadline)
        _purpose_in(theirs)
        peer.sendall(_proof(secret, _PLAIN_CALLER if is_plain else _CALLER, mine + theirs))
        if not hmac.compare_digest(
            _read(peer, _PROOF_BYTES, deadline), _proof(secret, b"listener", mine + theirs)
        ):
            raise ValueError("it does not hold this run's secret")
        if not is_plain:
            _protect(peer, secret, mine + theirs, is_caller=True)
            peer.shake_hands()
        if lost_after:  # or it would also end when a reader that is only stopped leaves its buffer full
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
    except (OSError, ValueError) as error:
        peer.close()
        kind = TurnedAway if isinstance(error, ConnectionError) else Unreachable
        raise kind(f"{in_words(address, port)}: {error}") from None
    return _ready(peer)


def keep_alive(peer: socket.socket, seconds: float) -> None:
    """The connection fails once the peer's kernel has been silent this long, however busy its processes are.

    So it does if the peer leaves its buffer full for as long.
    """
    interval = max(1, min(int(seconds / 5), 60))
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(round(seconds * 1000), 2**31 - 1))


class Listener:
    """Listens on these addresses, and gives `admit` each proven connection with its purpose.

    One thread does it all, so `admit` must not wait. Without `listens`, it only holds its ports for now.
    """

    def __init__(
        self,
        addresses: Iterable[str],
        secret: bytes,
        admit: Callable[[str, Connection], None],
        *,
        listens: bool = True,
    ) -> None:
        if listens:
            load_libssl()  # or its lack would show only at the other end
        self._secret, self._admit = secret, admit
        self._sockets: dict[str, socket.socket] = {}
        trouble = "this host has no address"
        for address in addresses:
            listening = _new_socket(address, socket.socket)
            try:
                listening.bind((address, 0))
            except OSError as error:
                trouble = f"{address}: {error.strerror}"
                listening.close()
                continue
            listening.setblocking(False)
            self._sockets[address] = listening
        if not self._sockets:
            raise Error(f"could not listen for other hosts: {trouble}")
        self.ports = {address: int(one.getsockname()[1]) for address, one in self._sockets.items()}
        self._pending: dict[Connection, _Handshake] = {}  # the oldest first
        self._selector = selectors.PollSelector()
        self._thread: threading.Thread | None = None
        if listens:
            self.listen()

    def listen(self) -> None:
        if self._thread:
            return
        for address in self.ports:
            self._sockets[address].listen(socket.SOMAXCONN)
            self._selector.register(self._sockets[address], selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="shoal-listener", daemon=True)
        self._thread.start()

    def keep_only(self, addresses: Iterable[str]) -> None:
        for address in self.ports.keys() - set(addresses):
            del self.ports[address]
            if not self._thread:
                self._sockets[address].close()
            with contextlib.suppress(OSError):
                self._sockets[address].shutdown(socket.SHUT_RDWR)  # wakes the thread, which closes it

    def close(self) -> None:
        self.keep_only(())

    def _serve(self) -> None:
        while len(self._selector.get_map()) > len(self._pending):
            oldest = next(iter(self._pending.values()), None)
            ready = self._selector.select(max(0, oldest.deadline - time.monotonic()) if oldest else None)
            # Listeners last, so that a flood cannot push out a caller whose proof has come.
            for key, _ in sorted(ready, key=lambda event: event[0].fileobj not in self._pending):
                peer: Connection = key.fileobj  # type: ignore[assignment]
                if peer in self._pending:
                    self._hear(peer)
                elif peer.fileno() >= 0:
                    self._accept(peer)
            if not ready and oldest:
                self._unregister(oldest.peer).close()
        for peer in list(self._pending):
            self._unregister(peer).close()

    def _accept(self, listening: socket.socket) -> None:
        try:
            peer = Connection(fileno=listening.accept()[0].detach())
        except OSError:
            if listening.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                time.sleep(0.01)  # as when there are no descriptors left
            else:
                self._selector.unregister(listening)
                listening.close()
            return
        _sockets.add(peer)
        peer.setblocking(False)
        if len(self._pending) >= _MOST_PENDING:
            self._unregister(next(iter(self._pending))).close()
        self._pending[peer] = _Handshake(peer)
        self._selector.register(peer, selectors.EVENT_READ)

    def _hear(self, peer: Connection) -> None:
        try:
            purpose = self._pending[peer].hear(self._secret)
        except BlockingIOError:
            return
        except (OSError, ValueError, Error) as error:
            if isinstance(error, Error):  # this host's own fault, and not the caller's
                _core.report(f"could not take a connection: {error}")
            self._unregister(peer).close()
            return
        if purpose is not None:
            self._admit(purpose, _ready(self._unregister(peer)))

    def _unregister(self, peer: Connection) -> Connection:
        self._selector.unregister(peer)
        return self._pending.pop(peer).peer


class _Handshake:
    """The listener's side, with a caller that has not yet proved itself."""

    def __init__(self, peer: Connection) -> None:
        self.peer = peer
        self.deadline = time.monotonic() + PROOF_SECONDS
        self._heard = self._said = b""
        self._purpose: str | None = None

    def hear(self, secret: bytes) -> str | None:
        """Its purpose, once it has proved itself and TLS is ready."""
        if self._purpose is None:
            self._purpose = self._hear_proof(secret)
        self.peer.shake_hands()
        return self._purpose

    def _hear_proof(self, secret: bytes) -> str | None:
        if not (more := self.peer.recv(_GREETING.size + _PROOF_BYTES - len(self._heard))):
            raise ValueError
        self._heard += more
        if not _MAGIC.startswith(self._heard[: len(_MAGIC)]):
            raise ValueError
        theirs, proof = self._heard[: _GREETING.size], self._heard[_GREETING.size :]
        if len(theirs) < _GREETING.size:
            return None
        if not self._said:
            self._said = _greeting("")
            self.peer.sendall(self._said)  # first, so that it learns this version
            self.deadline = time.monotonic() + PROOF_SECONDS
        purpose = _purpose_in(theirs)
        if len(proof) < _PROOF_BYTES:
            return None
        greetings = theirs + self._said
        is_plain = hmac.compare_digest(proof, _proof(secret, _PLAIN_CALLER, greetings))
        if not (is_plain or hmac.compare_digest(proof, _proof(secret, _CALLER, greetings))):
            raise ValueError
        self.peer.sendall(_proof(secret, b"listener", greetings))
        if not is_plain:
            _protect(self.peer, secret, greetings, is_caller=False)
            self.deadline = time.monotonic() + PROOF_SECONDS
        return purpose


def _new_socket(address: str, kind: type[S]) -> S:
    made = kind(socket.AF_INET6 if ":" in address else socket.AF_INET)
    _sockets.add(made)
    return made


def _protect(peer: Connection, secret: bytes, greetings: bytes, *, is_caller: bool) -> None:
    keys = _proof(secret, b"key", greetings), _proof(secret, b"core's key", greetings)
    peer.protect(*keys, is_caller=is_caller)


def _ready(peer: Connection) -> Connection:
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return peer


def _greeting(purpose: str) -> bytes:
    return _GREETING.pack(_MAGIC, _VERSION, os.urandom(32), purpose.encode())


def _purpose_in(greeting: bytes) -> str:
    magic, version, _, purpose = _GREETING.unpack(greeting)
    if magic != _MAGIC:
        raise ValueError("it is not Shoal")
    if version.rstrip(b"\0") != _VERSION:
        theirs = version.rstrip(b"\0").decode("latin-1").encode("unicode_escape").decode()
        raise ValueError(f"it has Shoal {theirs}, and this host {_VERSION.decode()}. Install the same")
    return str(purpose.rstrip(b"\0").decode(errors="replace"))


def _proof(secret: bytes, label: bytes, greetings: bytes) -> bytes:
    return hmac.digest(secret, label + greetings, "sha256")


def _read(peer: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        peer.settimeout(max(1e-3, deadline - time.monotonic()))
        if not (more := peer.recv(size - len(data))):
            raise ConnectionError("it refused this host, as it does one with another run's secret")
        data += more
    return data


def _close_in_fork() -> None:
    for one in list(_sockets):
        one.close()


os.register_at_fork(after_in_child=_close_in_fork)
