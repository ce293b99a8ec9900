"""The connections of a push whose ends are on several hosts. Receivers dial senders, anew for each push."""

from __future__ import annotations

import contextlib
import queue
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING

from shoal import _core
from shoal._errors import Unreachable

from .._errors import Refused
from .._plan.description import Description, Side, Site
from .round import Round

if TYPE_CHECKING:
    from shoal._net.run_network import RunNetwork

_SLICE_SECONDS = 0.25


class PeerConnections:
    """One end's connections to the ends of the other side that are on other hosts, by their ranks."""

    def __init__(self, network: RunNetwork) -> None:
        self.site = Site(network.host, network.address, 0)
        self._network = network
        self._sockets: dict[int, socket.socket] = {}

    def is_remote(self, end: Description | None) -> bool:
        return end is not None and end.site is not None and end.site.host != self.site.host

    def hand_over(self, rank: int, end: Description) -> _core.Remote:
        assert end.site
        return self._sockets.pop(rank).detach(), end.site.host, end.site.address, self._network.lost_after

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()

    def _remote_among(self, ends: Side) -> Mapping[int, Description]:
        return {rank: end for rank, end in enumerate(ends) if end and self.is_remote(end)}


class Connector(PeerConnections):
    """A receiver's."""

    def dial(self, senders: Side, rank: int, label: str, push: Round) -> None:
        from shoal._net.handshake import dial

        for source, sender in self._remote_among(senders).items():
            assert sender.site
            _, address, port = sender.site
            try:
                self._sockets[source] = dial(
                    address, port, self._network.secret, _purpose(push, rank), self.site.address
                )
            except Unreachable as error:
                raise Unreachable(
                    f"{label} ({self.site.address}) cannot reach {sender.label} at {error}. "
                    "No weights were written. If its host is up, look for a firewall."
                ) from None


class Acceptor(PeerConnections):
    """A sender's. It listens for as long as its channel is open, and holds connections for one push."""

    def __init__(self, network: RunNetwork) -> None:
        from shoal._net.handshake import Listener

        super().__init__(network)
        self._admitted: queue.SimpleQueue[tuple[str, socket.socket]] = queue.SimpleQueue()
        self._listener = Listener([network.address], network.secret, lambda *one: self._admitted.put(one))
        self.site = self.site._replace(port=self._listener.ports[network.address])

    def admit(self, receivers: Side, push: Round) -> None:
        """A receiver that cannot come fails the push by itself."""
        remote = self._remote_among(receivers)
        missing = {_purpose(push, rank): rank for rank in remote}
        while missing:
            try:
                purpose, peer = self._admitted.get(timeout=_SLICE_SECONDS)
            except queue.Empty:
                if push.is_given_up():
                    label = remote[min(missing.values())].label
                    raise Refused(f"the push failed while waiting for {label} to connect") from None
                continue
            if purpose in missing:
                self._sockets[missing.pop(purpose)] = peer
            else:
                peer.close()

    def stop_listening(self) -> None:
        self._listener.close()
        with contextlib.suppress(queue.Empty):
            while True:
                self._admitted.get_nowait()[1].close()


def _purpose(push: Round, rank: int) -> str:
    return f"push {push.series:x}.{push.number:x} to {rank}"
