"""Which role sets the pace of a run's steps, by the figures that it logs. docs/dashboard.md names them."""

import math
from dataclasses import dataclass

from shoal._util.words import counted, fine_span

from ..records import events
from ..records.figures import Curves
from ..records.serving import Pool
from ..records.state import State

_FIGURES = {
    "samplers": "seconds/sample",
    "tools": "seconds/tools",
    "rewards": "seconds/reward",
    "trainers": "seconds/train",
    "pushes": "seconds/push",
}
# The roles that the trainers wait for, and words in the names of their pools.
_POOL_WORDS = {"samplers": ("sampl", "generat", "infer"), "tools": ("tool", "env"), "rewards": ("reward",)}
_STEPS = 10  # few enough that a resize soon shows
_NOTABLE = 0.15  # a share of a step
_MOST_GROWTH = 4
_QUEUEING = 0.1  # of their running time, that calls wait in a pool that is short of members
_FULL_CORE = 0.7


@dataclass(frozen=True)
class Bottleneck:
    """What `Cluster.bottleneck()` gives."""

    __module__ = "shoal"

    role: str  # samplers, tools, rewards, trainers or pushes
    text: str  # the evidence
    advice: str
    seconds: dict[str, float]  # of a mean step, by role
    pool: str | None = None  # to resize, if that should help
    size: int | None = None  # to try


def bottleneck_of(curves: Curves, state: State) -> Bottleneck | None:
    """None unless the trainers' time and at least one wait are logged."""
    points = curves.points.get(_FIGURES["trainers"], [])
    steps = [point.step for point in (points[1:] or points)[-_STEPS:]]  # the first warms up
    means = {role: _mean(curves, name, steps) for role, name in _FIGURES.items()}
    seconds = {role: mean for role, mean in means.items() if mean is not None}
    waits = {role: seconds[role] for role in seconds if role in _POOL_WORDS}
    if not waits or "trainers" not in seconds or not 0 < (total := sum(seconds.values())) < math.inf:
        return None

    waiting = sum(waits.values()) / total
    bound = _mean(curves, "staleness_bound", steps[-1:])
    overlaps = bool(bound or _mean(curves, "staleness", steps))
    # Where roles overlap, faster trainers that already wait would only wait longer.
    rivals = [role for role in seconds if not overlaps or (role in waits) == (waiting >= _NOTABLE)]
    role = max(rivals, key=seconds.__getitem__)

    span = f"steps {steps[0]:,} to {steps[-1]:,}" if steps[1:] else f"step {steps[0]:,}"
    share = f"{seconds[role] / total:.0%} of a step's {fine_span(total)}"
    evidence = {
        "trainers": f"training takes {share}, and waiting for episodes {waiting:.0%}",
        "pushes": f"sending weights takes {share}",
    }.get(role, f"the trainers wait for them for {share}")
    text = f"The {role} are the bottleneck: {evidence} ({span})."

    pool, size = _pool_of(role, state), None
    if role == "trainers":
        advice = "Start the run with more trainers."
    elif role == "pushes":
        advice = "No resize helps. Push less often or less data, or over a faster transport."
    elif pool is None:
        advice = f"Give the {role} more workers."
    elif role != "samplers" and _has_room(pool, state):  # a sampler's queue is inside it, and out of sight
        advice = (
            f"Calls hardly wait for a member of '{pool.name}', so more may not help. Make the calls faster."
        )
    else:
        growth = 1 / max(1 - waiting, 1 / _MOST_GROWTH) if overlaps else 2
        size = math.ceil(pool.size * growth)
        advice = f"Try {counted(size, 'member')} in pool '{pool.name}', not {pool.size}."
    if bound == 0 and (saving := min(waiting, 1 - waiting)) >= _NOTABLE:
        advice += (
            f" Or allow staleness, so that episodes and training overlap: that saves up to {saving:.0%}."
        )
    elif bound and role in waits:
        advice += " If a few long episodes hold steps up, allow more staleness."
    return Bottleneck(role, text, advice, seconds, pool.name if pool and size else None, size)


def _mean(curves: Curves, name: str, steps: list[int]) -> float | None:
    points = curves.between(name, steps[0], steps[-1]) if steps else []
    values = [max(0.0, point.value) for point in points if point.value is not None]
    return sum(values) / len(values) if values else None


def _pool_of(role: str, state: State) -> Pool | None:
    words = _POOL_WORDS.get(role, ())
    named = [pool for word in words for pool in state.pools[::-1] if word in pool.name.lower() and pool.size]
    return min(named, key=lambda pool: pool.closed, default=None)


def _has_room(pool: Pool, state: State) -> bool:
    """By its newest member that has served, whose totals begin at the last resize."""
    members = {worker for member in pool.members for worker in member.workers}
    for worker in sorted(state.among(members), key=lambda worker: -worker.id):
        calls = [total for total in worker.totals if events.KINDS.get(total["kind"]) == "call"]
        if running := sum(total["running"] for total in calls):
            queued = sum(total["queued"] for total in calls)
            return bool(queued < _QUEUEING * running and worker.cpu_seconds < _FULL_CORE * worker.age)
    return False
