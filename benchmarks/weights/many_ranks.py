"""CPU time of connect() in the driver and in one end of each side, among thousands of made-up ranks.

Nothing is dialled and no weight moves.
"""

import argparse
import gc
import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from benchmarks.output import markdown, number
from benchmarks.weights.models import ITEM_SIZE, Box, Spec, Transformer, box_of
from shoal._cluster.pools.pushes.plans import Plans
from shoal.weights import Description, Receiver, Sender
from shoal.weights._endpoint.pool.protocol import SOURCE, TARGET
from shoal.weights._plan.description import Inventory, Part, Site, share_tables
from shoal.weights._plan.shards import LocalTensor

SPECS = Transformer(width=20480, layers=80).specs()  # 964 tensors, wide enough to give every rank a shard
HOST_RANKS = 8

Cut = Callable[[Spec, int, int], Box]  # given a rank, and how many there are


def _rows(spec: Spec, rank: int, ranks: int) -> Box:
    return box_of(spec.shape, 0, rank, ranks)


def _columns(spec: Spec, rank: int, ranks: int) -> Box:
    return box_of(spec.shape, len(spec.shape) - 1, rank, ranks)


def _tensor_parallel(spec: Spec, rank: int, ranks: int) -> Box:
    return box_of(spec.shape, spec.axis, rank % HOST_RANKS, HOST_RANKS)


class Case(NamedTuple):
    title: str
    source: Cut
    target: Cut
    shares_hosts: bool = False


CASES = [
    Case("FSDP to replicas of 8-way tensor parallel", _rows, _tensor_parallel),
    Case("The same, on the same hosts", _rows, _tensor_parallel, shares_hosts=True),
    Case("Replicas to replicas", _tensor_parallel, _tensor_parallel),
    Case("FSDP to FSDP", _rows, _rows),
    Case("Columns to rows", _columns, _rows),
]


class _Member(NamedTuple):
    index: int  # type: ignore[assignment]
    workers: list[int]


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.weights.many_ranks", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[256, 1024, 4096], help="on each side")
    arguments = parser.parse_args()
    times = ["Driver, into a mesh (ms)", "Driver, into a pool (ms)", "A source (ms)", "A target (ms)"]
    lines = [["Layouts", "Ranks a side", "Descriptions (MB)", *times]]
    for case in CASES:
        lines += [[case.title, f"{ranks:,}", *map(number, measure(case, ranks))] for ranks in arguments.ranks]
    print(*markdown(lines), sep="\n")


def measure(case: Case, ranks: int) -> list[float]:
    first_host = 0 if case.shares_hosts else ranks
    sides = [_side(case.source, ranks, True, 0), _side(case.target, ranks, False, first_host)]
    descriptions = _gather(sides)
    return [
        len(descriptions) / 1e6,
        _milliseconds(lambda: _gather(sides)),
        _milliseconds(lambda: _coordinate(*sides)),
        _milliseconds(lambda: _join(Sender({}), descriptions)),
        _milliseconds(lambda: _join(Receiver({}), descriptions)),
    ]


def _milliseconds(work: Callable[[], object]) -> float:
    gc.collect()
    began = time.process_time()
    work()
    return 1000 * (time.process_time() - began)


def _side(cut: Cut, ranks: int, is_sender: bool, first_host: int) -> list[bytes]:
    """Each rank's description, as it reaches the driver."""
    shapes = Inventory.of(((name, LocalTensor(spec, [])) for name, spec in SPECS.items()), find_ties=False)
    ends = []
    for rank in range(ranks):
        boxes = [(spec.shape, cut(spec, rank, ranks)) for spec in dict.fromkeys(SPECS.values())]
        kinds = [
            ("bfloat16", ITEM_SIZE, shape, () if 0 in box.extent else (tuple(box),)) for shape, box in boxes
        ]
        # The ends that are measured are alone on their hosts, since neighbours' memories would be opened.
        host = str(first_host + rank // HOST_RANKS) if rank else f"alone {is_sender}"
        inventory, site = shapes._replace(kinds=tuple(kinds)), Site(host, (("127.0.0.1", 0),))
        end = Description(f"rank {rank}", is_sender, inventory, False, False, (rank, is_sender, 0), None, 0)
        ends.append(pickle.dumps(replace(end, site=site)))
    return ends


def _gather(sides: list[list[bytes]]) -> bytes:
    return pickle.dumps([share_tables(list(map(pickle.loads, side))) for side in sides])


def _coordinate(senders: list[bytes], receivers: list[bytes]) -> None:
    """What a pool's coordinator does from connect() to the first transfer, for members of one host each."""
    plans = Plans(share_tables(list(map(pickle.loads, senders))))
    sources, targets = list(range(len(senders))), list(range(len(senders), len(senders) + len(receivers)))
    for worker, description in enumerate([*senders, *receivers]):
        plans.introduce(worker, SOURCE if worker < len(senders) else TARGET, description)
    for first in range(0, len(targets), HOST_RANKS):
        plans.join(_Member(first, targets[first : first + HOST_RANKS]))
    key = plans.plan_from(sources, SOURCE)
    for worker in *sources, *targets:
        plans.index_in(key, worker, worker < len(senders))
    assert plans.meeting_of(sources, SOURCE, targets).addresses


def _join(end: Sender | Receiver, descriptions: bytes) -> None:
    """As rank 0: reads all descriptions, plans, and chooses the transports and the chains."""
    with end:
        senders, receivers = pickle.loads(descriptions)
        part = Part(senders, receivers, is_sender=end._is_sender, index=0, source_name="any sender")
        if part.faults or not part.own:
            raise ValueError(f"the plan moves {len(part.own)} tensors, with faults {part.faults[:3]}")
        end._follow(part)
        own = senders if end._is_sender else receivers
        own[0] = replace(own[0], address=end._open_memory().address())
        end._meet(senders, receivers)


if __name__ == "__main__":
    main()
