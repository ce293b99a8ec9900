"""Ray's nodes, and what a mesh asks of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import ray

from ..placement.role import Role

Amounts = Mapping[str, float]

STEP = 0.0001  # the least that Ray counts

_GROUP_LABEL = "ray.io/node-group"  # which autoscalers give their nodes


@dataclass(frozen=True)
class Node:
    id: str
    name: str  # of its machine, which several nodes may share
    address: str
    resources: Amounts = field(compare=False)
    labels: Mapping[str, str] = field(compare=False)

    def order(self) -> tuple[str, ...]:
        """Does not depend on when it joined."""
        return _by_number(self.name), _by_number(self.address), self.id

    @property
    def is_autoscaled(self) -> bool:
        return _GROUP_LABEL in self.labels

    def matches(self, selector: Mapping[str, str]) -> bool:
        """Older releases accept a selector for a bundle, and ignore it."""
        return all(_is_selected(self.labels.get(key), wanted) for key, wanted in selector.items())


class Demand(NamedTuple):
    mesh: str
    role: Role
    each: Amounts  # for each worker
    labels: Mapping[str, str]

    def times(self, workers: int) -> dict[str, float]:
        return {name: round(amount * workers, 4) for name, amount in self.each.items()}

    def room_in(self, amounts: Amounts) -> int:
        """For how many of its workers."""
        fits = (_steps(amounts.get(name, 0)) // max(1, _steps(one)) for name, one in self.each.items())
        return max(0, min([self.role.size, *fits]))

    def __str__(self) -> str:
        text = f"mesh '{self.mesh}' needs {self.role.size} x {in_words(self.each) or 'worker'}"
        if isinstance(self.role.hosts, int):
            text += f" on {self.role.hosts} host{'s' * (self.role.hosts != 1)}"
        return text + (f" with labels {dict(self.labels)}" if self.labels else "")


def living_nodes() -> list[Node]:
    nodes = [
        Node(
            one["NodeID"],
            one["NodeManagerHostname"],
            one["NodeManagerAddress"],
            one["Resources"],
            one["Labels"],
        )
        for one in ray.nodes()
        if one["Alive"]
    ]
    return sorted(nodes, key=Node.order)


def less(amounts: Amounts, taken: Amounts) -> dict[str, float]:
    return {name: amount - taken.get(name, 0) for name, amount in amounts.items()}


def in_words(amounts: Amounts) -> str:
    return " + ".join(f"{amount:g} {name}" for name, amount in amounts.items())


def _steps(amount: float) -> int:
    return round(amount / STEP)


def _by_number(text: str) -> str:
    """So that node-2 comes before node-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def _is_selected(value: str | None, wanted: str) -> bool:
    if wanted.startswith("!"):
        return not _is_selected(value, wanted[1:])
    if listed := re.fullmatch(r"in\((.*)\)", wanted):
        return value in [one.strip() for one in listed[1].split(",")]
    return value == wanted
