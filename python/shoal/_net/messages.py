"""Pickles over a connection that has had its handshake."""

import pickle
import socket
import struct
from typing import Any

HEADER = struct.Struct("<I")


def send(peer: socket.socket, message: object) -> None:
    data = pickle.dumps(message, 5)
    peer.sendall(HEADER.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def receive(peer: socket.socket) -> Any:
    (size,) = HEADER.unpack(_read(peer, HEADER.size))
    return pickle.loads(_read(peer, size))


def _read(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := peer.recv(size - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return data
