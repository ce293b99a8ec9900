"""Grants each mesh what Ray has reserved for it."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal import _core
from shoal._errors import PlacementError
from shoal._util.words import first_few, indented

from ..engine import Engine, Grant
from ..hosts.host import Host
from ..hosts.registry import HostRegistry
from ..placement.role import Role
from ..placement.slots import GpuAllocator, Slot
from . import bundles, connection, groups, on_node, revocation
from .groups import BundleShare
from .hosts import NodeHosts, answers
from .nodes import Amounts, Demand, Node, in_words, less, living_nodes

_HOSTS_SHOWN = 16


@dataclass(eq=False)
class _Reservation:
    demand: Demand
    shares: list[BundleShare]
    own_group: Any = None  # which goes with it
    bundle_actors: list[Any] = field(default_factory=list)  # actors in the user's group
    released: threading.Event = field(default_factory=threading.Event)


class RayEngine(Engine):
    def __init__(self, registry: HostRegistry) -> None:
        super().__init__(registry)
        self._hosts = NodeHosts(registry)
        self._reservations: list[_Reservation] = []
        connection.join()

    def describe(self) -> str:
        count = len(living_nodes())
        return f"Ray at {ray.get_runtime_context().gcs_address}, with {count} node{'s' * (count != 1)}"

    def grant(self, mesh: str, role: Role, allocator: GpuAllocator) -> Grant:
        connection.require()
        if "bundles" in role.ray:
            return bundles.grant(mesh, role.ray["bundles"], role, self._hosts, self.registry.join_timeout)
        return self._granted(self._reserve(_demand_of(mesh, role), avoid=()), role)

    def replace(
        self, mesh: str, role: Role, slots: Sequence[Slot], lost: Host, allocator: GpuAllocator
    ) -> Grant:
        connection.require()
        if "bundles" in role.ray:
            moving = [one for one, slot in zip(role.ray["bundles"], slots, strict=True) if slot.host is lost]
            return bundles.grant(mesh, moving, role, self._hosts, self.registry.join_timeout)
        if isinstance(role.gpus, list):  # such a mesh is on one host
            return self.grant(mesh, role, allocator)
        role = role._replace(shape={"rank": sum(slot.host is lost for slot in slots)}, hosts=1)
        demand = _demand_of(mesh, role)
        earlier = [one for one in self._reservations if one.demand.mesh == mesh]
        # Two parts on one host would not be contiguous.
        avoid = [share.node.id for one in earlier for share in one.shares]
        return self._granted(self._moved(demand, earlier, avoid) or self._reserve(demand, avoid), role)

    def all_hosts(self) -> list[Host]:
        connection.require()
        self._hosts.open(nodes := self._nodes({}, ()))
        return [self._hosts[node] for node in nodes]

    def close(self) -> None:
        try:
            for reservation in list(self._reservations):
                self._release(reservation)
            self._hosts.close()
        finally:
            connection.leave()

    def _nodes(self, labels: Mapping[str, str], avoid: Sequence[str]) -> list[Node]:
        usable = (node for node in living_nodes() if node.id not in avoid and not self._hosts.is_lost(node))
        return [node for node in usable if node.matches(labels)]

    def _reserve(self, demand: Demand, avoid: Sequence[str]) -> _Reservation:
        if (group := demand.role.ray.get("placement_group")) is not None:
            return _Reservation(demand, self._within(group, demand, avoid))
        timeout = self.registry.join_timeout
        deadline, has_spoken = time.monotonic() + timeout, False
        while not (shares := groups.reserve_now(demand, room := self._room(demand, avoid), timeout)):
            is_busy = groups.counts_on(demand, room) is not None
            if not is_busy and not any(node.is_autoscaled for node in living_nodes()):
                raise PlacementError(f"{demand}, but Ray's cluster has:{self._capacity(demand)}")
            hope = "others to free theirs" if is_busy else "the cluster to grow"
            if not has_spoken:
                _core.report(f"{demand}. Waiting up to {timeout:g} s (join_timeout) for {hope}.")
                has_spoken = True
            if shares := groups.queue_for(
                demand, room, functools.partial(self._waits, demand, avoid, room, deadline)
            ):
                break
            if time.monotonic() >= deadline:
                raise PlacementError(
                    f"{demand}, and waited {timeout:g} s (join_timeout) for {hope}. "
                    f"Ray's cluster has:{self._capacity(demand)}"
                )
        return _Reservation(demand, shares, shares[0].group)

    def _waits(self, demand: Demand, avoid: Sequence[str], room: dict[Node, int], deadline: float) -> bool:
        """Until a node comes or goes."""
        return time.monotonic() < deadline and self._room(demand, avoid) == room

    def _room(self, demand: Demand, avoid: Sequence[str]) -> dict[Node, int]:
        """Leaves out a node with no CPUs, which is how a head is kept free of work."""
        return {
            node: demand.room_in(less(node.resources, self._taken(node)))
            for node in self._nodes(demand.labels, avoid)
            if node.resources.get("CPU")
        }

    def _within(self, group: Any, demand: Demand, avoid: Sequence[str]) -> list[BundleShare]:
        if not isinstance(group, PlacementGroup):
            raise TypeError(f"placement_group is one of Ray's, not a {type(group).__name__}")
        deadline, has_spoken = time.monotonic() + self.registry.join_timeout, False
        while (state := groups.state_of(group)) != "REMOVED":
            nodes = self._nodes(demand.labels, avoid)
            taken = functools.partial(self._taken, group=group)
            if state != "PENDING" and (shares := groups.shares_within(demand, group, nodes, taken)):
                return shares
            bundles = groups.bundles_of(group, living_nodes())
            if state == "CREATED" and not any(self._hosts.is_lost(node) for _, node, _ in bundles):
                lines = [
                    f"bundle {bundle} on {self._hosts.name_of(node)}: "
                    + in_words(less(has, taken(node, bundle)))
                    for bundle, node, has in bundles
                ]
                left = indented(first_few(lines, _HOSTS_SHOWN))
                raise PlacementError(f"{demand}, but its placement group has left:{left}")
            if time.monotonic() >= deadline:
                raise PlacementError(f"{demand}, but Ray has not placed its placement group (join_timeout).")
            if not has_spoken and time.monotonic() >= deadline - self.registry.join_timeout + 1:
                _core.report(f"{demand}. Waiting for Ray to place its placement group.")
                has_spoken = True
            time.sleep(0.1)
        raise PlacementError(f"{demand}, but its placement group was removed")

    def _moved(
        self, demand: Demand, earlier: list[_Reservation], avoid: Sequence[str]
    ) -> _Reservation | None:
        """Ray places a lost node's bundles again by itself, unless they name the node."""
        for group in (one.own_group for one in earlier if one.own_group):
            taken = functools.partial(self._taken, group=group)
            if demand.each and (
                shares := groups.shares_within(demand, group, self._nodes(demand.labels, avoid), taken)
            ):
                return _Reservation(demand, shares)
        return None

    def _taken(self, node: Node, bundle: int | None = None, group: Any = None) -> Amounts:
        """By this run's meshes: of the node, or of one bundle there."""
        taken: Counter[str] = Counter()
        for reservation in list(self._reservations):
            for share in reservation.shares:
                if share.node == node and (group is None or (share.group, share.bundle) == (group, bundle)):
                    taken.update(reservation.demand.times(share.workers))
        return taken

    def _capacity(self, demand: Demand) -> str:
        lines = []
        for node in living_nodes():
            text = in_words({name: node.resources.get(name, 0) for name in {"CPU": 0, **demand.each}})
            for one in self._reservations:
                workers = sum(share.workers for share in one.shares if share.node == node)
                if workers and one.demand.each.keys() & demand.each.keys():
                    text += f", {in_words(one.demand.times(workers))} held by '{one.demand.mesh}'"
            if not node.matches(demand.labels):
                text += f", but its labels are { {key: node.labels.get(key) for key in demand.labels} }"
            lines.append(f"{self._hosts.name_of(node)}: {text}{', but is lost' * self._hosts.is_lost(node)}")
        return indented(first_few(lines, _HOSTS_SHOWN))

    def _granted(self, reservation: _Reservation, role: Role) -> Grant:
        self._reservations.append(reservation)
        watch = functools.partial(revocation.watch, [reservation.shares[0].group], reservation.released)
        try:
            slots, release = self._slots(reservation, role), functools.partial(self._release, reservation)
            return Grant(slots, release, watch if reservation.demand.each else None)
        except BaseException:
            self._release(reservation)
            raise

    def _slots(self, reservation: _Reservation, role: Role) -> list[Slot]:
        questions = [
            (one.node, asked) for one in reservation.shares if (asked := _ask_for_gpus(reservation, one))
        ]
        nodes = sorted({share.node for share in reservation.shares}, key=Node.order)
        self._hosts.open(nodes)
        purpose = f"hand over the resources of mesh '{reservation.demand.mesh}'"
        granted = list(zip(questions, answers(questions, purpose, self.registry.join_timeout), strict=True))
        slots = []
        for node in nodes:
            names = [name for (where, _), some in granted if where == node for name in some]
            visible = self._hosts.gpus(node, names) if role.gpus else None
            workers = sum(share.workers for share in reservation.shares if share.node == node)
            if isinstance(role.gpus, list):
                positions: list[Any] = role.gpus
            else:
                each = role.gpus or 0
                positions = [range(place * each, (place + 1) * each) for place in range(workers)]
            cpus = max(1, int(_cpus_of(role) or self._hosts.cpus(node) / len(positions)))
            for some in positions:
                gpus = tuple(dict.fromkeys(visible.names[place] for place in some)) if visible else ()
                slots.append(Slot(self._hosts[node], gpus, cpus, visible))
        return slots

    def _release(self, reservation: _Reservation) -> None:
        if reservation not in self._reservations:
            return
        self._reservations.remove(reservation)
        reservation.released.set()
        if ray.is_initialized():
            for actor in reservation.bundle_actors:
                ray.kill(actor)
        if reservation.own_group:
            groups.remove(reservation.own_group)


def _ask_for_gpus(reservation: _Reservation, share: BundleShare) -> Any:
    """Asks which GPUs the share has. In the user's group, an actor must stay to keep others out of it."""
    amounts = reservation.demand.times(share.workers)
    is_users = reservation.demand.role.ray.get("placement_group") is not None
    if not (amounts if is_users else "GPU" in amounts):
        return None
    options = {
        "num_cpus": amounts.pop("CPU", 0),
        "num_gpus": amounts.pop("GPU", 0),
        "memory": amounts.pop("memory", None),
        "resources": amounts,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(share.group, share.bundle),
    }
    if not is_users:
        return ray.remote(max_calls=0)(on_node.granted_gpus).options(**options).remote()
    reservation.bundle_actors.append(ray.remote(on_node.BundleActor).options(**options).remote())
    return reservation.bundle_actors[-1].gpus.remote()


def _cpus_of(role: Role) -> float:
    return float(role.ray.get("resources", {}).get("CPU", role.threads or 0))


def _demand_of(mesh: str, role: Role) -> Demand:
    each = {**role.ray.get("resources", {}), "CPU": _cpus_of(role)}
    if "GPU" in each:
        raise ValueError("give a worker's GPUs as gpus=, and not among Ray's resources")
    if isinstance(role.gpus, list):
        listed = [device for devices in role.gpus for device in devices]
        positions = [device for device in listed if isinstance(device, int)]
        if len(positions) < len(listed) or role.hosts not in (None, 1):
            raise PlacementError(
                f"mesh '{mesh}' lists its GPUs, but Ray chooses them. "
                "Give a number for each worker, or list positions among those that Ray grants on one host."
            )
        # It is reserved as one large worker.
        each = {name: amount * role.size for name, amount in each.items()} | {
            "GPU": max(positions, default=-1) + 1
        }
        role = role._replace(shape={"rank": 1})
    else:
        each["GPU"] = role.gpus or 0
    return Demand(
        mesh, role, {name: amount for name, amount in each.items() if amount}, role.ray.get("labels", {})
    )
