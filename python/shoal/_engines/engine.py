"""What an engine does for a run. This base has hosts that it was given once, and places meshes on them."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from .hosts.host import Host
from .hosts.registry import HostRegistry
from .placement.other_runs import Choice, GpuClaims
from .placement.role import Role
from .placement.slots import GpuAllocator, Slot, place, place_again


class Grant(NamedTuple):
    slots: list[Slot]  # by rank
    # Called once the processes of the mesh, and of every mesh beside it, have gone.
    release: Callable[[], object] | None = None
    # Takes a function that the engine calls, with the reason, for as long as it has lost these slots.
    on_revoked: Callable[[Callable[[str], None]], None] | None = None
    is_shared: bool = False  # its GPUs may be in other shared grants too


class Engine:
    """Its constructor raises if it cannot start, and leaves nothing behind. The registry is not its own."""

    def __init__(self, registry: HostRegistry) -> None:
        self.registry = registry
        self.hosts: list[Host] = [registry.own_host]  # that workers may use, in an order that every run has
        self._claims = GpuClaims(registry.folder.run, registry.folder.name)

    def describe(self) -> str:
        """For the line that says which engine was chosen, such as "SLURM job 12, on 2 hosts"."""
        return "this machine"

    def grant(self, mesh: str, role: Role, allocator: GpuAllocator) -> Grant:
        """A whole mesh, or a PlacementError and nothing held."""
        choose, is_listed = partial(place, mesh, role), isinstance(role.gpus, list)
        return self._claim(mesh, role, allocator, choose, is_listed)

    def replace(
        self, mesh: str, role: Role, slots: Sequence[Slot], lost: Host, allocator: GpuAllocator
    ) -> Grant:
        """On a host that the mesh is not on, as many slots as it had on the lost one."""
        choose = partial(place_again, mesh, slots, lost)
        return self._claim(mesh, role, allocator, choose, False, {slot.host for slot in slots})

    def all_hosts(self) -> list[Host]:
        """Every host that it could use now, each with its agent started."""
        return self._living()

    def cause_of_loss(self, text: str) -> str:
        """What it can add to a `HostLost` with this text."""
        return ""

    def close(self) -> None:
        """Gives everything back. Host daemons have been told to end, and most have."""

    def _claim(
        self,
        mesh: str,
        role: Role,
        allocator: GpuAllocator,
        choose: Choice,
        is_listed: bool,
        barred: Collection[Host] = (),
    ) -> Grant:
        def usable() -> list[Host]:
            return [host for host in self._living() if host not in barred]

        if not role.gpus:
            return Grant(choose(usable(), allocator))
        return Grant(*self._claims.claim(mesh, usable, allocator, choose, is_listed))

    def _living(self) -> list[Host]:
        return [host for host in self.hosts if not host.loss]
