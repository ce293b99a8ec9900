"""An end's sockets to ends on other hosts. They last from push to push, and one that breaks is dialled again.

Receivers dial: each sender, and the receiver that forwards to them.
"""

from __future__ import annotations

import os
import resource
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from shoal import _core
from shoal._errors import Error, Unreachable
from shoal._net.run_network import RunNetwork
from shoal._util import timeouts

from .._errors import Refused
from .._plan.description import Description, Site

if TYPE_CHECKING:
    from shoal._net.connection import Connection
    from shoal._net.handshake import Listener

T = TypeVar("T")

LOOPBACK = "127.0.0.1"

_FEW_PEERS = 64  # which fit under any usual limit on open files
ENCRYPT_VARIABLE = "SHOAL_ENCRYPT_WEIGHTS"


def checked_encrypt(encrypt: bool | None) -> bool | None:
    if encrypt is None and (word := os.environ.get(ENCRYPT_VARIABLE)):
        if word not in ("0", "1"):
            raise ValueError(f"{ENCRYPT_VARIABLE} is 0 or 1, not {word!r}")
        return word == "1"
    if not isinstance(encrypt, bool | None):
        raise TypeError(f"encrypt is True, False or None; not {encrypt!r}")
    return encrypt


class PeerConnections:
    """Peers are numbered as the core's connections are. Each has a purpose, which its handshake names."""

    def __init__(self, *, encrypt: bool | None) -> None:
        self._encrypt = encrypt
        self.lost_after = timeouts.LOST_AFTER
        self._listener: Listener | None = None
        self._site = Site("")
        self._network: RunNetwork | None = None
        self._pid = os.getpid()
        self._own = ""  # this end's label
        self._lock = threading.Lock()  # against the listener's thread
        self._copier: _core.CopyEngine | None = None
        self._to_dial: dict[int, tuple[Description, str]] = {}
        self._to_admit: dict[str, tuple[Description, int]] = {}
        self._early: dict[str, Connection] = {}  # from peers that met before this end did
        self._upstream_again_at = 0.0
        self._known: set[Site] = set()  # that have been seen to listen

    def site_outside_a_run(self) -> Site:
        """Its ports are held, but nothing listens on them unless `meet` finds a peer that needs them."""
        from shoal._net.addresses import own_addresses

        if not self._site.host:
            secret = os.urandom(32)
            ports = self._bind(addresses, secret) if (addresses := own_addresses()) else ()
            self._site = Site(_host(), ports, secret.hex())
        return self._site

    def site_in_a_run(self, network: RunNetwork | None, *, needs_tcp: bool) -> Site:
        """A run's workers listen at once, so a refusal always means that one has gone."""
        if network and not self._network:
            self._network, self.lost_after = network, network.lost_after
            self._site = Site(str(network.host), self._bind([network.address], network.secret))
        elif needs_tcp and not self._site.ports:
            secret = os.urandom(32)
            self._site = Site("0", self._bind([LOOPBACK], secret), secret.hex())
        if self._listener:
            self._listener.listen()
        return self._site if self._site.host else Site("0")

    def meet(
        self,
        own: str,
        make_connections: Callable[[], _core.CopyEngine],
        to_dial: Mapping[int, tuple[Description, str]],
        to_admit: Mapping[int, tuple[Description, str]],
    ) -> None:
        self._own = own
        _allow_sockets(own, len(to_dial) + len(to_admit))
        self.listen_for([end for end, _ in (*to_dial.values(), *to_admit.values())])
        with self._lock:
            self._copier, self._to_dial = make_connections(), dict(to_dial)
            self._to_admit = {purpose: (end, peer) for peer, (end, purpose) in to_admit.items()}
            early, self._early, self._upstream_again_at = self._early, {}, 0.0
        for purpose, connection in early.items():
            if purpose in self._to_admit:
                self._admit(purpose, connection)
            else:
                connection.close()

    def listen_for(self, peers: list[Description]) -> None:
        for end in peers:
            if not end.site.ports:
                raise Unreachable(f"{self._own} cannot reach {end.label}, whose host has no address")
        if peers and self._listener:
            if all(end.site.host == self._site.host for end in peers) and LOOPBACK in self._listener.ports:
                self._listener.keep_only([LOOPBACK])
            self._listener.listen()

    def call(self, end: Description, purpose: str) -> Connection:
        """A connection that is not for the core. The other end gets it from `answer`."""
        try:
            return self._connect(end, purpose)
        except Unreachable as error:
            raise self._unreachable(end, error) from None

    def answer(self, purpose: str) -> Connection | None:
        with self._lock:
            return self._early.pop(purpose, None)

    def mend(self, waited: float | None = None) -> None:
        """As a push begins, and then with each slice of its wait for the other ends to join."""
        if not (self._copier and (self._to_dial or self._to_admit)):
            return
        closed = [
            peer for peer, was_heard in self._copier.closed_connections() if waited is None or not was_heard
        ]
        for peer in filter(set(closed).__contains__, self._to_dial):
            self._dial(peer, waited or 0)
        if waited and closed and not self._to_dial:
            self._probe(next(end for end, peer in self._to_admit.values() if peer == closed[0]), waited)

    def close(self) -> None:
        if os.getpid() != self._pid:  # a fork has closed its copies, and its lock may be held
            return
        if self._listener:
            self._listener.close()
        with self._lock:
            if self._copier:
                self._copier.disconnect()
            self._copier, self._to_dial, self._to_admit = None, {}, {}
            while self._early:
                self._early.popitem()[1].close()

    def _bind(self, addresses: list[str], secret: bytes) -> tuple[tuple[str, int], ...]:
        from shoal._net.handshake import Listener

        if self._listener:
            self._listener.close()
        self._listener = Listener(addresses, secret, self._admit, listens=False)
        return tuple(self._listener.ports.items())

    def _admit(self, purpose: str, connection: Connection) -> None:
        with self._lock:
            if self._copier and purpose in self._to_admit:
                end, peer = self._to_admit[purpose]
                self._known.add(end.site)
                self._copier.open_connection(peer, connection.detach())
                return
            if stale := self._early.get(purpose):
                stale.close()
            self._early[purpose] = connection

    def _connect(self, end: Description, purpose: str) -> Connection:
        from shoal._net.handshake import dial

        secret = (
            self._network.secret if self._network and not end.site.secret else bytes.fromhex(end.site.secret)
        )
        source = self._network.address if self._network else None
        # Within a host the bytes never leave the kernel, and one machine must need no OpenSSL.
        is_plain = end.site.host == self._site.host or (self._encrypt is False and end.encrypt is False)
        return self._at_any_port(
            end, lambda address, port: dial(address, port, secret, purpose, source, is_plain=is_plain)
        )

    def _dial(self, peer: int, waited: float) -> None:
        from shoal._net.handshake import NotListening

        end, purpose = self._to_dial[peer]
        if not end.is_sender and time.monotonic() < self._upstream_again_at:
            return
        try:
            connection = self._connect(end, purpose)
        except Unreachable as error:
            is_refused = isinstance(error, NotListening)
            if not end.is_sender:  # the senders then feed this host themselves
                if not is_refused:  # or each push would wait for it
                    self._upstream_again_at = time.monotonic() + timeouts.FORWARDING_AGAIN
                return
            if is_refused and self._may_yet_listen(end, waited):
                return
            raise self._unreachable(end, error) from None
        self._known.add(end.site)
        if self._copier:
            self._copier.open_connection(peer, connection.detach())

    def _probe(self, receiver: Description, waited: float) -> None:
        """Whether one that has not dialled is only late."""
        from shoal._net.handshake import NotListening, connect

        try:
            self._at_any_port(receiver, connect).close()
            self._known.add(receiver.site)
        except NotListening:
            if not self._may_yet_listen(receiver, waited):
                why = "its process ended, or closed its end"
                raise Refused(f"{receiver.label} did not join the push: {why}") from None
        except Unreachable as error:
            if waited >= self.lost_after:
                raise self._unreachable(receiver, error) from None

    def _may_yet_listen(self, end: Description, waited: float) -> bool:
        return not self._network and end.site not in self._known and waited < timeouts.FIRST_CONTACT

    def _at_any_port(self, end: Description, attempt: Callable[[str, int], T]) -> T:
        """Loopback is for the same host only, where it comes first."""
        is_here = end.site.host == self._site.host
        ports = [port for port in end.site.ports if _is_loopback(port[0]) == is_here] or end.site.ports
        errors = []
        for port in ports:
            try:
                return attempt(*port)
            except Unreachable as error:
                errors.append(error)
        raise errors[0]

    def _unreachable(self, end: Description, error: Error) -> Unreachable:
        here = f" ({self._network.address})" if self._network else ""
        return Unreachable(
            f"{self._own}{here} cannot reach {end.label} at {error}. No weights were written. "
            "If it has not ended, and its host is up, look for a firewall."
        )


def _allow_sockets(own: str, peers: int) -> None:
    """The soft limit is often 1,024, and an external transport takes further sockets for each peer."""
    if peers <= _FEW_PEERS:
        return
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if peers >= hard:
        raise Error(
            f"{own} needs a socket for each of {peers} ends on other hosts, but may have only {hard} open "
            "files. Raise `ulimit -Hn`."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _host() -> str:
    """Processes share memory by way of /proc, so they need one kernel, PID namespace and user."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return (
            f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
        )


def _is_loopback(address: str) -> bool:
    return address == "::1" or address.startswith("127.")
