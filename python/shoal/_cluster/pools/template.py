"""What a pool's members are made from."""

from collections import Counter
from collections.abc import Iterable, Sequence

from shoal._client.layout import Layout
from shoal._client.mesh_ref import MeshRef
from shoal._engines.placement.role import Role
from shoal._engines.placement.slots import Slot
from shoal._errors import PlacementError

from ..launcher import Position
from ..worker_group import ActorGroup, WorkerGroup


class Template:
    """The mesh that became the pool. Its groups are the first members, and later ones are like its last."""

    def __init__(self, mesh: MeshRef, group: WorkerGroup, layout: Layout, along: object) -> None:
        self.name, self.mesh, self.group = mesh.name, mesh, group
        self._actors = group.actor_groups[0]
        self.members: list[list[int]] = [[] for _ in set(layout.group)]  # the ranks of each
        self._answering: dict[int, int] = {}
        for rank, member, answers in zip(group.ranks_of(mesh), layout.group, layout.answers, strict=True):
            if answers:
                self._answering[member] = len(self.members[member])
            self.members[member].append(rank)
        axes = list(group.launcher.shape)
        self._axis = along if along in axes else axes[0] if len(axes) == 1 else None

    def ranks_like(self, index: int) -> list[int]:
        return self.members[min(index, len(self.members) - 1)]

    def answering(self, index: int) -> int:
        """Which of the member's workers."""
        return self._answering[min(index, len(self.members) - 1)]

    def actors_for(self, index: int) -> ActorGroup:
        return self._actors.copy_for(self.ranks_like(index))

    def role_for(self, index: int, others: Iterable[Slot]) -> Role:
        """To place the member wherever there is room, and by preference away from the others."""
        role, ranks = self.group.launcher.role, self.ranks_like(index)
        slots = [self.group.launcher.slots[rank] for rank in ranks]
        if not isinstance(role.gpus, int) and any(slot.gpus for slot in slots):
            raise PlacementError(
                f"pool '{self.name}' has nowhere to put another member, since its GPUs were listed or are a "
                "neighbour's. Spawn it with a number of GPUs for each worker."
            )
        if index >= len(self.members):
            self._refuse_values_by_rank(role)
        hosts = len({slot.host for slot in slots})
        return role._replace(
            shape={"rank": len(ranks)},
            hosts=hosts if hosts == 1 or role.hosts else None,
            gpus=role.gpus if isinstance(role.gpus, int) else None,
            variables=[role.variables[rank] for rank in ranks],
            wrappers=[role.wrappers[rank] for rank in ranks],
            peers=Counter(slot.host.name for slot in others),
        )

    def positions_for(self, index: int) -> list[Position]:
        """A later member's ranks and coordinate go on from the mesh's, so that no two workers share them."""
        positions = [self.group.launcher.positions[rank] for rank in self.ranks_like(index)]
        if (beyond := index - len(self.members)) < 0:
            return positions
        _, size, _, shape = positions[0]
        first = size + beyond * len(positions)
        place = {self._axis: shape[self._axis] + beyond} if isinstance(self._axis, str) else {}
        grown = shape | {axis: at + 1 for axis, at in place.items()}
        return [
            Position(first + offset, first + len(positions), like.coords | place, grown)
            for offset, like in enumerate(positions)
        ]

    def _refuse_values_by_rank(self, role: Role) -> None:
        def varies(values: Sequence[object]) -> bool:
            return len({repr([values[rank] for rank in ranks]) for ranks in self.members}) > 1

        differing = {
            "its constructor's arguments": self._actors.differs_by_rank,
            "env=": varies(role.variables),
            "wrapper=": varies(role.wrappers),
        }
        if what := next((what for what, differs in differing.items() if differs), None):
            raise ValueError(
                f"pool '{self.name}' cannot grow past {len(self.members)} members: {what} gave each rank its "
                "own value, and there is none for a new one. Let the actor go by shoal.context().rank."
            )
