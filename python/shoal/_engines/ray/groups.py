"""Placement groups: those that Shoal makes for a mesh, and bundles in one that the user holds."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from shoal._util import timeouts

from ..placement.spreading import counts_by_host
from .nodes import STEP, Amounts, Demand, Node, less

_REFUSALS = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")
_NODE_LABEL = "ray.io/node-id"


class BundleShare(NamedTuple):
    """Room for some workers in one bundle."""

    group: Any
    bundle: int
    node: Node
    workers: int


def counts_on(demand: Demand, room: Mapping[Node, int]) -> dict[Node, int] | None:
    counts = counts_by_host(
        demand.role, list(room.values()), [int(node.resources.get("CPU", 0)) for node in room]
    )
    return None if counts is None else {node: n for node, n in zip(room, counts, strict=True) if n}


def reserve_now(demand: Demand, room: Mapping[Node, int], timeout: float) -> list[BundleShare] | None:
    """`room` is the most that each node could take. Other programs may hold some of it."""
    shares = _reserve(demand, counts_on(demand, room), timeout)
    if shares is None and counts_on(demand, room):
        shares = _reserve(demand, counts_on(demand, measure(demand, room, timeout)), timeout)
    return shares


def measure(demand: Demand, room: Mapping[Node, int], timeout: float) -> dict[Node, int]:
    """Ray's public API does not say what is free on a node, so this bisects with reservations."""
    least, most = dict.fromkeys(room, 0), dict(room)
    while tries := {node: (least[node] + most[node] + 1) // 2 for node in room if least[node] < most[node]}:
        with contextlib.ExitStack() as undo:
            groups = {}
            for node, count in tries.items():
                groups[node] = _pinned(demand, {node: count})
                undo.callback(remove, groups[node])
            for node, group in groups.items():
                if _is_granted(group, 0.1, timeout):
                    least[node] = tries[node]
                else:
                    most[node] = tries[node] - 1
    return least


def queue_for(
    demand: Demand, room: Mapping[Node, int], keeps_waiting: Callable[[], bool]
) -> list[BundleShare] | None:
    """Names no node, so that an autoscaler sees the demand. Any share off `room`'s nodes refuses them all."""
    role = demand.role
    if isinstance(role.hosts, int):
        counts, strategy = counts_by_host(role, [role.size] * role.hosts) or [], "STRICT_SPREAD"
    else:
        last_axis = list(role.shape.values())[-1]
        fits = len(role.shape) > 1 and any(demand.room_in(node.resources) >= last_axis for node in room)
        together = last_axis if fits else 1
        counts, strategy = [together] * (role.size // together), "SPREAD" if role.hosts else "PACK"
    # A little CPU keeps it off a head that has none.
    bundles = [{"CPU": STEP} | demand.times(count) for count in counts]
    selectors = [dict(demand.labels)] * len(bundles) if demand.labels else None
    group = ray.util.placement_group(bundles, strategy, bundle_label_selector=selectors)
    with contextlib.ExitStack() as undo:
        undo.callback(remove, group)
        while keeps_waiting():
            if shares := _shares_in(group, counts, room):
                undo.pop_all()
                return shares
            time.sleep(0.1)
    return None


def bundles_of(group: Any, nodes: Sequence[Node]) -> list[tuple[int, Node, Amounts]]:
    """Those that are on these nodes."""
    table, by_id = ray.util.placement_group_table(group), {node.id: node for node in nodes}
    return [
        (bundle, by_id[node], dict(sorted(table["bundles"][bundle].items())))
        for bundle, node in sorted(table["bundles_to_node_id"].items())
        if node in by_id
    ]


def state_of(group: Any) -> str:
    return str((ray.util.placement_group_table(group) or {}).get("state", "REMOVED"))


def shares_within(
    demand: Demand, group: Any, nodes: Sequence[Node], taken: Callable[[Node, int], Amounts]
) -> list[BundleShare] | None:
    """`taken` gives what this run has in a bundle already."""
    free = [
        BundleShare(group, bundle, node, demand.room_in(less(amounts, taken(node, bundle))))
        for bundle, node, amounts in bundles_of(group, nodes)
    ]
    room: Counter[Node] = Counter(dict.fromkeys(nodes, 0))
    for share in free:
        room[share.node] += share.workers
    if (left := counts_on(demand, room)) is None:
        return None
    shares = []
    for share in free:
        if workers := min(share.workers, left.get(share.node, 0)):
            left[share.node] -= workers
            shares.append(share._replace(workers=workers))
    return shares


def remove(group: Any) -> None:
    if ray.is_initialized():
        ray.util.remove_placement_group(group)


def _reserve(demand: Demand, counts: Mapping[Node, int] | None, timeout: float) -> list[BundleShare] | None:
    if not counts:
        return None
    group, shares = _pinned(demand, counts), None
    try:
        if _is_granted(group, timeouts.RAY_SETTLING, timeout):
            shares = _shares_in(group, list(counts.values()), counts)
    finally:
        if shares is None:
            remove(group)
    return shares


def _pinned(demand: Demand, counts: Mapping[Node, int]) -> Any:
    # Older releases ignore the label. The resource alone would not tell apart two nodes at one address.
    bundles = [demand.times(count) | {f"node:{node.address}": STEP} for node, count in counts.items()]
    selectors = [{_NODE_LABEL: node.id} if _NODE_LABEL in node.labels else {} for node in counts]
    return ray.util.placement_group(bundles, "STRICT_SPREAD", bundle_label_selector=selectors)


def _is_granted(group: Any, at_least: float, at_most: float) -> bool:
    began = time.monotonic()
    while (table := ray.util.placement_group_table(group))["state"] != "CREATED":
        waited = time.monotonic() - began
        is_refused = table["state"] == "PENDING" and table["stats"]["scheduling_state"] in _REFUSALS
        if waited >= (at_least if is_refused else max(at_least, at_most)):
            return False
        time.sleep(0.005)
    return True


def _shares_in(group: Any, counts: Sequence[int], nodes: Mapping[Node, int]) -> list[BundleShare] | None:
    placed = bundles_of(group, list(nodes)) if state_of(group) == "CREATED" else []
    if len(placed) < len(counts):
        return None
    return [BundleShare(group, bundle, node, counts[bundle]) for bundle, node, _ in placed]
