"""How many more pods a mesh needs. They are all like the driver's."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from shoal._errors import PlacementError

from ..hosts.gpus import Gpus
from ..hosts.host import Host
from ..placement.role import Role


class _Planned(Host):
    def __init__(self, like: Host) -> None:
        super().__init__(-1, "a new pod")
        self._cpus, self._gpus = like.cpus(), like.gpus()

    def run(self, *_: Any, **__: Any) -> NoReturn:
        raise AssertionError("it is not there yet")

    def cpus(self) -> int:
        return self._cpus

    def gpus(self) -> Gpus:
        return self._gpus


def pods_to_fit(choose: Callable[[Sequence[Host]], object], hosts: Sequence[Host], most: int) -> int | None:
    """The fewest to add for `choose` to succeed, or None if `most` in all are too few."""
    planned = [_Planned(hosts[0]) for _ in range(most - len(hosts))]

    def fits(more: int) -> bool:
        try:
            choose([*hosts, *planned[:more]])
        except PlacementError:
            return False
        return True

    more = 0 if fits(0) else bisect.bisect_left(range(len(planned) + 1), True, 1, key=fits)
    return more if more <= len(planned) else None


def pods_for_members(role: Role, like: Host) -> int:
    """For a pool's new member and those that follow it, so that their pods start together."""
    each = role.gpus if isinstance(role.gpus, int) else 0
    workers = len(like.gpus().names) // each if each else like.cpus() // (role.threads or 1)
    return math.ceil((role.following + 1) / max(1, workers // role.size))


def is_crowded(role: Role, hosts: Sequence[Host]) -> bool:
    """Whether a pool without GPUs has taken every CPU. Placement would put another member there anyway."""
    return not role.gpus and all(
        role.peers.get(host.name, 0) > max(0, host.cpus() // (role.threads or 1) - role.size)
        for host in hosts
    )
