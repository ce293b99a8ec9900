"""The framing of an agent's sockets."""

import struct
from typing import BinaryIO

PACKET_HEADER = struct.Struct("<II")  # bytes, descriptors


def packet_of(data: bytes) -> bytes:
    return PACKET_HEADER.pack(len(data), 0) + data


def read_packet(stream: BinaryIO) -> bytes | None:
    """None at the end, even if that comes in the middle of one."""
    if len(header := stream.read(PACKET_HEADER.size)) < PACKET_HEADER.size:
        return None
    size, _ = PACKET_HEADER.unpack(header)
    return data if len(data := stream.read(size)) == size else None
