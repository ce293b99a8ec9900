"""Where a run's time has gone, by role and by method."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import events
from .runs import Run
from .state import Process, State

# A straggler takes this many times as long as the others, and that costs this much of the run.
_SLOWER = 1.25
_LEAST_SHARE = 0.02
_LEAST_SECONDS = 0.1

_Total = Mapping[str, Any]


@dataclass(frozen=True)
class RoleTime:
    name: str  # empty for the driver
    ranks: int
    inside: str | None
    busy: float  # the share of its workers' time with a call open; of the driver's, not waiting for one


@dataclass(frozen=True)
class Straggler:
    worker: int
    rank: int
    seconds: float  # for a call, in the mean
    others: float  # the median of the other ranks' means


@dataclass(frozen=True)
class MethodTime:
    """The counts and times are sums over its ranks."""

    mesh: str
    name: str
    kind: str
    ranks: int
    calls: int
    raised: int
    queued: float
    moving: float
    running: float
    longest: float
    straggler: Straggler | None


def roles_of(run: Run, state: State) -> list[RoleTime]:
    guests = run.guests
    incarnations: dict[str, list[tuple[Process, float]]] = {}
    for _, worker in sorted(state.workers.items()):
        by_name: dict[str, float] = {}
        for guest, seconds in worker.busy_by_guest().items():
            name = guests.get(guest, worker.mesh)
            by_name[name] = by_name.get(name, 0) + seconds
        for name, seconds in by_name.items():
            incarnations.setdefault(name, []).append((worker, seconds))

    driver = state.driver
    roles = [RoleTime("", 1, None, _share(driver.age - driver.waited_seconds, driver.age))]
    for name, some in incarnations.items():
        busy = _share(sum(seconds for _, seconds in some), sum(worker.age for worker, _ in some))
        home = some[0][0].mesh
        roles.append(
            RoleTime(name, len({worker.rank for worker, _ in some}), None if home == name else home, busy)
        )
    return roles


def methods_of(run: Run, state: State) -> list[MethodTime]:
    """Mesh by mesh, and the longest first. A call counts once it has ended."""
    least = max(_LEAST_SECONDS, _LEAST_SHARE * run.age(state))
    topics: dict[tuple[str, str, str], list[tuple[Process, _Total]]] = {}
    for mesh, process, total in totals_in(run, state):
        topics.setdefault((mesh, total["name"], events.KINDS[total["kind"]]), []).append((process, total))
    methods = [
        MethodTime(
            *topic,
            ranks=len({process.rank for process, _ in parts}),
            calls=sum(total["calls"] for _, total in parts),
            raised=sum(total["raised"] for _, total in parts),
            # A push is sent together with its preparation, and so has that one's wait in its own.
            queued=0.0
            if topic[1:] == ("prepare_push", "push")
            else sum(total["queued"] for _, total in parts),
            moving=sum(total["moving"] for _, total in parts),
            running=sum(total["running"] for _, total in parts),
            longest=max(total["longest"] for _, total in parts),
            # Rank 0 of a constructor or a push often has more to do, and a stream's time may have no end yet.
            straggler=_straggler_among(parts, least) if topic[2] in ("call", "span") else None,
        )
        for topic, parts in topics.items()
    ]
    order = {mesh: place for place, mesh in enumerate(dict.fromkeys(mesh for mesh, _, _ in topics))}
    return sorted(methods, key=lambda method: (order[method.mesh], -method.moving - method.running))


def totals_in(run: Run, state: State) -> Iterator[tuple[str, Process, _Total]]:
    """Each with the name of its mesh, which may be a guest in that process."""
    guests = run.guests
    for process in [state.driver, *(worker for _, worker in sorted(state.workers.items()))]:
        for total in process.totals:
            if total["kind"] in events.KINDS:
                yield guests.get(total["guest"], process.mesh), process, total


def _straggler_among(parts: list[tuple[Process, _Total]], least_lost: float) -> Straggler | None:
    by_rank: dict[int, tuple[int, int, float]] = {}
    newest = max((process.spawn, total["guest"]) for process, total in parts)
    for process, total in parts:  # a rank's workers come oldest first
        if (process.spawn, total["guest"]) != newest:
            continue
        _, calls, seconds = by_rank.get(process.rank, (0, 0, 0.0))
        by_rank[process.rank] = process.id, calls + total["calls"], seconds + _time_in(total)
    means = {rank: seconds / calls for rank, (_, calls, seconds) in by_rank.items() if calls}
    if len(means) < 2:
        return None
    rank = max(means, key=means.__getitem__)
    slowest, (worker, calls, _) = means.pop(rank), by_rank[rank]
    others = statistics.median(means.values())
    matters = slowest > _SLOWER * others and (slowest - others) * calls >= least_lost
    return Straggler(worker, rank, slowest, others) if matters else None


def _time_in(total: _Total) -> float:
    return float(total["moving"] + total["running"])


def _share(part: float, whole: float) -> float:
    return min(1.0, max(0.0, part / whole)) if whole > 0 else 0.0
