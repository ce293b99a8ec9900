"""Imports heavy modules once, and forks a worker for each of the agent's requests.

src/shoal/agent/assistant.cpp is the other side.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import struct
import sys
import weakref

from .. import _core

_AGENT_FD = 3
_HEADER = struct.Struct("<II")  # bytes, descriptors
_MOST_FDS = 16
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")


def run(modules: list[str]) -> list[int]:
    """Returns only in a fork, which then has a worker's arguments and variables, with its descriptors."""
    agent_pid, before = os.getppid(), dict(os.environb)
    del sys.argv[1:]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a preempted run may still restart a worker
    agent = socket.socket(fileno=_AGENT_FD)
    agent.set_inheritable(False)
    for module in modules:
        _preload(module)
    _disarm_finalizers()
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
    _take_variables(before, dict(word.split(b"=", 1) for word in words[count + 1 :]))
    _reseed()
    return fds[2:]


def _preload(module: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:
        from .._failures import traceback_of

        _give_up(traceback_of(error))
    if any(_target_of(fd).startswith(_GPU_DEVICES) for fd in os.listdir("/proc/self/fd")):
        _give_up(f"importing {module} starts CUDA, which no fork can use. Leave it out of preload=.")
    if _has_other_threads() and _keeps_threads_at_a_fork():
        _give_up(f"importing {module} starts a thread, which a fork would lack. Leave it out of preload=.")
    for stream in sys.stdout, sys.stderr:
        stream.flush()


def _disarm_finalizers() -> None:
    """Or the first worker to end would remove, say, a TemporaryDirectory that all of them share.

    Handlers in atexit stay: most, like those of logging and multiprocessing, tidy up their own process.
    """
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def _give_up(reason: str) -> None:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)  # without waiting for a thread that an import has started


def _target_of(fd: str) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{fd}")
    except OSError:
        return ""


def _has_other_threads() -> bool:
    return len(os.listdir("/proc/self/task")) > 1


def _keeps_threads_at_a_fork() -> bool:
    """OpenBLAS ends its own for one, and starts them again when they are needed."""
    import time

    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + 1  # a thread that was joined is listed for a moment more
    while _has_other_threads() and time.monotonic() < deadline:
        time.sleep(0.001)
    return _has_other_threads()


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


def _reseed() -> None:
    """Or every rank would draw the same numbers. Python's own generator does this by itself."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    with contextlib.suppress(KeyError, AttributeError):
        sys.modules["torch"].default_generator.seed()
