"""`shoal attach`."""

import argparse
import contextlib
import os
import select
import socket
import sys

from shoal._cli import _common
from shoal._errors import Error
from shoal._net.connection import has_unread
from shoal._net.handshake import dial
from shoal._net.run_network import RunNetwork
from shoal._observe.records.run_folder import connect
from shoal._observe.records.runs import BadRun, find_run
from shoal._observe.records.state import Process, names
from shoal._util.words import printable

SUMMARY = "Debug a worker that is paused at breakpoint()."

_CHUNK = 65536


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_run(parser)
    _common.add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    found = find_run(arguments.run)
    paused = [worker for worker in found.status().latest if worker.at_breakpoint]
    for worker in _common.chosen_among(paused, arguments, found, must_exist=False):
        try:
            debugger = _debugger_of(worker, found.folder)
        except OSError:  # somebody else has it
            continue
        if paused[1:]:
            print(
                printable(f"{names(paused)} are paused. This is {worker.label}; --rank chooses another."),
                flush=True,
            )
        with debugger, contextlib.suppress(ConnectionError):
            try:
                _relay(debugger)
            except ConnectionAbortedError as error:
                raise Error(f"lost {worker.label}: {error}") from None
        return
    others = f"; {names(paused)} {'are' if paused[1:] else 'is'} paused" if paused else ""
    raise BadRun(f"no such worker of run {found.id} is waiting at a breakpoint{others}")


def _debugger_of(worker: Process, folder: str) -> socket.socket:
    if not worker.host or (network := RunNetwork.of(folder)) is None:
        return connect(folder, f"worker-{worker.id}.socket")
    return dial(*network.listen_addresses[worker.host], network.secret, f"attach {worker.id}")


def _relay(debugger: socket.socket) -> None:
    sources = [debugger.fileno(), sys.stdin.fileno()]
    while True:
        for source in sources[:1] if has_unread(debugger) else select.select(sources, [], [])[0]:
            if source == debugger.fileno():
                if not (data := debugger.recv(_CHUNK)):
                    return
                print(printable(data.decode(errors="backslashreplace")), end="", flush=True)
            elif data := os.read(source, _CHUNK):
                debugger.sendall(data)
            else:
                sources.remove(source)
                debugger.shutdown(socket.SHUT_WR)
