"""A connection between hosts that has had its handshake."""

import socket


class Connection(socket.socket):
    """Either Python sends and receives on it, or it is detached unused."""

    def __init__(self, proven: socket.socket, key: bytes, *, is_caller: bool) -> None:
        super().__init__(fileno=proven.detach())
        self._key, self._is_caller = key, is_caller

    def detach(self) -> tuple[int, bytes, bool]:  # type: ignore[override]
        """For the core: the descriptor, its key, and whether this end called."""
        return super().detach(), self._key, self._is_caller
