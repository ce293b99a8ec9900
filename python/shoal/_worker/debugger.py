"""`breakpoint()` in a worker: pdb, over a socket in the run's folder that `shoal attach` connects to."""

import contextlib
import io
import os
import pdb
import socket
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from shoal import _core
from shoal._observe.records.run_folder import socket_address

_one_thread = threading.Lock()


class _Terminal(io.TextIOBase):
    """Whoever is attached. If they leave, pdb reads the end of its input."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer
        self._lines = peer.makefile("rb")

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        try:
            return self._lines.readline(size).decode(errors="replace")
        except OSError:
            return ""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._peer.sendall(text.encode(errors="backslashreplace"), socket.MSG_NOSIGNAL)
        return len(text)

    def close(self) -> None:
        self._lines.close()
        self._peer.close()
        super().close()


class _Debugger(pdb.Pdb):
    def __init__(self, worker: _core.Worker, terminal: Any, label: str) -> None:
        super().__init__(stdin=terminal, stdout=terminal, skip=["shoal._*"], nosigint=True, readrc=False)
        self.use_rawinput = False
        self.prompt = f"(Pdb {label}) "
        self._worker = worker
        self._terminal = terminal

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        with _paused(self._worker):
            super().interaction(frame, traceback)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        super().user_return(frame, return_value)
        # A step from here would find no more of the user's code to stop in.
        caller = frame.f_back.f_globals.get("__name__", "") if frame.f_back else "shoal._"
        if caller.startswith("shoal._") and not self._terminal.closed:
            self.do_continue("")

    def do_continue(self, arg: str) -> bool | None:
        goes_on = super().do_continue(arg)
        if not self.breaks:
            self._terminal.close()
        return goes_on

    def do_quit(self, arg: str) -> bool | None:
        """Leaving lets the worker go on, where pdb's own would fail the call."""
        self.clear_all_breaks()
        return self.do_continue("")

    do_c = do_cont = do_continue
    do_q = do_exit = do_EOF = do_quit


@contextlib.contextmanager
def _paused(worker: _core.Worker) -> Iterator[None]:
    worker.set_at_breakpoint(True)
    try:
        yield
    finally:
        worker.set_at_breakpoint(False)


def pause(worker: _core.Worker, worker_id: int, label: str, folder: str, frame: FrameType) -> None:
    name = f"worker-{worker_id}.socket"
    with _one_thread, socket.socket(socket.AF_UNIX) as listener, socket_address(folder, name) as address:
        listener.bind(address)
        try:
            listener.listen()
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            with _paused(worker):
                print(
                    f"paused at {place}. Debug it with: shoal attach {os.path.basename(folder)}",
                    file=sys.stderr,
                )
                peer, _ = listener.accept()
        finally:
            os.unlink(address)
    _Debugger(worker, _Terminal(peer), label).set_trace(frame)
