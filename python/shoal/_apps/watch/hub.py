"""One process for a watched job: it keeps the run folder, prints deaths, and answers the commands.

Each connection has a task of its own, so one that stalls holds up no other.
"""

import asyncio
import contextlib
import ipaddress
import json
import os
import resource
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._net import addresses, handshake
from shoal._observe.records import run_folder
from shoal._observe.records.packets import PACKET_HEADER, packet_of
from shoal._util import timeouts

from . import hub_address, meshes, processes, receiving, threads
from .parents import Parents
from .stopping import Stop

_POLL_SECONDS = 0.1  # during a stop, and where the kernel cannot signal a process's end
_SAVE_SECONDS = 1.0
_EXAMINED_SECONDS = 0.2  # for which a call must have lasted to count as unfinished


def main() -> None:
    """Reads the job's description from stdin, and answers on stdout."""
    job = json.load(sys.stdin)
    if os.fork():
        os._exit(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        hub = _Hub(**job)
    except Error as error:
        print(json.dumps({"error": str(error)}))
        return
    print(json.dumps({"folder": hub.folder.path}), flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    hub.loop.run_until_complete(hub.serve())
    hub.finish()
    os._exit(0)  # the commands take the closing of its socket for its end


class _Hub:
    def __init__(
        self, *, name: str | None, command: list[str], pid: int, has_console: bool, driver_host: str = ""
    ) -> None:
        """`pid` is the job's first process. With `driver_host` it is out of reach, on that host."""
        self._pid, self._driver_host, self._has_console = pid, driver_host, has_console
        self._host = socket.gethostname()
        self._drivers: dict[int, int] = {}  # their stack files, by pid
        self._has_seen_driver = not has_console
        self._parents = Parents(self._on_news)
        self._stop: Stop | None = None
        self._warned: set[str] = set()
        self._changed = self._save_at = time.monotonic()
        self._is_save_due = False

        self.loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # of which the loop keeps only weak references
        self._may_be_over = asyncio.Event()
        secret = os.urandom(32)
        ports = handshake.Listener(addresses.own_addresses(), secret, self._admit).ports
        # On another host, a loopback address would lead to a stranger.
        outer = {one: port for one, port in ports.items() if not ipaddress.ip_address(one).is_loopback}
        self.folder = run_folder.RunFolder(name, self._host, None, pid=pid, command=command)
        hub_address.write(
            self.folder.path,
            hub_address.HubAddress(secret.hex(), outer or ports, sys.executable, has_console),
        )
        self._commands = socket.socket(socket.AF_UNIX)
        with run_folder.socket_address(self.folder.path, run_folder.AGENT_SOCKET) as address:
            self._commands.bind(address)
        self._commands.listen()
        self._commands.setblocking(False)

    async def serve(self) -> None:
        self.loop.add_reader(self._commands, self._accept_command)
        self._note_change()
        can_sleep = bool(self._driver_host) or self._watch_job()
        while not self._is_over():
            self._may_be_over.clear()
            seconds = _POLL_SECONDS if self._stop or not can_sleep else timeouts.WATCH_DESERTED / 10
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._may_be_over.wait(), seconds)
        await self._parents.refresh(examine=False)

    def finish(self) -> None:
        for worker in self._parents.workers:
            worker.record = {"phase": "stopped", "detail": "left to Ray as the job ended"} | worker.record
        self._save("was stopped by `shoal stop`" if self._stop else "ended")
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.folder.path, hub_address.FILE))
        if not self._has_seen_driver and not self._stop:
            self._say("nothing was watched: no Python of this command connected to Ray as a driver.")

    def _is_over(self) -> bool:
        if self._stop:
            return self._stop.advance()
        if self._driver_host:
            return not self._parents and time.monotonic() > self._changed + timeouts.WATCH_DESERTED
        return not processes.is_alive(self._pid)

    def _watch_job(self) -> bool:
        """False if the kernel, or this build of Python, has no pidfds."""
        try:
            end = os.pidfd_open(self._pid)
        except (AttributeError, OSError):
            return False

        def on_end() -> None:
            self.loop.remove_reader(end)
            self._may_be_over.set()

        self.loop.add_reader(end, on_end)
        return True

    def _admit(self, purpose: str, peer: socket.socket) -> None:
        """On the listener's thread."""
        talk = self._parents.listen_to if purpose == "worker" else self._hear_driver
        self.loop.call_soon_threadsafe(self._start, talk, peer)

    def _accept_command(self) -> None:
        with contextlib.suppress(OSError):
            self._start(self._answer, self._commands.accept()[0])

    def _start(self, talk: Callable[[socket.socket], Awaitable[None]], peer: socket.socket) -> None:
        async def talk_and_close() -> None:
            with peer, contextlib.suppress(OSError):
                peer.setblocking(False)
                await talk(peer)

        self._tasks.add(task := self.loop.create_task(talk_and_close()))
        task.add_done_callback(self._tasks.remove)

    async def _hear_driver(self, peer: socket.socket) -> None:
        news = await asyncio.wait_for(receiving.message(peer), timeouts.WATCH_MESSAGE)
        pid, self._has_seen_driver = news["pid"], True
        if (earlier := self._drivers.pop(pid, None)) is not None:
            os.close(earlier)
        if "stack_file" in news:
            self._drivers[pid] = os.open(f"/proc/{pid}/fd/{news['stack_file']}", os.O_RDWR)
            return
        if news["error"]:
            self.folder.note_error(news["error"])
        await self._parents.refresh(examine=False)

    def _on_news(self, worker: meshes.WatchedWorker) -> None:
        self._note_change()
        host = worker.record["host"]
        if worker.has_ended and self._stop:
            worker.was_cut_short = True
            worker.record |= {"phase": "stopped", "detail": "by `shoal stop`"}
        elif worker.record.get("phase") == "dead":
            meshes.assign_ranks(self._parents.workers)
            self._say(f"{worker.mesh}[{worker.rank}] on {host} {worker.record['detail']}")
        elif host not in self._warned and (text := threads.warning(host, worker.record.get("thread_limit"))):
            self._warned.add(host)
            self._say(text)

    def _say(self, text: str) -> None:
        if self._has_console:
            with contextlib.suppress(OSError):
                os.write(2, (_core.printable(f"shoal: {text}".encode(errors="replace")) + "\n").encode())

    async def _answer(self, client: socket.socket) -> None:
        question = await asyncio.wait_for(receiving.packet(client, PACKET_HEADER), timeouts.WATCH_MESSAGE)
        if self._is_over():  # the exit closes this, and the command then reads the last record
            self._may_be_over.set()
            await asyncio.sleep(timeouts.AGENT_ANSWER)
        if question in (b"stop", b"kill"):
            answer = self._begin_stop(at_once=question == b"kill")
        elif question.startswith(b"fetch "):  # Ray keeps a watched job's logs
            answer = {}
        else:
            answer = await self._look(examine=question == b"examine")
        async with asyncio.timeout(timeouts.WATCH_MESSAGE):
            await self.loop.sock_sendall(client, packet_of(json.dumps(answer).encode()))

    def _begin_stop(self, *, at_once: bool) -> dict[str, Any]:
        if self._driver_host:
            return {
                "refusal": f"this job's driver is process {self._pid} on {self._driver_host}; end it there"
            }
        if self._stop is None:
            self._stop = Stop([self._pid, *filter(processes.is_alive, self._drivers)], self.folder.path)
            if not at_once:
                self._stop.begin()
        if at_once:
            self._stop.hurry()
        self._may_be_over.set()
        return {}

    async def _look(self, *, examine: bool) -> dict[str, Any]:
        pid = next(filter(processes.is_alive, reversed(self._drivers)), self._pid)
        driver: dict[str, Any] = {}

        def look_at_driver() -> None:
            if not self._driver_host:
                driver.update(processes.describe(pid, self._drivers.get(pid) if examine else None))

        await self._parents.refresh(examine=examine, meanwhile=look_at_driver)
        present = [worker.record for worker in self._parents.workers if not worker.has_ended]
        state = self._state(None)
        return state | {
            "driver": state["driver"] | driver,
            "examined_seconds": _EXAMINED_SECONDS if examine else 0,
            "notes": threads.lines(present, self._parents.thread_limits),
        }

    def _state(self, ending: str | None) -> dict[str, Any]:
        return meshes.describe(self._parents.workers, self._host, time.monotonic()) | {
            "format": run_folder.FORMAT,
            "time": time.time(),
            "ending": ending,
            "driver": {"pid": self._pid, "host": self._driver_host},
        }

    def _note_change(self) -> None:
        self._changed = time.monotonic()
        if not self._is_save_due:
            self._is_save_due = True
            self.loop.call_at(self._save_at, self._save, None)

    def _save(self, ending: str | None) -> None:
        self._save_at, self._is_save_due = time.monotonic() + _SAVE_SECONDS, False
        with contextlib.suppress(OSError):
            run_folder.write(self.folder.path, "state.json", self._state(ending))
