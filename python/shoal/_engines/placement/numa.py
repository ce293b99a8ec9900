"""Which CPUs a worker with GPUs runs on. docs/gpus.md gives the rules."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal._util.ranges import ranges_of

from ..hosts.topology import Topology

_SWITCH = "SHOAL_NUMA"
# They may name CPUs of another node.
_OWN_BINDINGS = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES")
# A worker that has not said how many threads it wants is not short of CPUs with this many.
_PLENTY = 8


class Binding(NamedTuple):
    text: str  # as `_util/affinity.py` reads it
    share: int  # of those CPUs, beside its mesh's other workers on them


def binding_of(
    topology: Topology,
    gpus: Sequence[str],
    neighbours: Sequence[Sequence[str]],
    variables: Mapping[str, str | None],
    share: int,
    threads: int | None,
) -> Binding | None:
    """`neighbours` has the GPUs of each of its mesh's workers there, and `share` is its part of the host."""
    if not gpus or not _is_wanted(variables):
        return None
    is_pci_order = variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"

    def nodes_of(some: Sequence[str]) -> set[int]:
        return {topology.node_of(gpu, is_pci_order) for gpu in some}

    if not (nodes := nodes_of(gpus)) < topology.cpus.keys():
        return None
    workers = Counter(node for some in neighbours for node in nodes_of(some))
    there = min(share, int(sum(len(topology.cpus[node]) / workers[node] for node in nodes)))
    if there < (min(threads, share) if threads else min(share / 2, _PLENTY)):
        return None
    cpus = (cpu for node in nodes for cpu in topology.cpus[node])
    return Binding(":".join(",".join(ranges_of(numbers)) for numbers in (nodes, cpus)), there)


def _is_wanted(variables: Mapping[str, str | None]) -> bool:
    if (switch := variables.get(_SWITCH) or "1") not in ("0", "1"):
        raise ValueError(f"{_SWITCH} must be 0 or 1, not {switch!r}")
    return switch == "1" and not any(map(variables.get, _OWN_BINDINGS))
