"""The parent of one Ray worker. It sleeps until the worker ends, a signal comes, or the hub asks."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from typing import Any, NoReturn

from shoal import _core
from shoal._errors import Error
from shoal._net import messages
from shoal._net.connection import has_unread
from shoal._runtime import PACKAGE
from shoal._util import timeouts

from . import board, deaths, hub_address, processes

_FORWARDED = signal.valid_signals() - {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGTTOU, signal.SIGTTIN),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
}
_LOOK_SECONDS = 5.0


def main(arguments: list[str]) -> NoReturn:
    """They are the job's own `py_executable`, if it has one, and then Ray's worker script and its options."""
    scripts = (index for index, word in enumerate(arguments) if word.endswith("default_worker.py"))
    start = next(scripts, None)
    if not arguments:
        sys.exit("This is a py_executable for Ray. To watch a command: shoal watch -- python train.py")
    if start is None:  # as for Ray Client's server
        command = [_rays_python(), *arguments] if arguments[0].startswith("-") else arguments
        os.execvp(command[0], command)
    parent = _Parent(arguments[:start] or [_rays_python()], arguments[start:])
    try:
        parent.serve()
    except Exception as error:  # the worker would die with this process
        print(f"shoal: worker {parent.child} is no longer watched: {error!r}", file=sys.stderr, flush=True)
        with contextlib.suppress(ChildProcessError):
            parent.code = os.waitstatus_to_exitcode(os.waitpid(parent.child, 0)[1])
    os._exit(parent.code if parent.code >= 0 else 128 - parent.code)


def _raylet() -> int:
    return int(os.environ.get("RAY_RAYLET_PID") or os.getppid())


def _rays_python() -> str:
    """The one that Ray would have run, had there been no `py_executable`."""

    def of_raylet(file: str, start: str) -> str:
        with contextlib.suppress(OSError), open(f"/proc/{_raylet()}/{file}", errors="replace") as words:
            return next((w.removeprefix(start) for w in words.read().split("\0") if w.startswith(start)), "")
        return ""

    conda = os.environ.get("CONDA_PREFIX", "")
    has_own_conda = conda and conda != of_raylet("environ", "CONDA_PREFIX=")
    if has_own_conda or "/runtime_resources/" in os.environ.get("VIRTUAL_ENV", ""):
        return "python"  # Ray has activated the job's environment
    python = of_raylet("cmdline", "--python_worker_command=").partition(" ")[0]
    return python if os.path.isfile(python) else sys.executable


class _Parent:
    def __init__(self, python: list[str], script: list[str]) -> None:
        self.code = 1
        self._notes, notes_end = os.pipe()  # both stay open, so that reading never meets an end
        os.set_blocking(self._notes, False)
        requests_end, self._requests = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._unread = b""
        calls, self._stacks = board.new_file(), _core.new_stack_file()
        self._board = board.Board(calls)
        self._reporter = _core.DeathReporter(_raylet(), PACKAGE)
        self._methods: list[str] = []
        self._facts: dict[str, Any] = {}
        self._hub: socket.socket | None = None
        self._is_hub_printing = self._has_news = False
        self._serial = 0  # of the hub's last question

        files = [f"/proc/{os.getpid()}/fd/{file}" for file in (notes_end, calls, self._stacks, requests_end)]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.child = _start(
            [*python, os.path.join(PACKAGE, "_apps", "watch", "launch.py"), *files, *script], mask
        )
        self._woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in _FORWARDED:
            signal.signal(number, self._forward)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def serve(self) -> None:
        while not os.waitid(os.P_PID, self.child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            sources: list[Any] = [self._woken, self._notes, *([self._hub] if self._hub else [])]
            is_asked = self._hub is not None and has_unread(self._hub)
            ready = select.select(sources, [], [], 0 if is_asked else _LOOK_SECONDS)[0]
            self._reporter.look()
            if self._woken in ready:
                os.read(self._woken, 4096)
            self._read_notes()
            self._pass_news_on()
            if self._hub and (is_asked or self._hub in ready):
                self._answer()
        self._reap()

    def _forward(self, number: int, frame: object) -> None:
        os.kill(self.child, number)

    def _read_notes(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._unread += os.read(self._notes, 1 << 16)
        *lines, self._unread = self._unread.split(b"\n")
        for note in map(json.loads, lines):
            if "method" in note:
                self._methods.append(note["method"])
            else:
                self._facts |= note
                self._has_news = True

    def _pass_news_on(self) -> None:
        if "hub" in self._facts:
            self._join(hub_address.HubAddress.of(self._facts.pop("hub")))
        if self._has_news and self._hub:
            self._has_news = False
            self._send(self._record())

    def _join(self, found: hub_address.HubAddress) -> None:
        try:
            self._hub = found.dial("worker")
        except Error as error:
            deaths.tell_ray(self._facts, f"shoal: `shoal doctor` will not see this worker: {error}")
            return
        self._hub.settimeout(timeouts.WATCH_MESSAGE)
        self._is_hub_printing = found.has_console
        self._send(self._record(has_limit=True))

    def _answer(self) -> None:
        assert self._hub is not None
        try:
            self._serial, examine, has_limit = messages.receive(self._hub)
        except OSError:
            self._hub = None
            return
        record = self._record(examine=examine, has_limit=has_limit)
        if processes.is_alive(record["pid"]):  # or else the cause of its death is the answer
            self._send(record)

    def _record(self, *, examine: bool = False, has_limit: bool = False) -> dict[str, Any]:
        pid = self._facts.get("pid", self.child)
        if examine and "has_loop" in self._facts and processes.is_alive(pid):
            os.ftruncate(self._stacks, 0)
            with contextlib.suppress(BlockingIOError):
                os.write(self._requests, b"?")
        record = processes.describe(pid, self._stacks if examine else None)
        if has_limit:
            record["thread_limit"] = _core.room_for_threads(pid)
        self._read_notes()
        identity = {key: self._facts.get(key) for key in ("actor", "actor_id", "rank", "world")}
        return record | identity | {"host": socket.gethostname(), "calls": self._board.read(self._methods)}

    def _send(self, record: dict[str, Any]) -> None:
        try:
            if self._hub:
                messages.send(self._hub, record | {"serial": self._serial})
        except OSError:
            self._hub = None

    def _reap(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)  # its pid is about to be free
        _, status, usage = os.wait4(self.child, 0)
        self.code = code = os.waitstatus_to_exitcode(status)
        self._read_notes()
        if text := self._facts.pop("hub", None):
            self._join(hub_address.HubAddress.of(text))
        record = self._record()
        if self._facts.get("is_unfit"):
            return
        # As a shell does, a wrapper passes a signal on in its exit code.
        if record["pid"] != self.child and 128 < code < 128 + signal.NSIG:
            code = 128 - code
        record |= deaths.ending(
            self._reporter, record, self._facts, code, peak_bytes=usage.ru_maxrss * 1024, raylet=_raylet()
        )
        if self._hub and _has_closed(self._hub):
            self._hub = None
        self._send(record)
        if record["phase"] == "dead" and not (self._hub and self._is_hub_printing):
            label = record["actor"] or "a Ray worker"
            rank = "" if record["rank"] is None else f"[{record['rank']}]"
            deaths.tell_ray(self._facts, f"shoal: {label}{rank} on {record['host']} {record['detail']}")


def _has_closed(peer: socket.socket) -> bool:
    poll = select.poll()
    poll.register(peer, select.POLLRDHUP)
    return bool(poll.poll(0))


def _start(command: list[str], mask: set[int | signal.Signals]) -> int:
    """The two end up in different process groups, since Ray signals a worker's whole group."""
    parent, leads_group = os.getpid(), os.getpgrp() == os.getpid()
    on_child = signal.signal(signal.SIGCHLD, lambda number, frame: None)
    moved, has_moved = os.pipe()
    if child := os.fork():
        os.close(has_moved)
        os.read(moved, 1)  # ends with the child's exec
        os.close(moved)
        os.setpgid(0, 0)
        return child
    try:
        if leads_group:
            os.setpgid(0, 0)
        if _core.die_with(parent):
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execvp(command[0], command)
    except OSError as error:
        print(f"shoal: could not run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)
