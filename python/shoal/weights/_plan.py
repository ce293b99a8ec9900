"""Which source rank gives each tensor that a target needs. Every fault is found here, before a byte moves."""

from collections.abc import Sequence
from typing import NamedTuple

from .._errors import Error

_MOST_FAULTS_SHOWN = 8


class Entry(NamedTuple):
    """One tensor of one rank."""

    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes
    tied_to: str  # the first name under which this rank has the same memory

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def matches(self, other: "Entry") -> bool:
        return (self.dtype, self.shape) == (other.dtype, other.shape)


Inventory = dict[str, Entry]


class Plan(NamedTuple):
    give: list[Inventory]  # by source rank
    take: list[Inventory]  # by target rank


def plan(source: str, offers: Sequence[Inventory], target: str, needs: Sequence[Inventory]) -> Plan:
    """Source ranks that have the same name are replicas, and share the work."""
    if not any(needs):
        raise Error(f"cannot connect {source} to {target}: no rank of {target} has any weights")
    holders: dict[str, list[int]] = {}
    for rank, offer in enumerate(offers):
        for name in offer:
            holders.setdefault(name, []).append(rank)

    faults: dict[str, str] = {}
    take = []
    for need in needs:
        chosen: dict[str, str] = {}  # one name for each of the target's memories
        for name, entry in need.items():
            if name not in holders:
                continue
            first = chosen.setdefault(entry.tied_to, name)
            for rank in holders[name]:
                offer = offers[rank]
                if not offer[name].matches(entry):
                    faults.setdefault(name, f"is {offer[name]} in {source}[{rank}] but {entry} in {target}")
                elif first in offer and offer[first].tied_to != offer[name].tied_to:
                    faults[name] = f"is tied to '{first}' in {target}, but not in {source}"
        faults |= {name: f"is not in {source}" for name, entry in need.items() if entry.tied_to not in chosen}
        take.append({name: need[name] for name in chosen.values()})
    if faults:
        lines = [f"  '{name}' {fault}" for name, fault in faults.items()]
        more = [f"  and {len(lines) - _MOST_FAULTS_SHOWN} more"] if len(lines) > _MOST_FAULTS_SHOWN else []
        raise Error("\n".join([f"cannot connect {source} to {target}:", *lines[:_MOST_FAULTS_SHOWN], *more]))

    give: list[Inventory] = [{} for _ in offers]
    loads = [0] * len(offers)
    wanted = {name: entry for inventory in take for name, entry in inventory.items()}
    for name, entry in sorted(wanted.items(), key=lambda item: -item[1].size):
        rank = min(holders[name], key=loads.__getitem__)
        give[rank][name] = offers[rank][name]
        loads[rank] += entry.size
    return Plan(give, take)
