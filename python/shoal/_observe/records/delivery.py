"""Brings what a process logs to the run's folder, which is on the driver's host."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import TYPE_CHECKING, Any

from shoal import _core
from shoal._errors import Error
from shoal._net.run_network import RunNetwork

from .episodes import EPISODES
from .figures import FIGURES
from .journal import Journal

if TYPE_CHECKING:
    import socket

_JOURNALS = {journal.name: journal for journal in (FIGURES, EPISODES)}


def deliver(folder: str, journal: Journal, record: dict[str, Any]) -> None:
    """A full disk or a lost driver costs the record, and not the run."""
    try:
        if sender := _sender(folder):
            sender.send(journal, record)
        else:
            journal.add(folder, record)
    except (OSError, Error) as error:
        warn_once(f"could not record this run's {journal.name}: {getattr(error, 'strerror', None) or error}")


def receive(folder: str, worker: socket.socket) -> None:
    """In the driver, until that worker has gone."""
    from shoal._net import messages

    with worker, contextlib.suppress(OSError):
        while True:
            name, record = messages.receive(worker)
            deliver(folder, _JOURNALS[name], record)


@functools.lru_cache(16)
def warn_once(text: str) -> None:
    _core.report(text.encode(errors="replace").decode())


class _Sender:
    def __init__(self, network: RunNetwork, address: str, port: int) -> None:
        self._network, self._listener = network, (address, port)
        self._lock = threading.Lock()
        self._driver: socket.socket | None = None

    def send(self, journal: Journal, record: dict[str, Any]) -> None:
        from shoal._net import handshake, messages

        with self._lock:
            driver, self._driver = self._driver, None  # half a message would spoil the connection
            if driver is None:
                driver = handshake.dial(
                    *self._listener, self._network.secret, "journal", self._network.address
                )
                driver.settimeout(self._network.lost_after)
            messages.send(driver, (journal.name, record))
            self._driver = driver


@functools.lru_cache(16)
def _sender(folder: str) -> _Sender | None:
    network = RunNetwork.of(folder)
    return _Sender(network, *network.driver) if network and network.driver else None
