"""What is measured of a queue. One worker puts items while another takes and reads them."""

import contextlib
import os
import socket
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.outcomes import Outcome
from benchmarks.serving.workloads import ITEM_BYTES
from benchmarks.timing import briefly

GROUP = 16  # items in a take, and in a put where they come in groups

Item = dict[str, Any]


@dataclass(frozen=True)
class Load:
    """One round's items. Each has its number and a reward, and with a `size`, that many bytes of tokens."""

    count: int
    size: int = 0
    is_grouped: bool = False  # a whole group is ready at once, and may be put in one step

    def items(self) -> Iterator[Item]:
        tokens = np.ones(self.size // 8, np.int64)
        for number in range(self.count):
            # A view for each, since a group's pickle would hold one array once.
            yield {"number": number, "reward": 0.5} | ({"tokens": tokens.view()} if self.size else {})

    def groups(self) -> Iterator[list[Item]]:
        return map(list, zip(*[self.items()] * (GROUP if self.is_grouped else 1), strict=True))

    def checksum(self) -> int:
        return sum(range(self.count)) + self.count * (self.size // 8)


Ways = Mapping[str, Callable[[Load], int]]  # to pass a load through the queue; gives the taker's checksum


def checksum(taken: list[Item]) -> int:
    return sum(item["number"] + (int(item["tokens"].sum()) if "tokens" in item else 0) for item in taken)


def _seconds_to_pass(way: Callable[[Load], int], load: Load) -> float:
    began = perf_counter()
    total = way(load)
    seconds = perf_counter() - began
    if total != load.checksum():
        raise ValueError(f"the taker's checksum is {total}, not {load.checksum()}")
    return seconds


def items(ways: Ways) -> Outcome:
    values, fastest = [], []
    for count, size in (256, 0), (64, 1 << 20):
        for is_grouped in False, True:
            load = Load(count, size, is_grouped)
            best, seconds = briefly({name: partial(_seconds_to_pass, ways[name], load) for name in ways})
            values.append(seconds / count * 1e6)
            fastest.append(best)
    return Outcome("ok", values=values, variant="; ".join(fastest) if len(ways) > 1 else "")


def drivers_traffic(ways: Ways) -> Outcome:
    (way,), rounds, values = ways.values(), 4, []
    for size in ITEM_BYTES:
        _seconds_to_pass(way, load := Load(64, size))
        before = _bytes_on_own_sockets()
        for _ in range(rounds):
            _seconds_to_pass(way, load)
        values.append((_bytes_on_own_sockets() - before) / rounds / load.count)
    return Outcome("ok", values=[*values, max(values) / values[0]])


def _bytes_on_own_sockets() -> int:
    """Sent and received by this process over TCP, as the kernel counts them."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy,
        ):
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += sum(struct.unpack_from("QQ", info, 120))  # tcpi_bytes_acked and tcpi_bytes_received
    return total
