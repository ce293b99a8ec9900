"""Small messages among the ends of an external transport, by way of the first, on authenticated sockets."""

from __future__ import annotations

import ipaddress
import json
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from shoal._errors import Unreachable

from .._plan.description import Description
from .connections import PeerConnections
from .interface import CarrierFailed, Wait, left_the_push
from .round import Round
from .sockets import CALLER_POLL_SECONDS, close_all, hung_up, read_towards, watched, with_event

_LENGTH = struct.Struct("<I")


class Bootstrap:
    """Its sockets last until a push fails."""

    def __init__(
        self, ends: Mapping[int, Description], own: int, connections: PeerConnections, name: str
    ) -> None:
        """`name` is the same for all of them, and for no other ends."""
        self.ends, self.own, self.first = ends, own, min(ends)
        self._connections, self._name = connections, name
        self._peers = [end for end in ends if end != own] if own == self.first else [self.first]
        self._sockets: dict[int, socket.socket] = {}
        self._push: list[int] = []
        self._wait: Wait
        weakref.finalize(self, close_all, self._sockets)
        if own == self.first:
            connections.listen_for([ends[peer] for peer in self._peers])

    def begin(self, push: Round, wait: Wait) -> None:
        self._push, self._wait = [push.series, push.number], wait
        for peer in hung_up(self._sockets):
            self._sockets.pop(peer).close()
        if self.own == self.first:
            wait(self._admit_callers)
        elif not self._sockets:
            try:
                self._keep(self.first, self._connections.call(self.ends[self.first], self._purpose(self.own)))
            except Unreachable as error:
                raise CarrierFailed(str(error)) from None

    def gather(self, value: Any) -> dict[int, Any]:
        """Every end's, once all have given theirs."""
        return dict(self._combine(value, lambda values: list(values.items())))

    def all_of(self, value: bool) -> bool:
        """As `gather`, for whether it is true at every end."""
        return bool(self._combine(value, lambda values: all(values.values())))

    def of_first(self, value: Any) -> Any:
        """As `gather`, for the first end's."""
        return self._combine(value, lambda values: values[self.first])

    def address(self) -> str:
        """At which the others can reach this end. All must ask together."""
        addresses = [str(one.getsockname()[0]) for one in self._sockets.values()]
        own = min(addresses, key=_is_loopback)
        of_first = str(self.of_first(own))
        return of_first if _is_loopback(own) else own

    def check(self) -> None:
        """Before a `gather`, no end has cause to hang up."""
        for peer in hung_up(self._sockets):
            raise self._lost(peer)

    def end(self, has_failed: bool) -> None:
        vars(self).pop("_wait", None)  # which refers back to this
        if has_failed:
            close_all(self._sockets)

    def _combine(self, value: Any, combine: Callable[[dict[int, Any]], Any]) -> Any:
        """In the first end, so that it need not send each of the others all values."""
        if self.own != self.first:
            self._send(value)
            return self._receive()[self.first]
        self._send(combined := combine(self._receive() | {self.own: value}))
        return combined

    def _purpose(self, caller: int) -> str:
        return f"weights {self._name} {caller} to first"

    def _admit_callers(self, seconds: float) -> bool:
        self.check()
        deadline = time.monotonic() + seconds
        while len(self._sockets) < len(self._peers) and time.monotonic() < deadline:
            time.sleep(CALLER_POLL_SECONDS)
            for peer in self._peers:
                if peer not in self._sockets and (caller := self._connections.answer(self._purpose(peer))):
                    if hung_up({peer: caller}):  # it called for a push that has failed
                        caller.close()
                    else:
                        self._keep(peer, caller)
        return len(self._sockets) == len(self._peers)

    def _keep(self, peer: int, connection: socket.socket) -> None:
        self._sockets[peer] = watched(connection, self._connections.lost_after)

    def _send(self, value: Any) -> None:
        text = json.dumps([self._push, value]).encode()
        for peer, connection in self._sockets.items():
            try:
                connection.sendall(_LENGTH.pack(len(text)) + text, socket.MSG_NOSIGNAL)
            except OSError:
                raise self._lost(peer) from None

    def _receive(self) -> dict[int, Any]:
        """One value from each peer."""
        values: dict[int, Any] = {}
        begun = {peer: bytearray() for peer in self._sockets}

        def has_all(seconds: float) -> bool:
            silent = {peer: one for peer, one in self._sockets.items() if peer not in values}
            for peer in with_event(silent, select.POLLIN, seconds):
                if not self._read(peer, begun[peer]):
                    continue
                push, values[peer] = json.loads(begun[peer][_LENGTH.size :])
                if push != self._push:
                    raise self._lost(peer)
            return len(values) == len(self._sockets)

        self._wait(has_all)
        return values

    def _read(self, peer: int, message: bytearray) -> bool:
        """Whether it is now whole."""
        has_length = len(message) >= _LENGTH.size
        size = _LENGTH.size + (_LENGTH.unpack_from(message)[0] if has_length else 0)
        try:
            return read_towards(self._sockets[peer], message, size) and has_length
        except OSError:
            raise self._lost(peer) from None

    def _lost(self, peer: int) -> CarrierFailed:
        return left_the_push(self.ends[peer].label)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
