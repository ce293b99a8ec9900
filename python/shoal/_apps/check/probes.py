"""What runs on each host, by way of `Host.run`."""

import contextlib
import importlib.metadata
import os
import platform
import resource
import socket
import threading
import time
from typing import NamedTuple

from shoal import _core
from shoal._engines.hosts.host import ThisHost
from shoal._errors import PlacementError, Unreachable
from shoal._net import handshake
from shoal._net.run_network import RunNetwork
from shoal._util import timeouts
from shoal._version import __version__

_PIECE = 2**20

_sources: dict[ThisHost, handshake.Listener] = {}


class HostInfo(NamedTuple):
    name: str
    address: str
    python: str
    shoal: str
    torch: str | None
    cpus: int
    gpus: int
    gpu_trouble: str
    open_files: int  # the hard limit, up to which Shoal raises its own
    processes: int | None  # how many more, threads included, if there is a limit
    shared_memory: int  # free bytes in /dev/shm


def host_info(host: ThisHost) -> HostInfo:
    torch, gpus, gpu_trouble, shared_memory = None, 0, "", 0
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        torch = importlib.metadata.version("torch")
    try:
        gpus = len(host.gpus().names)
    except PlacementError as error:
        gpu_trouble = str(error)
    with contextlib.suppress(OSError):
        space = os.statvfs("/dev/shm")
        shared_memory = space.f_bavail * space.f_frsize
    _, most_processes = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (most_processes, most_processes))  # as a spawn would
    room = _core.room_for_threads(os.getpid())
    return HostInfo(
        name=host.name,
        address=host.listen_address[0],
        python=platform.python_version(),
        shoal=__version__,
        torch=torch,
        cpus=host.facts().cpus,
        gpus=gpus,
        gpu_trouble=gpu_trouble,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        processes=room[0] if room else None,
        shared_memory=shared_memory,
    )


def open_source(host: ThisHost) -> tuple[str, int]:
    """A listener at which the run's other hosts get an endless stream."""

    def admit(_: str, peer: socket.socket) -> None:
        threading.Thread(target=_stream, args=(peer,), daemon=True).start()

    address = host.listen_address[0]
    _sources[host] = handshake.Listener([address], _secret(host), admit)
    return address, _sources[host].ports[address]


def close_source(host: ThisHost) -> None:
    _sources.pop(host).close()


def receive(host: ThisHost, source: tuple[str, int]) -> float:
    """Bytes a second. The receiver holds the clock, since a sender would count what is only queued."""
    piece, total = bytearray(_PIECE), 0
    with handshake.dial(*source, _secret(host), "stream") as peer:
        peer.settimeout(timeouts.CHECK_SILENCE)
        began = time.monotonic()
        while not total or time.monotonic() - began < timeouts.CHECK_STREAM:
            try:
                count = peer.recv_into(piece)
            except TimeoutError:
                raise Unreachable(
                    f"they connect, but then nothing came for {timeouts.CHECK_SILENCE:g} s. "
                    "Look for an MTU that is too large for the network"
                ) from None
            if not count:
                raise Unreachable("the connection was closed")
            total += count
        return total / (time.monotonic() - began)


def _stream(peer: socket.socket) -> None:
    piece = os.urandom(_PIECE)  # which no tunnel can compress
    with peer, contextlib.suppress(OSError):
        peer.settimeout(2 * timeouts.CHECK_SILENCE)
        while True:
            peer.sendall(piece, socket.MSG_NOSIGNAL)


def _secret(host: ThisHost) -> bytes:
    network = RunNetwork.of(host.facts().folder)
    assert network
    return network.secret
