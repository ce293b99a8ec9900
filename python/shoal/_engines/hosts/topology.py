"""Which NUMA node each of a host's GPUs and CPUs is on."""

import contextlib
import functools
import os
from collections.abc import Mapping, Set
from typing import NamedTuple

from shoal._util.ranges import numbers_in

from .gpus import amd_gpus

_NO_NODE = -1  # as sysfs has it


class Topology(NamedTuple):
    cpus: Mapping[int, frozenset[int]] = {}  # of each node that has any that workers may use
    nodes: tuple[int, ...] = ()  # of the GPUs, in the order of their PCI addresses
    named: Mapping[str, int] = {}  # the same by UUID, with MIG devices
    is_uniform: bool = True  # CUDA puts the fastest first, so otherwise its order may be another

    def node_of(self, gpu: str, is_pci_order: bool) -> int:
        """Of a mask's entry."""
        if gpu.isdecimal():
            is_known = (self.is_uniform or is_pci_order) and int(gpu) < len(self.nodes)
            return self.nodes[int(gpu)] if is_known else _NO_NODE
        if gpu.startswith("MIG-GPU-"):  # an older driver's, which begins with that of the whole GPU
            gpu = gpu.removeprefix("MIG-").partition("/")[0]
        return next((node for uuid, node in self.named.items() if uuid.startswith(gpu)), _NO_NODE)


def topology_of(allowed: Set[int], root: str = "") -> Topology:
    """Empty if the CPUs that are `allowed` leave no choice of node. `root` stands for "/"."""
    cpus = {}
    with contextlib.suppress(OSError):  # a kernel without NUMA has no such folder
        for node in numbers_in(_read(f"{root}/sys/devices/system/node/online")):
            if some := numbers_in(_read(f"{root}/sys/devices/system/node/node{node}/cpulist")) & allowed:
                cpus[node] = some
    return _gpus(root)._replace(cpus=cpus) if len(cpus) > 1 else Topology()


@functools.cache
def _gpus(root: str) -> Topology:
    from . import nvml

    nodes, named, kinds = [], dict[str, int](), set()
    for device in nvml.devices():
        nodes.append(node := _node_in(f"{root}/sys/bus/pci/devices/{device.pci_address()}"))
        parts = [part.uuid for part in device.mig_devices()]
        named |= dict.fromkeys([device.uuid, *parts], node)
        kinds.add(device.uuid if parts else device.model())  # CUDA counts a divided GPU in its own way
    nodes = nodes or [
        _node_in(f"{root}/sys/class/drm/{os.path.basename(one)}/device") for one in amd_gpus(root)
    ]
    return Topology({}, tuple(nodes), named, len(kinds) < 2)


def _node_in(device: str) -> int:
    try:
        return int(_read(f"{device}/numa_node"))
    except (OSError, ValueError):
        return _NO_NODE


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()
