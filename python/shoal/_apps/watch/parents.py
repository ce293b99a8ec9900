"""The hub's connections to the parents of a job's workers, and what they have told it."""

import asyncio
import contextlib
import itertools
import select
import socket
import time
from collections.abc import Callable
from typing import Any

from shoal._net import handshake, messages
from shoal._util import timeouts

from . import receiving
from .meshes import WatchedWorker

_KEPT_ENDED = 1024


class _Connection:
    def __init__(self, peer: socket.socket) -> None:
        self.peer = peer
        self.worker: WatchedWorker | None = None  # from its first record on
        self.latest: dict[str, Any] = {}
        self.answers: dict[int, asyncio.Future[dict[str, Any]]] = {}  # that are awaited, by serial


class Parents:
    def __init__(self, on_news: Callable[[WatchedWorker], None]) -> None:
        """`on_news` hears of each worker's start and end."""
        self._on_news = on_news
        self.workers: list[WatchedWorker] = []
        self.thread_limits: dict[str, tuple[int, str] | None] = {}
        self._connections: list[_Connection] = []
        self._ids, self._serials = itertools.count(1), itertools.count(1)

    def __bool__(self) -> bool:
        return bool(self._connections)

    async def listen_to(self, peer: socket.socket) -> None:
        """Until its worker has ended."""
        handshake.keep_alive(peer, timeouts.WATCH_LOST)
        self._connections.append(connection := _Connection(peer))
        try:
            while not (connection.worker and connection.worker.has_ended):
                self._hear(connection, await receiving.message(peer))
        except OSError as error:
            if worker := connection.worker:
                self._hear(connection, worker.record | _loss_of(worker, error))
        finally:
            self._connections.remove(connection)
            for answer in connection.answers.values():
                answer.cancel()

    async def refresh(self, *, examine: bool, meanwhile: Callable[[], object] = bool) -> None:
        """Brings every record up to date, or marks it as silent. Several may be under way at once."""
        serial, hosts = next(self._serials), set[str]()
        answers = {connection: asyncio.Future[dict[str, Any]]() for connection in self._connections}
        for connection, answer in answers.items():
            connection.answers[serial] = answer
            host = connection.worker.record["host"] if connection.worker else ""
            if not _has_room(connection.peer):  # it is stopped, and half a question would garble the rest
                continue
            with contextlib.suppress(OSError):  # what it said last is still to be read
                messages.send(connection.peer, (serial, examine, host not in hosts))
                hosts.add(host)
        meanwhile()
        if answers:
            await asyncio.wait(answers.values(), timeout=timeouts.WATCH_PARENTS)
        for connection, answer in answers.items():
            connection.answers.pop(serial, None)
            if (worker := connection.worker) and not worker.has_ended:
                worker.is_silent = not answer.done()
                # Later news may have come since, without the stacks.
                worker.record = worker.record if worker.is_silent else answer.result() | connection.latest

    def _hear(self, connection: _Connection, record: dict[str, Any]) -> None:
        is_new = connection.worker is None
        worker = connection.worker = connection.worker or WatchedWorker(next(self._ids), record, 0)
        connection.latest = record
        worker.record, worker.heard, worker.is_silent = record, time.monotonic(), False
        if answer := connection.answers.pop(record["serial"], None):
            answer.set_result(record)
        if "thread_limit" in record:
            self.thread_limits[record["host"]] = record["thread_limit"]
        if is_new:
            self.workers.append(worker)
        if is_new or worker.has_ended:
            self._on_news(worker)
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        ended = [worker for worker in self.workers if worker.has_ended]
        if len(ended) > _KEPT_ENDED:
            self.workers.remove(next((one for one in ended if one.record["phase"] == "stopped"), ended[1]))


def _has_room(peer: socket.socket) -> bool:
    poll = select.poll()
    poll.register(peer, select.POLLOUT)
    return bool(poll.poll(0))


def _loss_of(worker: WatchedWorker, error: OSError) -> dict[str, str]:
    if isinstance(error, ConnectionAbortedError):
        return {"phase": "dead", "detail": f"(pid {worker.record['pid']}) can no longer be watched: {error}."}
    if isinstance(error, ConnectionError):
        return {
            "phase": "stopped",
            "detail": "killed together with its parent, as by `ray stop --force` or its container's end",
        }
    detail = f"(pid {worker.record['pid']}) was lost with its host, which has stopped answering."
    return {"phase": "dead", "detail": detail}
