"""Meshes whose ranks are in given bundles of the user's placement groups, which they share with others."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal._errors import PlacementError

from ..engine import Grant
from ..placement.role import Role
from ..placement.slots import Slot
from . import groups, on_node, revocation
from .hosts import NodeHosts, answers
from .nodes import STEP, Amounts, Node, living_nodes

Bundle = tuple[Any, int]


def grant(mesh: str, given: Sequence[Bundle], role: Role, hosts: NodeHosts, timeout: float) -> Grant:
    if strays := [group for group, _ in given if not isinstance(group, PlacementGroup)]:
        raise TypeError(f"a bundle is in one of Ray's placement groups, not in a {type(strays[0]).__name__}")
    bundles = [(group, int(index)) for group, index in given]
    placed = _placed(mesh, bundles, hosts, timeout)
    nodes = [placed[bundle][0] for bundle in bundles]
    counts = Counter(nodes)
    hosts.open(list(counts))
    cpus = {node: role.threads or max(1, int(hosts.cpus(node) / count)) for node, count in counts.items()}
    slots = [Slot(hosts[node], (), cpus[node]) for node in nodes]
    if role.gpus:
        names = _gpu_names(mesh, {bundle: placed[bundle] for bundle in bundles}, timeout)
        visible = {
            node: hosts.gpus(node, list({name for one, name in names.items() if placed[one][0] == node}))
            for node in counts
        }
        slots = [
            slot._replace(gpus=hosts.gpus(node, [names[bundle]]).names, visible=visible[node])
            for slot, node, bundle in zip(slots, nodes, bundles, strict=True)
        ]
    released, held = threading.Event(), list({group for group, _ in bundles})
    return Grant(slots, released.set, functools.partial(revocation.watch, held, released), is_shared=True)


def _placed(
    mesh: str, bundles: Sequence[Bundle], hosts: NodeHosts, timeout: float
) -> dict[Bundle, tuple[Node, Amounts]]:
    """Waits for Ray to place them, or to move them off a lost node."""
    held, deadline = {group for group, _ in bundles}, time.monotonic() + timeout
    while "REMOVED" not in (states := set(map(groups.state_of, held))):
        for group, index in bundles:
            if not 0 <= index < group.bundle_count:
                raise PlacementError(
                    f"mesh '{mesh}' needs bundle {index} of a placement group that has {group.bundle_count}"
                )
        nodes = [node for node in living_nodes() if not hosts.is_lost(node)]
        placed = {
            (group, index): (node, amounts)
            for group in held
            for index, node, amounts in groups.bundles_of(group, nodes)
        }
        if states == {"CREATED"} and placed.keys() >= set(bundles):
            return placed
        if time.monotonic() >= deadline:
            raise PlacementError(f"Ray has not placed the bundles of mesh '{mesh}' (join_timeout).")
        time.sleep(0.1)
    raise PlacementError(f"mesh '{mesh}' needs a bundle of a placement group that was removed")


def _gpu_names(mesh: str, bundles: dict[Bundle, tuple[Node, Amounts]], timeout: float) -> dict[Bundle, str]:
    """Ray tells only a task that holds some of the GPU."""
    for (_, index), (node, amounts) in bundles.items():
        if not 0 < (count := amounts.get("GPU", 0)) <= 1:
            raise PlacementError(
                f"mesh '{mesh}' needs one GPU in each bundle, but bundle {index} on {node.name} has {count:g}"
            )
    ask = ray.remote(max_calls=0, num_cpus=0, num_gpus=STEP)(on_node.granted_gpus)
    questions = [
        (node, ask.options(scheduling_strategy=PlacementGroupSchedulingStrategy(*bundle)).remote())
        for bundle, (node, _) in bundles.items()
    ]
    purpose = f"find a free fraction of the GPU in each bundle of mesh '{mesh}'"
    return {
        bundle: name for bundle, [name] in zip(bundles, answers(questions, purpose, timeout), strict=True)
    }
