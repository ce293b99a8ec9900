"""Puts a forwarder into connections that this process's listeners take, and has it spoil one TLS record."""

import contextlib
import os
import socket
import threading
from unittest import mock

from shoal._engines.hosts.links import Links
from shoal._net import handshake

_HEADER_BYTES = 5


def changed(record):
    return record[:-1] + bytes([record[-1] ^ 1])


def replayed(record):
    return record * 2


class Forwarder:
    """It takes over the listener's descriptor, whose owner sees the same addresses as before, or its own."""

    def __init__(self, peer):
        caller = socket.socket(fileno=os.dup(peer.fileno()))
        with socket.create_server((peer.getsockname()[0], 0)) as server:
            own = socket.create_connection(server.getsockname())
            with server.accept()[0] as listeners_end:
                os.dup2(listeners_end.fileno(), peer.fileno(), inheritable=False)
        self._faults, self.ended = {}, threading.Event()
        threading.Thread(target=self._serve, args=(caller, own), daemon=True).start()

    def spoil(self, fault, towards, least_bytes=0):
        """The next record of that size for the "caller" or the "listener"."""
        self._faults[towards] = fault, least_bytes

    def _serve(self, caller, listener):
        with caller, listener:
            back = threading.Thread(target=self._forward, args=(listener, caller, "caller"), daemon=True)
            back.start()
            self._forward(caller, listener, "listener")
            back.join()
        self.ended.set()

    def _forward(self, source, target, towards):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while header := source.recv(_HEADER_BYTES, socket.MSG_WAITALL):
                record = header + source.recv(int.from_bytes(header[3:]), socket.MSG_WAITALL)
                if towards in self._faults and len(record) >= self._faults[towards][1]:
                    record = self._faults.pop(towards)[0](record)
                target.sendall(record)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def forwarding(kind):
    """Gives a list, which gets a forwarder for each connection whose purpose begins so."""
    forwarders, make = [], handshake.Listener.__init__

    def make_with_forwarders(listener, addresses, secret, admit, **options):
        def admit_forwarded(purpose, peer):
            if purpose.startswith(kind):
                forwarders.append(Forwarder(peer))
            admit(purpose, peer)

        make(listener, addresses, secret, admit_forwarded, **options)

    with mock.patch.object(handshake.Listener, "__init__", make_with_forwarders):
        yield forwarders


def spoil_agents_links(*, in_the_driver):
    """Changes the first large record from each child's agent, and drops the alert that would tell it why."""
    accept = Links.accept

    def accept_forwarded(links, purpose, peer):
        def drop_all(_):
            forwarder.spoil(drop_all, "caller")
            return b""

        def change(record):
            drop_all(record)
            return changed(record)

        if purpose.startswith("agent") and (links._number == 0) == in_the_driver:
            forwarder = Forwarder(peer)
            forwarder.spoil(change, "listener", least_bytes=8000)
        accept(links, purpose, peer)

    Links.accept = accept_forwarded
