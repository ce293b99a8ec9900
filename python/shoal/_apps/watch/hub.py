"""One process for a watched job: it keeps the run folder, prints deaths, and answers the commands."""

import contextlib
import ipaddress
import json
import os
import queue
import resource
import select
import socket
import sys
import time
from typing import Any

from shoal import _core
from shoal._errors import Error
from shoal._net import addresses, handshake, messages
from shoal._observe.records import run_folder
from shoal._observe.records.runs import receive_packet, send_packet
from shoal._util import timeouts

from . import hub_address, meshes, processes, threads
from .parents import Parents
from .stopping import Stop

_TICK_SECONDS = 0.1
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
    hub.serve()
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

        self._accepted: queue.SimpleQueue[tuple[str, socket.socket]] = queue.SimpleQueue()
        self._bell = os.eventfd(0)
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

    def serve(self) -> None:
        while not self._is_over():
            sources: list[Any] = [self._bell, self._commands, self._parents.selector]
            ready = select.select(sources, [], [], _TICK_SECONDS)[0]
            self._parents.listen(0)
            if self._bell in ready:
                os.eventfd_read(self._bell)
                self._take_accepted()
            if self._commands in ready and not self._is_over():
                self._answer(self._commands.accept()[0])
            if self._changed >= self._save_at - _SAVE_SECONDS and time.monotonic() >= self._save_at:
                self._save(None)
        self._parents.refresh(examine=False)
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

    def _admit(self, purpose: str, peer: socket.socket) -> None:
        self._accepted.put((purpose, peer))
        os.eventfd_write(self._bell, 1)

    def _take_accepted(self) -> None:
        while not self._accepted.empty():
            purpose, peer = self._accepted.get()
            if purpose == "worker":
                self._parents.add(peer)
                continue
            with peer, contextlib.suppress(OSError):
                peer.settimeout(timeouts.WATCH_MESSAGE)
                self._hear_driver(messages.receive(peer))

    def _hear_driver(self, news: dict[str, Any]) -> None:
        pid, self._has_seen_driver = news["pid"], True
        if (earlier := self._drivers.pop(pid, None)) is not None:
            os.close(earlier)
        if "stack_file" in news:
            self._drivers[pid] = os.open(f"/proc/{pid}/fd/{news['stack_file']}", os.O_RDWR)
            return
        self._parents.refresh(examine=False)
        if news["error"]:
            self.folder.note_error(news["error"])

    def _on_news(self, worker: meshes.WatchedWorker) -> None:
        self._changed, host = time.monotonic(), worker.record["host"]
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

    def _answer(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            client.settimeout(timeouts.WATCH_MESSAGE)
            question = receive_packet(client).decode(errors="replace")
            if question in ("stop", "kill"):
                answer = self._begin_stop(at_once=question == "kill")
            else:
                answer = self._look(examine=question == "examine")
            send_packet(client, json.dumps(answer).encode())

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
        return {}

    def _look(self, *, examine: bool) -> dict[str, Any]:
        pid = next(filter(processes.is_alive, reversed(self._drivers)), self._pid)
        driver: dict[str, Any] = {}

        def look_at_driver() -> None:
            if not self._driver_host:
                driver.update(processes.describe(pid, self._drivers.get(pid) if examine else None))

        self._parents.refresh(examine=examine, meanwhile=look_at_driver)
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

    def _save(self, ending: str | None) -> None:
        self._save_at = time.monotonic() + _SAVE_SECONDS
        with contextlib.suppress(OSError):
            self.folder.write("state.json", self._state(ending))
