"""What an engine does for a run. This base has hosts that it was given once, and places meshes on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._roles import placement
from .._roles.host import Host
from .._roles.placement import Ledger, Seat
from .._roles.role import Role
from .fleet import Fleet


class Grant(NamedTuple):
    seats: list[Seat]  # by rank
    # Called once the processes of the mesh, and of every mesh beside it, have gone.
    release: Callable[[], object] | None = None


class Engine:
    """Its constructor raises if it cannot start, and then leaves nothing behind. The fleet is not its own."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.hosts: list[Host] = [fleet.own_host]  # that workers may use, in an order that every run has

    def describe(self) -> str:
        """For the line that says which engine was chosen, such as "SLURM job 12, on 2 hosts"."""
        return "this machine"

    def grant(self, mesh: str, role: Role, ledger: Ledger) -> Grant:
        """A whole mesh, or a PlacementError and nothing held."""
        return Grant(placement.place(mesh, role, self._living(), ledger))

    def replace(self, mesh: str, role: Role, seats: Sequence[Seat], lost: Host, ledger: Ledger) -> Grant:
        """On a host that the mesh is not on, as many seats as it had on the lost one."""
        return Grant(placement.place_again(mesh, seats, lost, self._living(), ledger))

    def all_hosts(self) -> list[Host]:
        """Every host that it could use now, each with its agent started."""
        return self._living()

    def close(self) -> None:
        """Gives everything back. Stewards have been told to end, and most have."""

    def _living(self) -> list[Host]:
        return [host for host in self.hosts if not host.loss]
