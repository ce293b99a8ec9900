"""Carries the policy's calls to vLLM's workers, which NeMo-RL gives it no other way to reach.

Only JSON passes here, and it is not encrypted. The weights have connections of their own.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Any

from shoal import Error, WaitTimeout

_GREETING_SECONDS = 5.0
_DIAL_SECONDS = 60.0


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lines = connection, connection.makefile("rb")
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Any) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        if not (line := self._lines.readline()).endswith(b"\n"):
            raise ConnectionResetError("the other end has closed the connection")
        return json.loads(line)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which wakes a thread that reads
        self._lines.close()
        self._socket.close()


class Listener:
    """Lets in only those who know a ticket. Each worker makes its own, and NeMo-RL passes it on."""

    def __init__(self, address: str) -> None:
        family = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0][0]
        self._socket = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        self.invitation = {"address": address, "port": self._socket.getsockname()[1]}

    def accept(self, names: dict[str, str], timeout: float) -> list[Link]:
        """`names` has each worker's, by its ticket. The links come in that order."""
        links: dict[str, Link] = {}
        self._socket.settimeout(timeout)
        with self._socket, contextlib.ExitStack() as undo:
            while missing := [ticket for ticket in names if ticket not in links]:
                try:
                    connection, _ = self._socket.accept()
                except TimeoutError:
                    raise WaitTimeout(f"waited {timeout:g} s for {names[missing[0]]} to connect") from None
                if (ticket := _ticket_from(connection)) in missing:
                    links[ticket] = Link(connection)
                    undo.callback(links[ticket].close)
                else:
                    connection.close()
            undo.pop_all()
        return [links[ticket] for ticket in names]

    def close(self) -> None:
        self._socket.close()


def new_ticket() -> str:
    return secrets.token_hex(16)


def _ticket_from(connection: socket.socket) -> str:
    connection.settimeout(_GREETING_SECONDS)
    # The worker sends no more until it is called, so the buffer takes nothing else.
    with contextlib.suppress(OSError), connection.makefile("rb") as stream:
        return stream.read(len(new_ticket())).decode(errors="replace")
    return ""


def dial(invitation: dict[str, Any], ticket: str) -> Link:
    address, port = invitation["address"], invitation["port"]
    try:
        connection = socket.create_connection((address, port), _DIAL_SECONDS)
        connection.sendall(ticket.encode())
    except OSError as error:
        raise Error(f"cannot reach the policy's rank 0 at {address}, port {port}: {error}") from None
    return Link(connection)


def collective_rpc(links: Sequence[Link], names: Sequence[str]) -> Callable[..., list[Any]]:
    """For one engine's workers."""

    def call(method: str, args: Sequence[Any]) -> list[Any]:
        def on_each(step: Callable[[Link], Any]) -> list[Any]:
            results = []
            for link, name in zip(links, names, strict=True):
                try:
                    results.append(step(link))
                except OSError as error:
                    raise Error(f"{name} is gone: {error}") from None
            return results

        on_each(lambda link: link.send([method, args]))
        return on_each(Link.receive)

    return call


def answer(link: Link, worker: Any) -> None:
    """Until the policy sends None, or hangs up. Then it has failed or died, which NeMo-RL's driver is told.

    Nothing is raised here, since that error might reach the driver ahead of its cause.
    """
    with contextlib.suppress(OSError):
        while call := link.receive():
            method, args = call
            if method.startswith("shoal_"):
                link.send(getattr(worker, method)(*args))
            else:
                link.send({"failure": f"a vLLM worker answers only Shoal's own calls, not {method!r}"})
