"""Which host and GPUs each rank gets, and who holds which GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._errors import PlacementError
from .host import Host
from .role import Device, Role


class Seat(NamedTuple):
    host: Host
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Holder:
    mesh: str
    workers: Sequence[int]
    has_let_go: Callable[[], bool]  # its workers may still be exiting
    company: object = field(default_factory=object)  # the same for meshes that are beside each other


class Ledger:
    def __init__(self) -> None:
        self._holders: dict[tuple[Host, str], list[Holder]] = {}

    def free(self, host: Host, gpus: Iterable[str]) -> list[str]:
        """Or about to be."""
        return [gpu for gpu in gpus if all(one.has_let_go() for one in self._holders.get((host, gpu), ()))]

    def wait_for(self, seats: Sequence[Seat], heir: Holder) -> tuple[list[int], str]:
        """The workers that must be gone before these GPUs are used, and that in words."""
        others = [
            (gpu, holder)
            for host, gpu in _gpus_of(seats)
            for holder in self._holders.get((host, gpu), ())
            if holder.company is not heir.company or (holder is not heir and holder.has_let_go())
        ]
        if kept := [(gpu, holder) for gpu, holder in others if not holder.has_let_go()]:
            raise PlacementError(f"another mesh has taken the GPUs of '{heir.mesh}': {_in_words(kept)}")
        workers = {worker for _, holder in others for worker in holder.workers}
        return sorted(workers), f"for {_in_words(others)}, which is stopping" if others else ""

    def record(self, seats: Sequence[Seat], holder: Holder) -> None:
        for key in _gpus_of(seats):
            stay = [one for one in self._holders.get(key, ()) if one is not holder and not one.has_let_go()]
            self._holders[key] = [*stay, holder]

    def describe(self, host: Host) -> str:
        gpus = host.gpus()
        text = f"{host.name} has {len(gpus.names)}{gpus.source}"
        held = [(gpu, one) for gpu in gpus.names for one in self._holders.get((host, gpu), ())]
        if held := [(gpu, holder) for gpu, holder in held if not holder.has_let_go()]:
            text += f", of which {len(self.free(host, gpus.names))} free: {_in_words(held)}"
        return text


def place(mesh: str, role: Role, host: Host, ledger: Ledger) -> list[Seat]:
    if not role.gpus:
        return [Seat(host)] * role.size
    free = ledger.free(host, host.gpus().names)
    if isinstance(role.gpus, list):
        return _listed(mesh, role.gpus, [host] * role.size, {host: free}, lambda: ledger.describe(host))
    if len(free) < role.size * role.gpus:
        raise PlacementError(
            f"mesh '{mesh}' needs {role.size} x {role.gpus} GPUs, but {ledger.describe(host)}"
        )
    return _dealt(host, free, role.gpus)[: role.size]


def place_beside(mesh: str, role: Role, others: Sequence[Seat]) -> list[Seat]:
    """`others` are the seats of `role.beside`."""
    assert role.beside is not None
    if role.gpus is None and role.size == len(others):
        return list(others)
    hosts = [others[rank * len(others) // role.size].host for rank in range(role.size)]
    each = max(len(seat.gpus) for seat in others) if role.gpus is None else role.gpus
    if not each:
        return list(map(Seat, hosts))
    pools: dict[Host, list[str]] = {seat.host: [] for seat in others}
    for host, gpu in _gpus_of(others):
        pools[host].append(gpu)
    there = " and ".join(f"{len(pool)} on {host.name}" for host, pool in pools.items())
    there = f"'{role.beside.name}', which it is beside, has {there}"
    if isinstance(each, list):
        return _listed(mesh, each, hosts, pools, lambda: there)
    seats = [seat for host, pool in pools.items() for seat in _dealt(host, pool, each)]
    if len(seats) < role.size:
        raise PlacementError(f"mesh '{mesh}' needs {role.size} x {each} GPUs, but {there}")
    return seats[: role.size]


def _dealt(host: Host, gpus: Sequence[str], each: int) -> list[Seat]:
    return [Seat(host, tuple(gpus[start : start + each])) for start in range(0, len(gpus) - each + 1, each)]


def _listed(
    mesh: str,
    by_rank: list[tuple[Device, ...]],
    hosts: list[Host],
    allowed: dict[Host, list[str]],
    there: Callable[[], str],
) -> list[Seat]:
    names = {host: host.gpus().names for host in allowed}

    def name_of(host: Host, device: Device) -> str:
        name = device if isinstance(device, str) else dict(enumerate(names[host])).get(device, "")
        if name not in allowed[host]:
            which = f"GPU {device!r}" if isinstance(device, str) else f"the GPU at position {device}"
            listed = f". It may have: {', '.join(allowed[host])}" if allowed[host] else ""
            raise PlacementError(f"mesh '{mesh}' needs {which}, but {there()}{listed}")
        return name

    return [
        Seat(host, tuple(dict.fromkeys(name_of(host, device) for device in devices)))
        for host, devices in zip(hosts, by_rank, strict=True)
    ]


def _gpus_of(seats: Iterable[Seat]) -> list[tuple[Host, str]]:
    return list(dict.fromkeys((seat.host, gpu) for seat in seats for gpu in seat.gpus))


def _in_words(held: Iterable[tuple[str, Holder]]) -> str:
    by_mesh: dict[str, list[str]] = {}
    for gpu, holder in held:
        by_mesh.setdefault(holder.mesh, []).append(gpu)
    return " and ".join(f"GPU {','.join(some)}, held by '{mesh}'" for mesh, some in by_mesh.items())
