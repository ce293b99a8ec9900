"""The connections that a host's core uses. Python makes them, in the driver and in host daemons alike."""

import contextlib
import threading
from collections.abc import Callable

from shoal import _core
from shoal._errors import Error
from shoal._net import handshake
from shoal._net.connection import Connection

TO_PARENT = ("lifeline", "calls", "bulk", "agent")

Dial = Callable[[str], Connection]
"""Connects to one host, for a purpose."""


class Links:
    def __init__(self, core: _core.Driver | _core.Relay, number: int, name: str, lost_after: float) -> None:
        self._core, self._number, self._name, self._lost_after = core, number, name, lost_after
        self._connecting: dict[int, tuple[int, dict[str, Connection]]] = {}  # by child, with its move

    def accept(self, purpose: str, peer: Connection) -> None:
        """On the listener's thread. It closes a connection that is for something else."""
        match purpose.split():
            case ["peer", number]:
                self._add_peer(int(number), peer)
            case [kind, number, move] if kind in TO_PARENT:
                self._hear_child(int(number), int(move), kind, peer)
            case _:
                peer.close()

    def dial_parent(self, dial: Dial, move: int) -> dict[str, tuple[int, bytes, bool]]:
        with contextlib.ExitStack() as opened:
            return self._detach(
                {kind: opened.enter_context(dial(f"{kind} {self._number} {move}")) for kind in TO_PARENT}
            )

    def dial_peer(self, number: int, dial: Dial) -> None:
        """For large values. Returns at once."""

        def connect() -> None:
            try:
                self._add_peer(number, dial(f"peer {self._number}"))
            except Error as error:
                self._core.give_up_on(number, f"{self._name} cannot reach it at {error}")

        in_background(connect)

    def _add_peer(self, number: int, peer: Connection) -> None:
        self._core.add_peer(number, peer.detach(), round(self._lost_after * 1e9))

    def _hear_child(self, number: int, move: int, kind: str, peer: Connection) -> None:
        known_move, connections = self._connecting.pop(number, (move, {}))
        if known_move != move:  # it gave that one up half way
            while connections:
                connections.popitem()[1].close()
        connections[kind] = peer
        if len(connections) < len(TO_PARENT):
            self._connecting[number] = move, connections
        else:
            self._core.add_child(number, move, self._detach(connections))

    def _detach(self, connections: dict[str, Connection]) -> dict[str, tuple[int, bytes, bool]]:
        handshake.keep_alive(connections["lifeline"], self._lost_after)
        return {kind: one.detach() for kind, one in connections.items()}


def in_background(function: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="shoal-hosts", daemon=True)
    thread.start()
    return thread
