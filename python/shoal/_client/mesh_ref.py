"""What a call needs to know of a mesh."""

from collections.abc import Mapping, Sequence
from typing import Any

from shoal._client.actor_class import ActorClass
from shoal._runtime import Runtime


class MeshRef:
    """Which workers, and which of their actors. It never changes. `Mesh` adds the verbs."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        shape: Mapping[str, int],
        workers: Sequence[int],
        actor: ActorClass,
        whole: int,
        deadline: float | None = None,
        guest: int = 0,
    ) -> None:
        self.name = name
        self.shape: Mapping[str, int] = dict(shape)
        self._runtime = runtime
        self._workers = tuple(workers)
        self._size = len(self._workers)
        self._actor = actor
        self._whole = whole  # how many workers the mesh has, of which this may be a slice
        self._deadline = deadline
        self._guest = guest  # not zero if it lives inside another mesh's workers
        self._remembered: dict[Any, Any] = {}  # slices, and calls that are ready to be made
