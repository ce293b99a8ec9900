"""How many of a mesh's ranks each host gets."""

from collections.abc import Sequence

from .role import Role


def counts_by_host(role: Role, room: Sequence[int], cpus: Sequence[int] = ()) -> list[int] | None:
    """None if the mesh does not fit.

    Args:
        room: The most that each host can take.
        cpus: Each host's. A mesh without GPUs that outnumbers them is spread, and never refused.
    """
    wanted = role.hosts
    if cpus and not role.gpus and wanted is None:
        at_ease = [min(most, count // (role.threads or 1)) for most, count in zip(room, cpus, strict=True)]
        if counts := counts_by_host(role, at_ease):
            return counts
        wanted = "all"
    last_axis = list(role.shape.values())[-1] if len(role.shape) > 1 else 1
    for together in last_axis, 1:
        if groups := _deal(role.size // together, [most // together for most in room], wanted):
            return [count * together for count in groups]
    return None


def _deal(total: int, room: Sequence[int], hosts: int | str | None) -> list[int] | None:
    roomiest = sorted(
        (host for host, most in enumerate(room) if most), key=lambda host: -min(room[host], total)
    )
    counts, left = [0] * len(room), total
    if hosts is None:
        for host in roomiest:
            counts[host] = min(room[host], left)
            left -= counts[host]
        return None if left else counts
    chosen = roomiest[: hosts if isinstance(hosts, int) else total]
    if isinstance(hosts, int) and hosts > min(len(chosen), total):
        return None
    # The tightest first, so that the others share what it cannot take.
    for done, host in enumerate(reversed(chosen)):
        counts[host] = min(room[host], left // (len(chosen) - done))
        left -= counts[host]
    return None if left else counts
