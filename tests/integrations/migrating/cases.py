"""The cases that Shoal and the frameworks must both meet. A mode is a row of a table in docs/migrating.md."""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "migrating.md"

# Sizes along dp, pp and tp.
FLAT, STAGES, SPLIT, ONE_GROUP = (4, 1, 1), (2, 2, 1), (2, 1, 2), (1, 2, 2)

REFUSED = "refused"


class Witness:
    """Every worker's method: it notes its rows, and marks its answer with its place in its group."""

    def begin(self, rank, shape):
        self.calls, self.mark = [], 100 * (rank % (shape[1] * shape[2]))

    def answer(self, rows):
        self.calls.append(rows)
        return [self.mark] if rows is None else [self.mark + row for row in rows]

    def received(self):
        return self.calls


def coordinates(shape):
    return list(itertools.product(*map(range, shape)))


def once(*pieces):
    """Each rank is called once with its piece, or not at all where that is `...`."""
    return [[] if piece is ... else [piece] for piece in pieces]


@dataclass
class Case:
    mode: str
    shape: tuple
    given: list
    received: list  # by rank, then by call
    result: object
    more: dict = field(default_factory=dict)  # the other names in the page's line
    in_shoal: dict = field(default_factory=dict)  # what differs on purpose

    @property
    def theirs(self):
        return {"received": self.received, "result": self.result}

    @property
    def ours(self):
        return self.theirs | self.in_shoal


NOBODY = once(..., ..., ..., ...)
FOUR, FIVE, VALUES = [1, 2, 3, 4], [1, 2, 3, 4, 5], [[1], [2], [3], [4]]
HALVES = once([1, 2], [1, 2], [3, 4], [3, 4])
HEADS_FED = once([1, 2], None, [3, 4], None)
EVERY_HALF = [[1, 2], [101, 102], [3, 4], [103, 104]]
LAST_STAGES = [101, 102, 103, 104]
ROUNDED_UP, LEVEL = once([1, 2], [3, 4], [5], []), once([1, 2], [3], [4], [5])
SOME_EMPTY = {"received": once([1], [2], [], []), "result": [1, 2]}


def broadcast(mode):
    return Case(mode, SPLIT, [1, 2], once(*[[1, 2]] * 4), [[1, 2], [101, 102]] * 2)


def one_each(mode):
    return Case(mode, SPLIT, VALUES, once(*VALUES), [[1], [102], [3], [104]])


def last_stage_collected(mode):
    return [
        Case(mode, STAGES, FOUR, HALVES, LAST_STAGES),
        Case(mode, SPLIT, FOUR, HALVES, FOUR),
        Case(mode, ONE_GROUP, [1, 2], once(*[[1, 2]] * 4), [201, 202]),
    ]


JOINED = "Sharded, output_is_replicated, then from_batches"
NEMO_RL = [
    Case("run_single_worker_single_data", ONE_GROUP, [1], once(..., ..., [1], ...), [201]),
    broadcast("run_all_workers_single_data"),
    Case(
        "run_all_workers_single_data, run_rank_0_only_axes", SPLIT, [1], once([1], ..., [1], ...), [[1], [1]]
    ),
    one_each("run_all_workers_multiple_data"),
    Case(
        "run_all_workers_multiple_data, run_rank_0_only_axes",
        STAGES,
        [[1], [2]],
        once([1], ..., [2], ...),
        [[1], [2]],
    ),
    Case("Sharded, replicate_on_axes", SPLIT, FOUR, HALVES, EVERY_HALF),
    Case(JOINED, STAGES, FOUR, HALVES, FOUR),
    Case(JOINED, STAGES, FIVE, NOBODY, REFUSED),
    Case("Sharded, the other axes free", STAGES, FOUR, once([1, 2], ..., [3, 4], ...), FOUR),
    Case("Sharded, make_dummy_calls_to_free_axes", STAGES, FOUR, HEADS_FED, FOUR),
    Case("Sharded on two axes, in the mesh's order", SPLIT, FOUR, once(*VALUES), [1, 102, 3, 104]),
    Case("allow_uneven_shards", SPLIT, FIVE, once([1, 2, 3], [1, 2, 3], [4, 5], [4, 5]), FIVE),
    Case("allow_uneven_shards", FLAT, FIVE, ROUNDED_UP, FIVE, in_shoal={"received": LEVEL}),
    Case(
        "batch_size",
        SPLIT,
        FOUR,
        once([1, 3], [1, 3], [2, 4], [2, 4]),
        [1, 3, 2, 4],
        {"size": 2},
        {"received": [[[1], [3]]] * 2 + [[[2], [4]]] * 2, "result": [[1, 2], [3, 4]]},
    ),
    Case(
        "dynamic_batching_args, then reorder_data",
        SPLIT,
        FOUR,
        once([2, 4], [2, 4], [3, 1], [3, 1]),
        FOUR,
        {"lengths": [8, 1, 2, 4]},
        {"received": HALVES},
    ),
    Case(
        "sequence_packing_args, then reorder_data",
        SPLIT,
        FOUR,
        once([1], [1], [4, 3, 2], [4, 3, 2]),
        FOUR,
        {"lengths": [8, 1, 2, 4]},
        {"received": once([1], [1], [2, 3, 4], [2, 3, 4])},
    ),
]

DEDUPLICATED = "async_run_method_batch, duplicates dropped and the rest joined"
OPENRLHF = [
    broadcast("async_run_method"),
    Case("async_run_method_batch", SPLIT, FOUR, HALVES, EVERY_HALF),
    Case(DEDUPLICATED, SPLIT, FIVE, once([1, 2, 3], [1, 2, 3], [4, 5], [4, 5]), FIVE),
    Case(DEDUPLICATED, FLAT, FIVE, ROUNDED_UP, FIVE, in_shoal={"received": LEVEL}),
    Case(DEDUPLICATED, FLAT, [1, 2], NOBODY, REFUSED, in_shoal=SOME_EMPTY),
]

STAGED = "stage_chunks, then dispatch_from_staged"
SKYRL = [
    broadcast('"pass_through"'),
    Case('"mesh"', STAGES, FOUR, HALVES, EVERY_HALF),
    Case('"mesh"', STAGES, FIVE, NOBODY, REFUSED),
    *last_stage_collected('"mesh", then concatenate_outputs_after_mesh_dispatch'),
    *last_stage_collected('"mesh", then WorkerOutput.cat'),
    Case(
        STAGED,
        STAGES,
        FOUR,
        [[[1], [3]]] * 2 + [[[2], [4]]] * 2,
        [[101, 102], [103, 104]],
        {"bounds": [(0, 2), (2, 4)]},
    ),
    Case(
        STAGED,
        SPLIT,
        [1, 2, 3],
        once([1, 2], [1, 2], [3, 1], [3, 1]),
        [[1, 2, 3, 1]],
        {"bounds": [(0, 3)]},
        {"received": once([1, 2], [1, 2], [3, 3], [3, 3]), "result": [[1, 2, 3]]},
    ),
]

ROLL = [
    broadcast("ONE_TO_ALL"),
    Case("ONE_TO_ALL_ONE", ONE_GROUP, [1], once([1], [1], [1], [1]), [1]),
    one_each("ALL_TO_ALL"),
    *last_stage_collected("DP_MP_COMPUTE"),
    Case("DP_MP_COMPUTE", FLAT, FIVE, LEVEL, FIVE),
    Case("DP_MP_COMPUTE", FLAT, [1, 2], NOBODY, REFUSED, in_shoal=SOME_EMPTY),
    Case("DP_MP_COMPUTE", STAGES, FOUR, HALVES, LAST_STAGES, {"as_list": True}),
    Case(
        "DP_MP_COMPUTE", FLAT, FIVE, NOBODY, REFUSED, {"as_list": True}, {"received": LEVEL, "result": FIVE}
    ),
    Case("DP_MP_DISPATCH_FIRST", SPLIT, FOUR, HEADS_FED, FOUR),
    Case("DP_MP_DISPATCH_FIRST", STAGES, FOUR, HEADS_FED, [100, 100]),
    Case("DP_MP_DISPATCH_FIRST", SPLIT, FOUR, HALVES, FOUR, {"as_list": True}, {"received": HEADS_FED}),
    Case("DP_MP_DISPATCH_FIRST_COLLECT_ALL", STAGES, FOUR, HEADS_FED, [[1, 2], [100], [3, 4], [100]]),
    Case("execute_rank_zero", ONE_GROUP, [1], once([1], ..., ..., ...), [1]),
]

CASES = {"NeMo-RL": NEMO_RL, "OpenRLHF": OPENRLHF, "SkyRL": SKYRL, "ROLL": ROLL}


def section(framework):
    return PAGE.read_text().partition(f"\n## {framework}\n")[2].partition("\n## ")[0]


def lines_of(framework):
    """The page's line of Shoal for each mode."""
    found = re.findall(r"^\| (.*) \| `(.*)` \|$", section(framework), re.M)
    return {mode.replace("`", ""): line for mode, line in found}
