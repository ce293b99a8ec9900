"""Brings what a process logs to the run's folder, which is on the driver's host.

From another host it goes by way of the agents' tree, as a line of the journal's name and the record's JSON.
"""

from __future__ import annotations

import contextlib
import functools
import json
import socket
import threading
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._net.run_network import RunNetwork

from . import run_folder
from .episodes import EPISODES
from .figures import FIGURES
from .journal import Journal, line_of
from .packets import packet_of, read_packet

_JOURNALS = {journal.name.encode(): journal for journal in (FIGURES, EPISODES)}


def deliver(folder: str, journal: Journal, *records: dict[str, Any]) -> None:
    """A full disk or a lost driver costs the records, and not the run."""
    try:
        if sender := _sender(folder):
            sender.send(b"".join(b"%s %s" % (journal.name.encode(), line_of(one)) for one in records))
        else:
            journal.add(folder, *records)
    except (OSError, Error) as error:
        warn_once(f"could not record this run's {journal.name}: {getattr(error, 'strerror', None) or error}")


def receive(folder: str, agent: int) -> None:
    """In the driver, from that descriptor, until the agent has gone."""
    with contextlib.suppress(OSError), open(agent, "rb") as stream:
        while packet := read_packet(stream):
            records: dict[Journal, list[dict[str, Any]]] = {}
            for line in packet.splitlines():
                name, _, text = line.partition(b" ")
                records.setdefault(_JOURNALS[name], []).append(json.loads(text))
            for journal, some in records.items():
                deliver(folder, journal, *some)


@functools.lru_cache(16)
def warn_once(text: str) -> None:
    _core.report(text.encode(errors="replace").decode())


class _Sender:
    def __init__(self, folder: str, patience: float) -> None:
        self._folder, self._patience = folder, patience
        self._lock = threading.Lock()
        self._agent: socket.socket | None = None

    def send(self, lines: bytes) -> None:
        with self._lock:
            agent, self._agent = self._agent, None  # half a packet would spoil the connection
            if agent is None:
                agent = run_folder.connect(self._folder, run_folder.JOURNAL_SOCKET)
                agent.settimeout(self._patience)
            agent.sendall(packet_of(lines), socket.MSG_NOSIGNAL)
            self._agent = agent


@functools.lru_cache(16)
def _sender(folder: str) -> _Sender | None:
    network = RunNetwork.of(folder)
    return _Sender(folder, network.lost_after) if network and network.host else None
