"""Reads a message on the hub's loop.

Not through asyncio's streams: a failed write there drops what is unread, which may be a parent's last news.
"""

import asyncio
import pickle
import socket
import struct
from typing import Any

from shoal._net import messages


async def message(peer: socket.socket) -> Any:
    return pickle.loads(await packet(peer, messages.HEADER))


async def packet(peer: socket.socket, header: struct.Struct) -> bytes:
    """The header's first number is the size."""
    return await _exactly(peer, header.unpack(await _exactly(peer, header.size))[0])


async def _exactly(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(peer, min(size - len(data), 1 << 16))):
            raise ConnectionError("the connection was closed")
        data += more
    return data
