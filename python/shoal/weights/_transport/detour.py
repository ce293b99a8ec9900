"""How a push goes round a receiver that has failed, whatever its carrier.

Each receiver has a socket to each source, on which it counts the buckets that it has. A source keeps a bucket
until all have it. When a receiver hangs up, the sources tell the others, which then leave the carrier and ask
for each further bucket on those sockets. No new group is formed, since that would need every end at once, and
a source's generator may be waiting for another source.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Mapping

import torch

from shoal._errors import Error

from .connections import PeerConnections
from .interface import CarrierFailed, Wait, left_the_push
from .round import Round
from .sockets import CALLER_POLL_SECONDS, close_all, hung_up, read_some, read_towards, watched, with_event
from .topology import Topology

# The push's series and number. Then from a receiver, how many buckets it has, and whether it wants the next.
# From a source, a size, and whether a message of that size follows; if none does, the carrier is to be left.
_NOTE = struct.Struct("<QQQ?")


class _Detour:
    """Its sockets last until its own part of a push fails."""

    _is_taken = False

    def __init__(self, topology: Topology, own: int, connections: PeerConnections, name: str) -> None:
        self._ends, self._own, self._connections, self._name = topology.ends, own, connections, name
        self._peers = [end for end in topology.ends if (end < topology.senders) != (own < topology.senders)]
        self._sockets: dict[int, socket.socket] = {}
        self._begun_notes = weakref.WeakKeyDictionary[socket.socket, bytearray]()
        self._push = 0, 0
        weakref.finalize(self, close_all, self._sockets)

    def _purpose(self, source: int, receiver: int) -> str:
        return f"weights {self._name} {source} {receiver} detour"

    def _tell(self, peer: int, count: int, has_bucket: bool) -> None:
        self._sockets[peer].sendall(_NOTE.pack(*self._push, count, has_bucket), socket.MSG_NOSIGNAL)

    def _hear(self, peer: int) -> tuple[int, bool] | None:
        """None until a whole note has come, and for one that is left from an earlier push."""
        connection = self._sockets[peer]
        if not read_towards(connection, self._begun_notes.setdefault(connection, bytearray()), _NOTE.size):
            return None
        series, number, count, has_bucket = _NOTE.unpack(self._begun_notes.pop(connection))
        return (count, has_bucket) if (series, number) == self._push else None


class SourceDetour(_Detour):
    """A thread answers the receivers, since the source's own may be in its generator."""

    def __init__(
        self,
        topology: Topology,
        own: int,
        connections: PeerConnections,
        name: str,
        layouts: Mapping[int, int],
    ) -> None:
        """`layouts` has each receiver's."""
        super().__init__(topology, own, connections, name)
        connections.listen_for([self._ends[peer] for peer in self._peers])
        self._layouts = layouts
        self._kept: dict[tuple[int, int], torch.Tensor] = {}  # by layout and number
        self._counts: dict[int, int] = {}  # of the receivers that have not failed
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_over = False
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._bell)

    def begin(self, push: Round) -> None:
        self._push, self._counts = (push.series, push.number), dict.fromkeys(self._peers, 0)
        self._is_taken = self._is_over = False
        self._thread = threading.Thread(target=self._serve, name="shoal-detour", daemon=True)
        self._thread.start()

    def is_taken(self) -> bool:
        return self._is_taken

    def check(self) -> None:
        if self._is_taken:
            raise CarrierFailed("a receiver has left the push")

    def keep(self, layout: int, number: int, message: torch.Tensor) -> None:
        """Its memory must stay as it is until all have it."""
        self._kept[layout, number] = message
        if self._is_taken:
            os.eventfd_write(self._bell, 1)

    def wait_until_all_have(self, receivers: list[int], count: int, wait: Wait) -> None:
        def all_have() -> bool:
            return all(self._counts.get(receiver, count) >= count for receiver in receivers)

        def step(seconds: float) -> bool:
            with self._changed:
                return self._changed.wait_for(all_have, seconds)

        if not all_have():
            wait(step)

    def end(self, has_failed: bool) -> None:
        self._is_over = True
        for connection in list(self._sockets.values()) if has_failed else ():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # the thread may be sending
        os.eventfd_write(self._bell, 1)
        if self._thread:
            self._thread.join()
        self._kept.clear()
        if has_failed:
            close_all(self._sockets)

    def _serve(self) -> None:
        unheard, untold, asking = set(self._peers), set(self._peers), set[int]()
        deadline = time.monotonic() + self._connections.lost_after
        try:
            while not self._is_over:
                self._admit(unheard)
                seconds = CALLER_POLL_SECONDS if unheard else None
                speakers = with_event(self._sockets, select.POLLIN, seconds, self._bell)
                with contextlib.suppress(BlockingIOError):
                    os.eventfd_read(self._bell)
                for peer in speakers:
                    self._listen(peer, unheard, asking)
                while unheard and not speakers and time.monotonic() > deadline:
                    self._lose(unheard.pop())
                for peer in (untold | asking) - unheard if self._is_taken else ():
                    self._answer(peer, untold, asking)
        except BaseException:
            for peer in self._peers:  # so that neither side waits for ever
                self._lose(peer)
            raise

    def _admit(self, unheard: set[int]) -> None:
        for peer in unheard - self._sockets.keys():
            if caller := self._connections.answer(self._purpose(self._own, peer)):
                self._sockets[peer] = watched(caller, self._connections.lost_after)

    def _listen(self, peer: int, unheard: set[int], asking: set[int]) -> None:
        try:
            note = self._hear(peer)
        except OSError:
            if peer in unheard:  # that socket was of an earlier push, and it has dialled again
                self._sockets.pop(peer).close()
            else:
                self._lose(peer)
            return
        if note:
            unheard.discard(peer)
            with self._changed:
                self._counts[peer], asks = note
                self._changed.notify()
            if asks:
                asking.add(peer)
                self._is_taken = True

    def _answer(self, peer: int, untold: set[int], asking: set[int]) -> None:
        if peer not in self._counts:
            return
        try:
            if peer in untold:
                untold.remove(peer)
                self._tell(peer, 0, False)
            message = self._kept.get((self._layouts[peer], self._counts[peer]))
            if peer in asking and message is not None:
                asking.remove(peer)
                self._tell(peer, len(message), True)
                rest = _bytes_of(message := message.cpu())
                while rest:  # sendall() would have one time-out for all of it
                    rest = rest[self._sockets[peer].send(rest, socket.MSG_NOSIGNAL) :]
        except OSError:
            self._lose(peer)

    def _lose(self, peer: int) -> None:
        if connection := self._sockets.pop(peer, None):
            connection.close()
        with self._changed:
            self._counts.pop(peer, None)
            self._is_taken = True
            self._changed.notify()
        os.eventfd_write(self._bell, 1)  # for the others to be told


class ReceiverDetour(_Detour):
    def begin(self, push: Round) -> None:
        """Before this end is ready, so that its sources notice any failure after that."""
        self._push, self._is_taken = (push.series, push.number), False
        for source in hung_up(self._sockets):
            self._sockets.pop(source).close()
        for source in self._peers:
            if source not in self._sockets:
                connection = self._connections.call(self._ends[source], self._purpose(source, self._own))
                self._sockets[source] = watched(connection, self._connections.lost_after)
            self.count(source, 0)

    def is_taken(self) -> bool:
        with contextlib.suppress(CarrierFailed):
            self.check()
        return self._is_taken

    def check(self) -> None:
        """Raises if the carrier is not worth waiting for."""
        while not self._is_taken and (sources := with_event(self._sockets, select.POLLIN, 0)):
            try:
                self._is_taken = self._hear(sources[0]) is not None
            except OSError:
                raise left_the_push(self._ends[sources[0]].label) from None
        if self._is_taken:
            raise CarrierFailed("a receiver has left the push")

    def count(self, source: int, count: int) -> None:
        with contextlib.suppress(OSError):  # `check` finds that out
            self._tell(source, count, False)

    def fetch(self, source: int, number: int, most_bytes: int, wait: Wait) -> torch.Tensor:
        """Into new memory, since the carrier may not have let go of the staging memory."""
        connection = self._sockets[source]

        def is_readable(seconds: float) -> bool:
            return bool(with_event({source: connection}, select.POLLIN, seconds))

        try:
            self._tell(source, number, True)
            size, has_bucket = 0, False
            while not has_bucket:
                wait(is_readable)
                size, has_bucket = self._hear(source) or (0, False)
            if size > most_bytes:
                raise CarrierFailed(f"{self._ends[source].label} sent a bucket that is not as it was planned")
            rest = _bytes_of(message := torch.empty(size, dtype=torch.uint8, device="cpu"))
            while rest:
                wait(is_readable)
                rest = rest[read_some(connection, rest) :]
        except Error:  # a wait's time-out is an OSError too
            raise
        except OSError:
            raise left_the_push(self._ends[source].label) from None
        return message

    def end(self, has_failed: bool) -> None:
        if has_failed:
            close_all(self._sockets)


def _bytes_of(message: torch.Tensor) -> memoryview:
    """For as long as the tensor lives. `numpy()` would need NumPy, which an end need not have."""
    return memoryview((ctypes.c_char * len(message)).from_address(message.data_ptr())).cast("B")
