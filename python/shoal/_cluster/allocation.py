"""Gets a mesh its slots from the engine or from a neighbour, and new ones when a host is lost."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shoal import _core
from shoal._engines.engine import Engine, Grant
from shoal._engines.hosts.host import Host
from shoal._engines.placement.role import Role
from shoal._engines.placement.slots import Colocation, GpuAllocator, Slot, place_beside
from shoal._errors import PlacementError


class Allocation:
    def __init__(
        self,
        engine: Engine,
        allocator: GpuAllocator,
        mesh: str,
        role: Role,
        beside: tuple[Allocation, list[int]] | None,
    ) -> None:
        """`beside` is the neighbour's, and which of its ranks."""
        self._engine, self._allocator = engine, allocator
        self._mesh, self._role, self._beside = mesh, role._replace(beside=None), beside
        self.colocation: Colocation = beside[0].colocation if beside else Colocation()
        self._require_grant()
        self.slots = self._neighbours_slots() if beside else self._take(engine.grant(mesh, role, allocator))
        self.colocation.allocations.add(self)

    def check_reach(self) -> None:
        hosts = (host for host in dict.fromkeys(slot.host for slot in self.slots) if not host.loss)
        self._engine.registry.check_reach(
            hosts, f"the hosts of mesh '{self._mesh}' cannot all reach each other"
        )

    def leave_lost_hosts(self, ranks: Collection[int]) -> None:
        """Of these ranks. Those that were on a host with them move too."""
        self._require_grant()
        hosts = dict.fromkeys(self.slots[rank].host for rank in ranks)
        if not (lost := [host for host in hosts if host.loss]):
            return
        if self._beside:
            self._beside[0].leave_lost_hosts(self._beside[1])
            self.slots = self._neighbours_slots()
        else:
            for host in lost:
                self._move_from(host)

    def release(self) -> None:
        self.colocation.allocations.discard(self)
        while self.colocation.releases and not self.colocation.allocations:
            self.colocation.releases.pop()()

    def _move_from(self, lost: Host) -> None:
        new = iter(
            self._take(self._engine.replace(self._mesh, self._role, self.slots, lost, self._allocator))
        )
        self.slots = [next(new) if slot.host is lost else slot for slot in self.slots]

    def _neighbours_slots(self) -> Sequence[Slot]:
        assert self._beside
        neighbour, ranks = self._beside
        return place_beside(
            self._mesh, self._role, neighbour._mesh, [neighbour.slots[rank] for rank in ranks]
        )

    def _take(self, grant: Grant) -> Sequence[Slot]:
        self.colocation.is_shared = grant.is_shared
        if grant.release:
            self.colocation.releases.append(grant.release)
        if grant.on_revoked:
            grant.on_revoked(self._give_up)
        return grant.slots

    def _give_up(self, reason: str) -> None:
        """Or the workers would share their GPUs with whoever gets them next."""
        if not self.colocation.revoked:
            self.colocation.revoked = reason
            _core.report(f"stopping mesh '{self._mesh}' and any beside it: {reason}.")
        workers = list(self.colocation.workers.values())
        self._engine.registry.stop_workers({worker for some in workers for worker in list(some)})

    def _require_grant(self) -> None:
        if reason := self.colocation.revoked:
            raise PlacementError(f"mesh '{self._mesh}' has no place to start workers in: {reason}")
