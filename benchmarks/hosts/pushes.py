"""The weight suite's pushes, with the source on the driver's host and the target on another."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

import plain_engine
import torch

import shoal
from benchmarks.actor import Probe
from benchmarks.hosts.interface import counters
from benchmarks.outcomes import Outcome
from benchmarks.weights.rounds import time_pushes
from benchmarks.weights.stores import Store, flat_like
from benchmarks.weights.systems import Link, Variants, gloo, shoal_channel
from benchmarks.weights.workloads import Setup


class ShoalLink(shoal_channel.Link):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.bytes_moved = setup, []
        self._cluster = plain_engine.start(with_driver=True)
        places = self._cluster.spawn(Probe, 2, hosts=2)()
        self._source, self._target = (
            self._cluster.spawn(shoal_channel.Rank, beside=places[host])(setup, host == 0) for host in (0, 1)
        )


class GlooLink(gloo.Link):
    actor: Any = gloo.Rank

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._cluster = plain_engine.start(with_driver=True)
        self._mesh = self._cluster.spawn(self.actor, 2, hosts=2)(setup)


class Streamer(Store):
    """Its tensors lie end to end in one buffer, so that nothing but the kernel copies them."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, shoal.context().rank == 0)
        self._flat = flat_like(self.tensors)
        self._flat.pack(self.tensors)
        self.tensors = dict(zip(self.tensors, self._flat.views, strict=True))
        self._whole = _bytes_of(self._flat.buffer)
        self._parts = [_bytes_of(view) for view in self._flat.views]
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if self.is_source:
            self._listener = socket.create_server(self._address)

    def connect(self) -> None:
        self._peer = self._listener.accept()[0] if self.is_source else socket.create_connection(self._address)
        self._peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def stream(self, is_whole: bool, flags: int) -> None:
        for part in [self._whole] if is_whole else self._parts:
            if self.is_source:
                self._peer.sendall(part)
                continue
            while part:
                if not (count := self._peer.recv_into(part, 0, flags)):
                    raise EOFError
                part = part[count:]


class TcpLink(GlooLink):
    """One connection, which stays open and warm. As for gloo, Shoal only starts the ranks and calls them."""

    actor = Streamer

    def variants(self) -> Variants:
        self._mesh.ready().all(Streamer.connect)().result()
        stream = self._mesh.all(Streamer.stream)
        ways = {
            "one buffer": (True, 0),
            "one buffer, MSG_WAITALL": (True, socket.MSG_WAITALL),
            "per tensor": (False, 0),
        }
        return {name: lambda way=way: stream(*way).result() for name, way in ways.items()}

    def change(self, step: int) -> None:
        self._mesh.all("change")(step).result()

    def check(self) -> None:
        self._mesh[1].all("check")().result()


class Counted:
    """A link whose check also finds that all the bytes went through this host's interface."""

    def __init__(self, link: Link, nbytes: int) -> None:
        self._link, self._nbytes = link, nbytes
        self.variants, self.close = link.variants, link.close

    def change(self, step: int) -> None:
        self._link.change(step)
        self._before = counters().bytes_sent

    def check(self) -> None:
        if (sent := counters().bytes_sent - self._before) < self._nbytes:
            raise ValueError(f"only {sent:,} of {self._nbytes:,} bytes took TCP")
        self._link.check()


LINKS: dict[str, Callable[[Setup], Link]] = {"shoal": ShoalLink, "tcp": TcpLink, "gloo": GlooLink}


def measure(system: str) -> Outcome:
    setup = Setup()
    with contextlib.closing(Counted(LINKS[system](setup), setup.model.nbytes)) as link:
        return time_pushes(link)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return memoryview(tensor.view(-1).view(torch.uint8).numpy())
