"""What each end tells the others, and one end's part of the plan that follows from all of it."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from shoal import _core
from shoal._errors import Error
from shoal._serde import arrays, cuda
from shoal._util.words import first_few

from .shards import LocalTensor

if TYPE_CHECKING:
    from shoal._core import Kind, Table

FORMAT = 3

Address = tuple[int, int, int]  # of an end's memory: pid, descriptor and token

_MOST_FAULTS_SHOWN = 8
_NO_TIE = -1


class Site(NamedTuple):
    """Where an end is, and how the others reach it."""

    host: str  # ends with the same one share memory
    ports: tuple[tuple[str, int], ...] = ()  # each with its address
    secret: str = ""  # which a caller must prove that it holds. In a run, the run's own is used.


class Abilities(NamedTuple):
    """What an end has, beyond the core's own transports."""

    has: tuple[str, ...] = ()  # of "gloo", "nccl", "nixl" and "rdma"
    gpu: int | None = None  # as its process numbers them
    gpu_id: str = ""  # as NCCL tells them apart
    is_in_background: bool = False  # it pushes from a thread, while its process goes on
    nccl_version: str = ""


class Inventory(NamedTuple):
    """What one rank holds. src/shoal/layout/holdings.h explains the two parts."""

    table: bytes  # compressed, and equal on ranks that list the same tensors
    kinds: tuple[Kind, ...]
    is_torch: bool
    left_out: tuple[tuple[str, str], ...] = ()  # a source's entries that are no tensors, each with the reason
    gpu: int | None = None  # the first, if all are on GPUs

    @classmethod
    def of(cls, weights: Iterable[tuple[str, LocalTensor]], *, find_ties: bool) -> Inventory:
        """Ties can be found only among tensors that are all alive together."""
        kinds: dict[Kind, int] = {}
        rows: dict[str, int] = {}
        kinds_by_row, distances = [], []  # to a row's tie: nearly always zero, which takes no room
        first_at: dict[int, int] = {}
        alive: list[LocalTensor] = []
        first_in_place: dict[object, int] = {}
        is_torch = False
        gpus: set[int] = set()
        for row, (name, held) in enumerate(weights):
            if rows.setdefault(name, row) != row:
                raise ValueError(f"weight '{name}' is given twice; list its Shards together")
            kinds_by_row.append(kinds.setdefault(held.kind, len(kinds)))
            is_torch = is_torch or any(map(arrays.is_tensor, held.arrays))
            if -1 not in gpus:
                gpus.update(array.device.index if cuda.is_on_gpu(array) else -1 for array in held.arrays)
            if find_ties:
                alive.append(held)
            if not (address := find_ties and held.address()):
                distances.append(_NO_TIE)
            elif (first := first_at.setdefault(address, row)) == row:
                distances.append(0)
            else:  # two views may start together and still differ
                first_in_place.setdefault(alive[first].place(), first)
                distances.append(row - first_in_place.setdefault(held.place(), row))
        columns = list(rows), kinds_by_row, distances
        gpu = None if -1 in gpus else min(gpus, default=None)
        return cls(zlib.compress(json.dumps(columns).encode(), 1), tuple(kinds), is_torch, gpu=gpu)


def read_table(table: bytes) -> Table:
    names, kinds, distances = json.loads(zlib.decompress(table))
    return names, kinds, [gap if gap == _NO_TIE else row - gap for row, gap in enumerate(distances)]


@dataclass(frozen=True)
class Description:
    """Of one Sender or Receiver. It is small and picklable, and its fields are Shoal's own.

    Whoever has it can connect to that end, so it should travel only where its weights may.
    """

    __module__ = "shoal.weights"

    label: str
    is_sender: bool = field(repr=False)
    inventory: Inventory | None = field(repr=False)  # None for a receiver that takes every tensor whole
    is_lazy: bool = field(repr=False)  # it has only one tensor at a time
    delta: bool = field(repr=False)
    address: Address = field(repr=False)
    group_rank: int | None = field(repr=False)
    nonce: int = field(repr=False)
    format: int = field(default=FORMAT, repr=False)
    site: Site = field(default=Site(""), repr=False)
    transport: str | None = field(default=None, repr=False)  # that its user asked for
    abilities: Abilities = field(default=Abilities(), repr=False)
    encrypt: bool | None = field(default=None, repr=False)  # as its user asked

    def tensors(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and the whole shape of each that the end holds any of, in its order."""
        if self.inventory is None:
            return {}
        names, kinds, _ = read_table(self.inventory.table)
        wholes = [(dtype, shape) for dtype, _, shape, _ in self.inventory.kinds]
        return {name: wholes[kind] for name, kind in zip(names, kinds, strict=True)}

    def to_text(self) -> str:
        """For a way that should carry no pickle, such as HTTP."""
        return json.dumps(vars(self), default=lambda data: base64.b64encode(data).decode())

    @classmethod
    def from_text(cls, text: str) -> Description:
        try:
            fields = {name: _as_tuples(value) for name, value in json.loads(text).items()}
            check_format(fields["label"], fields["format"])
            if inventory := fields["inventory"]:
                fields["inventory"] = Inventory(base64.b64decode(inventory[0]), *inventory[1:])
            fields["site"] = Site(*fields["site"])
            fields["abilities"] = Abilities(*fields["abilities"])
            return cls(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"this is not what Description.to_text() gave: {error!r}") from None


def check_format(label: str, its_format: int) -> None:
    if its_format != FORMAT:
        raise Error(f"{label} has another version of Shoal, with format {its_format} and not {FORMAT}")


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


Side = Sequence[Description | None]
"""The senders or the receivers of one push, by rank. One that is None sits out."""


class Part:
    """One end's part of the plan. Receivers that hold the same are one target in it."""

    def __init__(
        self,
        senders: Sequence[Description],
        receivers: Sequence[Description],
        *,
        is_sender: bool,
        index: int,
        source_name: str,
    ) -> None:
        self.senders, self.receivers, self.is_sender, self.index = senders, receivers, is_sender, index
        offers = [sender.inventory for sender in senders if sender.inventory]
        self.is_torch = any(offer.is_torch for offer in offers)
        takes_all = any(receiver.inventory is None for receiver in receivers)
        everything = _everything(offers) if takes_all else offers[0]
        needs = [receiver.inventory or everything for receiver in receivers]

        firsts: dict[tuple[bytes, tuple[Kind, ...]], int] = {}
        firsts_alike = [firsts.setdefault(need[:2], receiver) for receiver, need in enumerate(needs)]
        numbers = {first: number for number, first in enumerate(firsts.values())}
        self.targets = [numbers[first] for first in firsts_alike]
        """By receiver."""

        tables: dict[bytes, int] = {}

        def holding(end: Description, inventory: Inventory) -> _core.Holding:
            return end.label, tables.setdefault(inventory.table, len(tables)), inventory.kinds

        sources = [holding(sender, offer) for sender, offer in zip(senders, offers, strict=True)]
        targets = [holding(receivers[first], needs[first]) for first in numbers]
        read = list(map(read_table, tables))
        own = offers[index] if is_sender else needs[index]
        self.plan = _core.Plan(
            read, source_name, sources, targets, is_sender, index if is_sender else self.targets[index]
        )

        names, kinds, ties = read[tables[own.table]]
        self.ties = [(names[row], names[tie]) for row, tie in enumerate(ties) if tie not in (row, _NO_TIE)]
        self.names = names
        self.own = {tensor: (names[row], own.kinds[kinds[row]]) for tensor, row in self.plan.own_tensors()}
        """The tensors that this end gives or gets, by their numbers, in the order in which they move."""

        self.replicas: dict[str, tuple[Kind, dict[int, int]]] = {}
        """A sender's tensors of which others hold the same shards, with a key for each of those."""
        for key, row, shard in self.plan.replicas() if is_sender else ():
            self.replicas.setdefault(names[row], (own.kinds[kinds[row]], {}))[1][shard] = key

        self.faults = self.plan.faults()
        if left_out := {name: reason for offer in offers for name, reason in offer.left_out}:
            wanted = {name for first in numbers for name in read[tables[needs[first].table]][0]}
            if takes_all:  # a module's extra state is no part of a checkpoint's weights
                wanted |= {name for name in left_out if not name.endswith("_extra_state")}
            self.faults[:0] = [reason for name, reason in left_out.items() if name in wanted]


def share_tables(ends: Sequence[Description]) -> list[Description]:
    """Equal tables become one object, which is then pickled once."""
    tables: dict[bytes, bytes] = {}
    return [
        replace(
            end,
            inventory=end.inventory._replace(table=tables.setdefault(table := end.inventory.table, table)),
        )
        for end in ends
        if end.inventory
    ]


def refuse(faults: Sequence[str], source: str, target: str) -> NoReturn:
    lines = first_few(faults, _MOST_FAULTS_SHOWN)
    raise Error("\n  ".join([f"cannot connect {source} to {target}:", *lines]))


def _everything(offers: Sequence[Inventory]) -> Inventory:
    whole: dict[str, LocalTensor] = {}
    for table, kinds in {offer.table: offer.kinds for offer in offers}.items():
        for name, kind, _ in zip(*read_table(table), strict=True):
            dtype, size, shape, _ = kinds[kind]
            boxes = () if 0 in shape else (((0,) * len(shape), shape),)
            whole.setdefault(name, LocalTensor((dtype, size, shape, boxes), []))
    return Inventory.of(whole.items(), find_ties=False)
