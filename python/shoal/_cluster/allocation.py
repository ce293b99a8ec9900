"""Gets a mesh its seats from the engine or from a neighbour, and new ones when a host is lost."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shoal import _core
from shoal._engines.engine import Engine, Grant
from shoal._engines.placement.host import Host
from shoal._engines.placement.role import Role
from shoal._engines.placement.slots import Company, Ledger, Seat, place_beside
from shoal._errors import PlacementError


class Seating:
    def __init__(
        self, engine: Engine, ledger: Ledger, mesh: str, role: Role, beside: tuple[Seating, list[int]] | None
    ) -> None:
        """`beside` is the neighbour's, and which of its ranks."""
        self._engine, self._ledger = engine, ledger
        self._mesh, self._role, self._beside = mesh, role._replace(beside=None), beside
        self.company: Company = beside[0].company if beside else Company()
        self._require_grant()
        self.seats = self._neighbours_seats() if beside else self._take(engine.grant(mesh, role, ledger))
        self.company.members.add(self)

    def check_reach(self) -> None:
        hosts = (seat.host for seat in self.seats if not seat.host.loss)
        self._engine.fleet.check_reach(hosts, f"the hosts of mesh '{self._mesh}' cannot all reach each other")

    def leave_lost_hosts(self, ranks: Collection[int]) -> None:
        """Of these ranks. Those that were on a host with them move too."""
        self._require_grant()
        if not (lost := dict.fromkeys(self.seats[rank].host for rank in ranks if self.seats[rank].host.loss)):
            return
        if self._beside:
            self._beside[0].leave_lost_hosts(self._beside[1])
            self.seats = self._neighbours_seats()
        else:
            for host in lost:
                self._move_from(host)

    def release(self) -> None:
        self.company.members.discard(self)
        while self.company.releases and not self.company.members:
            self.company.releases.pop()()

    def _move_from(self, lost: Host) -> None:
        new = iter(self._take(self._engine.replace(self._mesh, self._role, self.seats, lost, self._ledger)))
        self.seats = [next(new) if seat.host is lost else seat for seat in self.seats]

    def _neighbours_seats(self) -> Sequence[Seat]:
        assert self._beside
        neighbour, ranks = self._beside
        return place_beside(
            self._mesh, self._role, neighbour._mesh, [neighbour.seats[rank] for rank in ranks]
        )

    def _take(self, grant: Grant) -> Sequence[Seat]:
        if grant.release:
            self.company.releases.append(grant.release)
        if grant.on_revoked:
            grant.on_revoked(self._give_up)
        return grant.seats

    def _give_up(self, reason: str) -> None:
        """Or the workers would share their GPUs with whoever gets them next."""
        if not self.company.revoked:
            self.company.revoked = reason
            _core.report(f"stopping mesh '{self._mesh}' and any beside it: {reason}.")
        workers = list(self.company.workers.values())
        self._engine.fleet.stop_workers({worker for some in workers for worker in list(some)})

    def _require_grant(self) -> None:
        if reason := self.company.revoked:
            raise PlacementError(f"mesh '{self._mesh}' has no place to start workers in: {reason}")
