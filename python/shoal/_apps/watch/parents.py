"""The hub's connections to the parents of a job's workers, and what they have told it."""

import itertools
import selectors
import socket
import time
from collections.abc import Callable
from typing import Any

from shoal._net import handshake, messages
from shoal._util import timeouts

from .meshes import WatchedWorker

_KEPT_ENDED = 1024


class Parents:
    def __init__(self, on_news: Callable[[WatchedWorker], None]) -> None:
        """`on_news` hears of each worker's start and end."""
        self._on_news = on_news
        self.selector = selectors.EpollSelector()
        self.workers: list[WatchedWorker] = []
        self.thread_limits: dict[str, tuple[int, str] | None] = {}
        self._peers: dict[socket.socket, WatchedWorker | None] = {}
        self._ids, self._serials = itertools.count(1), itertools.count(1)

    def __bool__(self) -> bool:
        return bool(self._peers)

    def add(self, peer: socket.socket) -> None:
        handshake.keep_alive(peer, timeouts.WATCH_LOST)
        peer.settimeout(timeouts.WATCH_MESSAGE)
        self._peers[peer] = None
        self.selector.register(peer, selectors.EVENT_READ)

    def listen(self, seconds: float) -> None:
        for key, _ in self.selector.select(seconds):
            self._hear(key.fileobj)  # type: ignore[arg-type]

    def refresh(self, *, examine: bool, meanwhile: Callable[[], object] = bool) -> None:
        """Brings every record up to date, or marks it as silent."""
        serial, deadline = next(self._serials), time.monotonic() + timeouts.WATCH_PARENTS
        hosts: set[str] = set()
        for peer, worker in list(self._peers.items()):
            host = worker.record["host"] if worker else ""
            try:
                messages.send(peer, (serial, examine, host not in hosts))
            except OSError:
                continue  # what it said last is still to be read
            hosts.add(host)
        meanwhile()
        asked = set(self._peers)

        def silent() -> list[WatchedWorker | None]:
            workers = (worker for peer, worker in self._peers.items() if peer in asked)
            return [worker for worker in workers if not worker or worker.record.get("serial") != serial]

        while silent() and (left := deadline - time.monotonic()) > 0:
            self.listen(left)
        for worker in filter(None, silent()):
            worker.is_silent = True

    def _hear(self, peer: socket.socket) -> None:
        worker = self._peers[peer]
        try:
            record: dict[str, Any] = messages.receive(peer)
        except OSError as error:
            if worker is None:
                self._drop(peer)
                return
            record = worker.record | _loss_of(worker, error)
        if is_new := worker is None:
            worker = self._peers[peer] = WatchedWorker(next(self._ids), record, 0)
            self.workers.append(worker)
        assert worker is not None
        worker.record, worker.heard, worker.is_silent = record, time.monotonic(), False
        if "thread_limit" in record:
            self.thread_limits[record["host"]] = record["thread_limit"]
        if worker.has_ended:
            self._drop(peer)
        if is_new or worker.has_ended:
            self._on_news(worker)
            self._forget_oldest()

    def _drop(self, peer: socket.socket) -> None:
        self.selector.unregister(peer)
        del self._peers[peer]
        peer.close()

    def _forget_oldest(self) -> None:
        ended = [worker for worker in self.workers if worker.has_ended]
        if len(ended) > _KEPT_ENDED:
            self.workers.remove(next((one for one in ended if one.record["phase"] == "stopped"), ended[1]))


def _loss_of(worker: WatchedWorker, error: OSError) -> dict[str, str]:
    if isinstance(error, ConnectionError):
        return {
            "phase": "stopped",
            "detail": "killed together with its parent, as by `ray stop --force` or its container's end",
        }
    detail = f"(pid {worker.record['pid']}) was lost with its host, which has stopped answering."
    return {"phase": "dead", "detail": detail}
