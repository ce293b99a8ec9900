"""What the small sockets beside a carrier have in common. Each is known by its peer's number."""

import select
import socket
from collections.abc import Iterable, Mapping

from shoal._net.connection import has_unread
from shoal._net.handshake import keep_alive

CALLER_POLL_SECONDS = 0.002
_MOST_AT_ONCE = 1 << 16


def watched(connection: socket.socket, lost_after: float) -> socket.socket:
    connection.settimeout(lost_after)
    keep_alive(connection, lost_after)
    return connection


def with_event(
    sockets: Mapping[int, socket.socket], event: int, seconds: float | None, bell: int | None = None
) -> list[int]:
    """A `bell` is a descriptor that also ends the wait."""
    poll, peers = select.poll(), {one.fileno(): peer for peer, one in sockets.items()}
    for descriptor in [*peers] if bell is None else [*peers, bell]:
        poll.register(descriptor, event)
    held = [peer for peer, one in sockets.items() if event == select.POLLIN and has_unread(one)]
    polled = poll.poll(0 if held else seconds and 1000 * seconds)
    return list(dict.fromkeys(held + [peers[descriptor] for descriptor, _ in polled if descriptor != bell]))


def hung_up(sockets: Mapping[int, socket.socket]) -> Iterable[int]:
    return with_event(sockets, select.POLLRDHUP, 0)


def read_some(connection: socket.socket, room: memoryview) -> int:
    """From one that polled as readable. It never waits, and gets nothing if that was part of a TLS record."""
    try:
        got = connection.recv_into(room, 0, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return 0
    if not got:
        raise ConnectionResetError
    return got


def read_towards(connection: socket.socket, data: bytearray, size: int) -> bool:
    """As `read_some`, onto the end of `data`. Whether that now has this size."""
    room = memoryview(bytearray(min(size - len(data), _MOST_AT_ONCE)))
    data += room[: read_some(connection, room)]
    return len(data) == size


def close_all(sockets: dict[int, socket.socket]) -> None:
    while sockets:
        sockets.popitem()[1].close()
