"""The driver's part in the tree of hosts: it welcomes each host daemon, and tells it who its parent is.

A daemon's connections to the driver last only for one question, so the driver holds few at any time.
"""

import contextlib
import errno
import functools
import itertools
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shoal import _core
from shoal._errors import Error, Unreachable
from shoal._net import handshake, messages
from shoal._net.connection import Connection
from shoal._util import timeouts

from .links import Links, in_background
from .remote_host import RemoteHost

_MOST_QUESTIONS = 128  # at once, and as many daemons that wait to be expected. More of those ask again.
# Once there is a tree anyway, since each costs the driver a send and a wake-up for every call.
_DRIVERS_CHILDREN = 4


class HostTree:
    """Args:
    welcome: What every daemon is told.
    fanout: How many children a host may have.
    """

    def __init__(
        self,
        driver: _core.Driver,
        name: str,
        secret: bytes,
        lost_after: float,
        welcome: dict[str, Any],
        fanout: int,
    ) -> None:
        self._driver, self._secret, self._lost_after = driver, secret, lost_after
        self._welcome, self._fanout = welcome, fanout
        self._links = Links(driver, 0, name, lost_after)
        self._room = threading.BoundedSemaphore(_MOST_QUESTIONS)
        self._changed = threading.Condition()  # over the rest
        self._numbers = itertools.count(1)
        self._expected: dict[str, int] = {}
        self._early: dict[str, tuple[Connection, dict[str, Any]]] = {}  # the oldest first
        self._hosts: dict[int, RemoteHost] = {}
        self._joined: set[int] = set()  # or were lost on the way
        self._late: set[int] = set()
        self._is_closed = False
        in_background(self._handle_events)

    def accept(self, purpose: str, peer: Connection) -> None:
        """On the listener's thread."""
        match purpose.split():
            case ["join"]:
                self._answer(peer, lambda: self._add(peer, messages.receive(peer)))
            case ["place", number, fallback]:
                limits = (0, 0) if int(fallback) else self._child_limits()
                self._answer(peer, lambda: self._reply(peer, self._driver.place_host(int(number), *limits)))
            case ["late", number]:
                self._late.add(int(number))
                self._answer(peer, lambda: self._reply(peer, None))
            case _:
                self._links.accept(purpose, peer)

    @contextlib.contextmanager
    def expecting(self, names: Sequence[str]) -> Iterator[dict[str, int]]:
        """Gives each its number. They are admitted at the block's end, or sent away if it raises."""
        with self._changed:
            numbers = {name: next(self._numbers) for name in names}
            self._expected |= numbers
            early = [self._early.pop(name) for name in names if name in self._early]
        try:
            for peer, greeting in early:
                with contextlib.suppress(OSError):
                    self._add(peer, greeting)
            yield numbers
        except BaseException:
            with self._changed:
                for name, number in numbers.items():
                    self._expected.pop(name, None)
                    self._driver.lose_host(number, "the hosts that were started with it did not all join")
            raise
        for number in numbers.values():
            self._driver.admit_host(number)

    def waiting(self) -> set[str]:
        with self._changed:
            return set(self._early)

    def missing(self, numbers: dict[str, int], timeout: float) -> list[str]:
        with self._changed:
            self._changed.wait_for(lambda: self._joined.issuperset(numbers.values()), timeout)
            return [name for name, number in numbers.items() if number not in self._joined]

    def __getitem__(self, number: int) -> RemoteHost:
        return self._hosts[number]

    def close(self) -> list[RemoteHost]:
        """After the driver has said goodbye. Returns the hosts that have not ended in time."""
        with self._changed:
            self._is_closed = True
            while self._early:
                self._early.popitem()[1][0].close()
        late = {*self._driver.wait_for_children(timeouts.HOST_LEAVING), *self._late}
        return [self[number] for number in sorted({n for top in late for n in self._driver.subtree_of(top)})]

    def _child_limits(self) -> tuple[int, int]:
        """Of any host, and of the driver's."""
        with self._changed:
            is_flat = len(self._hosts) + len(self._expected) <= self._fanout
        return self._fanout, self._fanout if is_flat else min(self._fanout, _DRIVERS_CHILDREN)

    def _answer(self, peer: Connection, answer: Callable[[], None]) -> None:
        def attend() -> None:
            try:
                peer.settimeout(self._lost_after)
                answer()
            except (OSError, Error):  # the daemon has ended, which its engine sees, or the run has
                peer.close()
            finally:
                self._room.release()

        self._room.acquire()  # meanwhile other callers wait in the kernel, where they take no descriptor
        in_background(attend)

    @staticmethod
    def _reply(peer: Connection, answer: object) -> None:
        with peer:
            messages.send(peer, answer)

    def _add(self, peer: Connection, greeting: dict[str, Any]) -> None:
        name = greeting["name"]
        with self._changed:
            if (number := self._expected.pop(name, None)) is None:
                self._keep_waiting(name, peer, greeting)
                return
            host = RemoteHost(self._driver, number, greeting)
            self._driver.add_host(number, name, *host.listen_address, round(self._lost_after * 1e9))
            self._hosts[number] = host
        self._reply(peer, self._welcome | {"number": number})

    def _keep_waiting(self, name: str, peer: Connection, greeting: dict[str, Any]) -> None:
        if name in self._early or len(self._early) >= _MOST_QUESTIONS:
            self._early.pop(name if name in self._early else next(iter(self._early)))[0].close()
        if self._is_closed:
            peer.close()
        else:
            self._early[name] = peer, greeting

    def _handle_events(self) -> None:
        kinds = _core.HostEventKind
        while event := self._driver.next_host_event():
            with self._changed:
                host = self._hosts[event.host]
                if event.kind in (kinds.attached, kinds.lost):
                    self._joined.add(host.number)
                    self._changed.notify_all()
            if event.kind is kinds.message:
                host.hear(event.message)
            elif event.kind is kinds.lost:
                host.note_gone()
            elif event.kind is kinds.detached:
                in_background(self._watch_orphan, host)
            elif event.kind is kinds.wanted:
                self._connect_to(host)
        with self._changed:
            for host in self._hosts.values():
                host.note_gone()

    def _connect_to(self, host: RemoteHost) -> None:
        if host.loss:
            self._driver.give_up_on(host.number, "that host was lost")
        else:
            self._links.dial_peer(
                host.number, functools.partial(handshake.dial, *host.listen_address, self._secret)
            )

    def _watch_orphan(self, host: RemoteHost) -> None:
        """No lifeline tells of its end until it has a parent again, so this stands in for one."""

        def is_orphan() -> bool:
            time.sleep(timeouts.ORPHAN_PROBE)
            return not (self._is_closed or host.loss or self._driver.is_attached(host.number))

        answered = time.monotonic()
        while is_orphan():
            try:
                with handshake.connect(*host.listen_address) as probe:
                    handshake.keep_alive(probe, self._lost_after)
                    hang_up = select.poll()
                    hang_up.register(probe, select.POLLRDHUP)
                    while not hang_up.poll(0) and is_orphan():
                        pass
                    if probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in (0, errno.ECONNRESET):
                        answered = time.monotonic()
            except handshake.NotListening:
                self._driver.lose_orphan(host.number, is_silent=False)
            except Unreachable:
                if time.monotonic() - answered >= self._lost_after:
                    self._driver.lose_orphan(host.number, is_silent=True)
