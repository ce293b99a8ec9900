"""The workloads and Shoal's targets."""

from typing import NamedTuple

from benchmarks.outcomes import Metric
from benchmarks.weights.workloads import Workload

SYSTEMS = ("shoal", "ray", "tcp", "gloo")

CONTESTS = {
    "call": Workload([Metric("An empty call to another host", "µs")], rivals={"ray": 8}),
    "push": Workload([Metric("GPT-2, to another host", "ms")], rivals={"tcp": 0.85, "gloo": 1}),
}


class Size(NamedTuple):
    hosts: int
    each: int  # ranks on each of them

    @property
    def ranks(self) -> int:
        return self.hosts * self.each


# More ranks on 4 hosts, then 64 ranks on more hosts, then both.
SIZES = {
    f"{hosts}x{each}": Size(hosts, each)
    for hosts, each in [(4, 1), (4, 4), (4, 16), (8, 8), (16, 4), (32, 2), (32, 8)]
}
FORETOLD = Size(512, 8)

PER_CALL = [
    Metric("Driver's CPU", "µs"),
    Metric("Its agent's CPU", "µs"),
    Metric("Its host sends", "bytes"),
    Metric("Its host receives", "bytes"),
]
OF_A_SIZE = [
    *PER_CALL,
    Metric("Call", "µs"),
    Metric("Start", "s"),
    Metric("Stop", "s"),
    Metric("Memory", "MiB"),
]
