"""Imports heavy modules once, and forks a worker for each of the agent's requests.

src/shoal/agent/setup_process.cpp is the other side.
"""

import gc
import importlib
import marshal
import os
import signal
import socket
import struct
import sys
from typing import NoReturn

from shoal import _core

from .preloading import Preloaded

_AGENT_FD = 3
_HEADER = struct.Struct("<II")  # bytes, descriptors
_MOST_FDS = 16
_AFRESH = "SHOAL_AFRESH"


def run(modules: list[str]) -> list[int]:
    """Returns only in a fork, which then has a worker's arguments and variables, with its descriptors."""
    agent_pid, before, directory = os.getppid(), dict(os.environb), os.getcwd()
    del sys.argv[1:]
    if handover := os.environ.pop(_AFRESH, None):
        return _go_on_afresh(modules, handover)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a preempted run may still restart a worker
    agent = socket.socket(fileno=_AGENT_FD)
    agent.set_inheritable(False)
    preloaded = Preloaded(modules)
    gc.freeze()  # or each fork's first collection would copy every page
    _answer(agent, "ready")
    while True:
        words, fds = _request(agent)
        if (pid := _fork_for(agent_pid)) == 0:
            break
        for fd in fds:
            os.close(fd)
        _answer(agent, str(pid))
    agent.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for target, fd in enumerate(fds[:2], 1):
        os.dup2(fd, target)
        os.close(fd)
    count = int(words[0])
    sys.argv[1:] = map(os.fsdecode, words[count - 2 : count + 1])
    variables = dict(word.split(b"=", 1) for word in words[count + 1 :])
    if not preloaded.suits(variables):
        os.chdir(directory)
        _start_afresh(sys.argv[1:], fds[2:], variables)
    _take_variables(before, variables)
    preloaded.separate()
    return fds[2:]


def _start_afresh(arguments: list[str], fds: list[int], variables: dict[bytes, bytes]) -> NoReturn:
    """The same program, which then imports the modules as this worker."""
    for fd in fds:
        os.set_inheritable(fd, True)
    handover = {os.fsencode(_AFRESH): marshal.dumps((arguments, fds)).hex().encode()}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables | handover)


def _go_on_afresh(modules: list[str], handover: str) -> list[int]:
    arguments, fds = marshal.loads(bytes.fromhex(handover))
    for fd in fds:
        os.set_inheritable(fd, False)
    for module in modules:
        importlib.import_module(module)
    sys.argv[1:] = arguments
    return list(fds)


def _request(agent: socket.socket) -> tuple[list[bytes], list[int]]:
    header, fds, _, _ = socket.recv_fds(agent, _HEADER.size, _MOST_FDS)
    if not header:
        os._exit(0)
    size, _ = _HEADER.unpack(header)
    return agent.recv(size, socket.MSG_WAITALL).split(b"\0"), fds


def _answer(agent: socket.socket, text: str) -> None:
    agent.sendall(_HEADER.pack(len(text), 0) + text.encode())


def _fork_for(agent_pid: int) -> int:
    """Forks twice, so that the agent adopts the worker and learns how it ends."""
    near, far = socket.socketpair()
    if (middle := os.fork()) != 0:
        far.close()
        with near:
            pid = int(near.recv(32))
            os.waitpid(middle, 0)
        return pid
    near.close()
    if (pid := os.fork()) != 0:
        os.setpgid(pid, pid)
        far.send(str(pid).encode())
        os._exit(0)
    with far:
        far.recv(1)  # ends once the process between has gone
    if not _core.die_with(agent_pid):
        os._exit(1)
    return 0


def _take_variables(before: dict[bytes, bytes], wanted: dict[bytes, bytes]) -> None:
    """What the imports have set stays."""
    del wanted[b"SHOAL_PYTHON_SETUP"]
    for name in before.keys() - wanted.keys():
        os.environb.pop(name, None)
    os.environb.update({name: value for name, value in wanted.items() if before.get(name) != value})
