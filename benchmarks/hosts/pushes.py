"""The weight suite's pushes, with the first source on the driver's host and each other rank on its own."""

import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import replace

import plain_engine
import torch

import shoal
from benchmarks.actor import Probe
from benchmarks.hosts.interface import counters
from benchmarks.hosts.workloads import Contest
from benchmarks.outcomes import Outcome
from benchmarks.weights.rounds import time_pushes, time_slow_pushes
from benchmarks.weights.stores import Store, flat_like
from benchmarks.weights.systems import Link, Variants, gloo, shoal_channel
from benchmarks.weights.workloads import Setup

BUCKETS_KIB = 256, 1024, 4096


class ShoalLink(shoal_channel.Link):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.bytes_moved = setup, []
        self._cluster = plain_engine.start(with_driver=True)
        hosts = setup.sources + setup.targets
        places = self._cluster.spawn(Probe, hosts, hosts=hosts)()
        self._source, self._target = (
            self._cluster.spawn(shoal_channel.Rank, len(some), beside=some)(setup, is_source)
            for some, is_source in [(places[: setup.sources], True), (places[setup.sources :], False)]
        )


class GlooLink(gloo.Link):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._cluster = plain_engine.start(with_driver=True)
        hosts = setup.sources + setup.targets
        self._mesh = self._cluster.spawn(gloo.Rank, hosts, hosts=hosts)(setup)

    def variants(self) -> Variants:
        """Where hosts pass bytes on, buckets let them do so while more arrive."""
        sizes = BUCKETS_KIB if self._setup.are_replicas else ()
        return super().variants() | {
            f"buckets of {size} KiB": self._caller(gloo.Rank.in_buckets, size * 1024) for size in sizes
        }


class Streamer(Store):
    """Both ends have the first target's tensors, end to end in one buffer, so that only the kernel copies."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, is_source=False)
        if shoal.context().rank == 0:
            self.is_source, self.tensors = True, self._expected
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


class TcpLink:
    """One connection, which stays open and warm. As for gloo, Shoal only starts the ranks and calls them."""

    def __init__(self, setup: Setup) -> None:
        cluster = plain_engine.start(with_driver=True)
        self._mesh, self.close = cluster.spawn(Streamer, 2, hosts=2)(setup), cluster.stop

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
    """A link whose check also finds that a source's share of the bytes went through this host's interface."""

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


LINKS: dict[str, Callable[[Setup], Link]] = {
    "shoal": ShoalLink,
    "shoal-no-tls": ShoalLink,
    "shoal-to-one": lambda setup: ShoalLink(replace(setup, targets=1)),
    "tcp": TcpLink,
    "gloo": GlooLink,
}
LINKS_ON_ONE_HOST: dict[str, Callable[[Setup], Link]] = {"shoal": shoal_channel.Link, "gloo": gloo.Link}


def measure(system: str, contest: Contest) -> Outcome:
    setup = contest.setup
    if contest.is_on_one_host:
        link = LINKS_ON_ONE_HOST[system](setup)
    else:
        link = Counted(LINKS[system](setup), setup.model.nbytes // setup.sources)
    with contextlib.closing(link):
        return time_slow_pushes(link) if contest.is_shaped else time_pushes(link)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return memoryview(tensor.view(-1).view(torch.uint8).numpy())
