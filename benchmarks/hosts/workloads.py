"""The workloads and Shoal's targets."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.outcomes import Metric
from benchmarks.weights.models import NARROW, SMALL_TENSORS
from benchmarks.weights.workloads import Setup, Workload

SYSTEMS = ("shoal", "shoal-no-tls", "shoal-to-one", "ray", "tcp", "gloo")
VALUE_MIB = 64
MEGABITS = 200  # a second: so slow that two cores can fill nine such links


@dataclass(frozen=True)
class Contest(Workload):
    """Each rank has a host of its own, unless all are on one."""

    is_shaped: bool = False  # to `MEGABITS`
    is_on_one_host: bool = False
    encrypts_weights: bool = True


CONTESTS = {
    "call": Contest(
        [Metric("An empty call to another host", "µs")], rivals={"ray": 10, "shoal-no-tls": None}
    ),
    "value": Contest(
        [Metric(f"An argument of {VALUE_MIB} MiB, to another host", "ms")],
        rivals={"ray": None, "shoal-no-tls": None},
    ),
    "push": Contest(
        [Metric("GPT-2, to another host", "ms")], rivals={"shoal-no-tls": None, "tcp": None, "gloo": None}
    ),
    "push-plain": Contest(
        [Metric("GPT-2, to another host, with encrypt=False", "ms")],
        rivals={"tcp": 0.85, "gloo": 1},
        encrypts_weights=False,
    ),
    "broadcast": Contest(
        [Metric(f"24 MB to 8 hosts, at {MEGABITS} Mbit/s", "ms")],
        Setup(NARROW, targets=8, are_replicas=True),
        {"shoal-to-one": 1 / 1.25, "tcp": None, "gloo": 2},
        is_shaped=True,
    ),
    "reshard": Contest(
        [Metric(f"24 MB, 4 FSDP to 4 tensor-parallel hosts, at {MEGABITS} Mbit/s", "ms")],
        Setup(NARROW, sources=4, targets=4),
        {"tcp": 0.85, "gloo": 3},
        is_shaped=True,
    ),
    "small": Contest(
        [Metric("150 small tensors, to another host", "ms")],
        Setup(SMALL_TENSORS),
        {"shoal-no-tls": None, "tcp": None, "gloo": None},
    ),
    "small-local": Contest(
        [Metric("150 small tensors, on one host", "ms")],
        Setup(SMALL_TENSORS),
        {"gloo": None},
        is_on_one_host=True,
    ),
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
