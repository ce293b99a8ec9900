"""Which host and GPUs each rank gets, and who holds which GPU."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal._errors import PlacementError
from shoal._util.words import first_few

from ..hosts.gpus import Gpus
from ..hosts.host import Host, on_each
from .role import Device, Role
from .spreading import counts_by_host

_HOSTS_SHOWN = 16
_GPUS_SHOWN = 64

Others = Mapping[Host, Mapping[str, Sequence[str]]]
"""By host and GPU: the meshes of other runs that have it, in words."""


class Slot(NamedTuple):
    host: Host
    gpus: tuple[str, ...] = ()
    cpus: int = 0  # if its engine reserved them
    visible: Gpus | None = None  # all the GPUs that its mesh may see there


class Colocation:
    """Meshes that are beside each other. What the engine granted goes back when the last has left."""

    def __init__(self) -> None:
        self.allocations: set[object] = set()
        self.releases: list[Callable[[], object]] = []
        self.workers: dict[int, Sequence[int]] = {}  # of each mesh, through its restarts
        self.revoked = ""  # why the engine no longer has it, if so
        self.is_shared = False

    def shares_with(self, other: Colocation) -> bool:
        return other is self or (self.is_shared and other.is_shared)


@dataclass(frozen=True, eq=False)
class GpuLease:
    mesh: str
    workers: Sequence[int]
    is_released: Callable[[], bool]  # its workers may still be exiting
    colocation: Colocation = field(default_factory=Colocation)


class GpuAllocator:
    def __init__(self) -> None:
        self._leases: dict[tuple[Host, str], list[GpuLease]] = {}
        self._others: Others = {}
        self._shares = False

    def knowing(self, others: Others, shares: bool = False) -> GpuAllocator:
        """A view in which other runs' GPUs are taken too or, if it `shares`, come last."""
        view = copy.copy(self)
        view._others, view._shares = others, shares
        return view

    def free(self, host: Host, gpus: Iterable[str]) -> list[str]:
        """Or about to be."""
        others = self._others.get(host, {})
        free = [gpu for gpu in gpus if all(one.is_released() for one in self._leases.get((host, gpu), ()))]
        if self._shares:
            return sorted(free, key=lambda gpu: len(others.get(gpu, ())))
        return [gpu for gpu in free if gpu not in others]

    def wait_for(self, slots: Sequence[Slot], lease: GpuLease) -> tuple[list[int], str]:
        """The workers that must be gone before these GPUs are used, and that in words."""
        others = [
            (gpu, other)
            for host, gpu in _gpus_of(slots)
            for other in self._leases.get((host, gpu), ())
            if not other.colocation.shares_with(lease.colocation)
            or (other is not lease and other.is_released())
        ]
        if kept := [(gpu, other) for gpu, other in others if not other.is_released()]:
            raise PlacementError(f"another mesh has taken the GPUs of '{lease.mesh}': {_in_words(kept)}")
        workers = {worker for other in {other for _, other in others} for worker in other.workers}
        return sorted(workers), f"for {_in_words(others)}, which is stopping" if others else ""

    def record(self, slots: Sequence[Slot], lease: GpuLease) -> None:
        lease.colocation.workers[id(lease.workers)] = lease.workers
        for key in _gpus_of(slots):
            stay = [one for one in self._leases.get(key, ()) if one is not lease and not one.is_released()]
            self._leases[key] = [*stay, lease]

    def vacate(self, slots: Sequence[Slot], staying: Sequence[Slot], lease: GpuLease) -> None:
        """Some of a mesh's workers have exited for good, so other meshes may have their GPUs."""
        for key in set(_gpus_of(slots)).difference(_gpus_of(staying)):
            self._leases[key] = [one for one in self._leases.get(key, ()) if one is not lease]

    def describe(self, host: Host) -> str:
        gpus = host.gpus()
        text = f"{host.name} has {len(gpus.names)}{gpus.source}"
        held = [(gpu, one) for gpu in gpus.names for one in self._leases.get((host, gpu), ())]
        named = [(gpu, f"'{lease.mesh}'") for gpu, lease in held if not lease.is_released()]
        if not self._shares:
            named += [(gpu, other) for gpu in gpus.names for other in self._others.get(host, {}).get(gpu, ())]
        if named:
            text += f", of which {len(self.free(host, gpus.names))} free: {held_in_words(named)}"
        return text


def place(mesh: str, role: Role, hosts: Sequence[Host], allocator: GpuAllocator) -> list[Slot]:
    hosts = sorted(hosts, key=lambda host: role.peers.get(host.name, 0))
    visible_on = on_each(hosts, lambda host: host.gpus()) if role.gpus else {}
    free = {host: allocator.free(host, visible.names) for host, visible in visible_on.items()}
    each = role.gpus if isinstance(role.gpus, int) else 0
    room = [len(free[host]) // each if each else role.size for host in hosts]
    cpus = [host.cpus() for host in hosts] if hosts[1:] else []
    if (counts := counts_by_host(role, room, cpus)) is None:
        asked = f"{role.size} x {each} GPUs" if each else f"{role.size} workers"
        if isinstance(role.hosts, int):
            asked += f" on {role.hosts} host{'s' * (role.hosts != 1)}"
        there = (
            _capacity(hosts, allocator)
            if each or not hosts
            else f"this run has only {', '.join(host.name for host in hosts)}"
        )
        raise PlacementError(f"mesh '{mesh}' needs {asked}, but {there}")
    by_host = list(zip(hosts, counts, strict=True))
    if each:
        return [
            slot
            for host, count in by_host
            for slot in _dealt(host, visible_on[host], free[host], each)[:count]
        ]
    slots = [Slot(host, visible=visible_on.get(host)) for host, count in by_host for _ in range(count)]
    return _listed(mesh, role.gpus, slots, free, allocator.describe) if isinstance(role.gpus, list) else slots


def place_again(
    mesh: str, slots: Sequence[Slot], lost: Host, spare: Sequence[Host], allocator: GpuAllocator
) -> list[Slot]:
    """Ranks that shared a GPU still do."""
    moving = [slot for slot in slots if slot.host is lost]
    needed = [gpu for _, gpu in _gpus_of(moving)]
    for host in spare:
        visible = host.gpus() if needed else None
        if len(free := allocator.free(host, visible.names if visible else ())) >= len(needed):
            instead = dict(zip(needed, free, strict=False))
            return [Slot(host, tuple(instead[gpu] for gpu in slot.gpus), visible=visible) for slot in moving]
    there = (
        f"it needs {len(needed)} GPUs, and {_capacity(spare, allocator)}"
        if spare
        else "the run has no other to spare"
    )
    raise PlacementError(f"mesh '{mesh}' needs a host in place of {lost.name}, which was lost, but {there}")


def place_beside(mesh: str, role: Role, neighbour: str, others: Sequence[Slot]) -> list[Slot]:
    """`others` are the neighbour's slots."""
    if role.gpus is None and role.size == len(others):
        return list(others)
    slots = [others[rank * len(others) // role.size]._replace(gpus=()) for rank in range(role.size)]
    shared = gpus_by_host(others)
    there = " and ".join(f"{len(some)} on {host.name}" for host, some in shared.items())
    there = f"'{neighbour}', which it is beside, has {there}"
    each = max(len(slot.gpus) for slot in others) if role.gpus is None else role.gpus
    if isinstance(each, list):
        slots = _listed(mesh, each, slots, shared, lambda _: there)
    elif each:
        visible_on = {slot.host: slot.visible for slot in others}
        slots = [slot for host, some in shared.items() for slot in _dealt(host, visible_on[host], some, each)]
        if len(slots) < role.size:
            raise PlacementError(f"mesh '{mesh}' needs {role.size} x {each} GPUs, but {there}")
        del slots[role.size :]
    cpus, counts = dict.fromkeys(shared, 0), Counter(slot.host for slot in slots)
    for slot in others:
        cpus[slot.host] += slot.cpus
    return [
        slot._replace(cpus=cpus[slot.host] and max(1, cpus[slot.host] // counts[slot.host])) for slot in slots
    ]


def gpus_by_host(slots: Sequence[Slot]) -> dict[Host, list[str]]:
    gpus: dict[Host, list[str]] = {slot.host: [] for slot in slots}
    for host, gpu in _gpus_of(slots):
        gpus[host].append(gpu)
    return gpus


def held_in_words(held: Iterable[tuple[str, str]]) -> str:
    """Of pairs of a GPU and who has it."""
    by_user: dict[str, list[str]] = {}
    for gpu, user in held:
        by_user.setdefault(user, []).append(gpu)
    return " and ".join(
        f"GPU {','.join(first_few(some, _GPUS_SHOWN))}, held by {user}" for user, some in by_user.items()
    )


def _capacity(hosts: Sequence[Host], allocator: GpuAllocator) -> str:
    more = [f"and there are {len(hosts) - _HOSTS_SHOWN} more hosts"] if hosts[_HOSTS_SHOWN:] else []
    return "\n  ".join([*map(allocator.describe, hosts[:_HOSTS_SHOWN]), *more]) or "this run has no host"


def _dealt(host: Host, visible: Gpus | None, gpus: Sequence[str], each: int) -> list[Slot]:
    starts = range(0, len(gpus) - each + 1, each)
    return [Slot(host, tuple(gpus[start : start + each]), visible=visible) for start in starts]


def _listed(
    mesh: str,
    by_rank: list[tuple[Device, ...]],
    slots: list[Slot],
    allowed: dict[Host, list[str]],
    there: Callable[[Host], str],
) -> list[Slot]:
    def name_of(slot: Slot, device: Device) -> str:
        by_position = dict(enumerate(slot.visible.names if slot.visible else ()))
        name = device if isinstance(device, str) else by_position.get(device, "")
        if name not in (some := allowed[slot.host]):
            which = f"GPU {device!r}" if isinstance(device, str) else f"the GPU at position {device}"
            listed = f". It may have: {', '.join(some)}" if some else ""
            raise PlacementError(f"mesh '{mesh}' needs {which}, but {there(slot.host)}{listed}")
        return name

    return [
        slot._replace(gpus=tuple(dict.fromkeys(name_of(slot, device) for device in devices)))
        for slot, devices in zip(slots, by_rank, strict=True)
    ]


def _gpus_of(slots: Iterable[Slot]) -> list[tuple[Host, str]]:
    return list(dict.fromkeys((slot.host, gpu) for slot in slots for gpu in slot.gpus))


def _in_words(held: Iterable[tuple[str, GpuLease]]) -> str:
    return held_in_words((gpu, f"'{lease.mesh}'") for gpu, lease in held)
