"""A take as a batch, and the manifest by which many results reach many ranks."""

import time
from dataclasses import dataclass

import numpy as np
import pytest
from data_actors import CountsUnpicklings, Episode, Runner

import shoal
from shoal import after, context, rows

LENGTHS = [9, 1, 1, 2, 7, 3, 1, 4, 1, 6]


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 3)()


@pytest.fixture
def take(cluster, request):
    queue = cluster.queue(request.node.name)

    def take(items):
        for item in items:
            queue.put(item)
        if not items:
            queue.close()
        return queue.take(len(items) or 1)

    return take


@dataclass
class Trajectory:
    row: int
    tokens: np.ndarray
    info: dict

    @property
    def length(self):
        return len(self.tokens)


def trajectories():
    return [Trajectory(row, np.full(n * 4000, row), {"n": np.array(n)}) for row, n in enumerate(LENGTHS)]


def seen(items):
    fields = [item if isinstance(item, dict) else vars(item) for item in items]
    return [(item["row"], int(item["tokens"].sum())) for item in fields], context().padding


@pytest.mark.parametrize("form", [vars, lambda item: item], ids=["dicts", "dataclasses"])
@pytest.mark.parametrize(
    "options",
    [{}, {"uneven": "pad"}, {"together": 2}, {"cost": LENGTHS}, {"cost": "info.n", "together": 2}],
    ids=str,
)
def test_a_take_is_cut_as_the_list_of_its_items_is(mesh, take, form, options):
    items = list(map(form, trajectories()))
    numbers = options | {"cost": LENGTHS} if "cost" in options else options
    expected = mesh.all(Runner.apply)(rows(items, **numbers), seen).result()
    assert mesh.all(Runner.apply)(rows(take(items), **options), seen).result() == expected
    assert mesh.all(Runner.apply)(rows(items, **options), seen).result() == expected
    joined = mesh.map(Runner.apply)(rows(take(items), **options), lambda items: seen(items)[0])
    assert [row for row, _ in joined.result()] == list(range(10))


def test_a_cost_may_need_the_items_arrays_or_lie_in_a_nested_list(mesh, take):
    def cut(batch, cost, part=lambda items: items):
        return mesh.all(Runner.apply)(rows(batch, cost=cost), lambda batch: seen(part(batch))).result()

    expected = cut(trajectories(), LENGTHS)
    assert cut(take(trajectories()), "length") == expected
    assert cut({"all": trajectories()}, "all.length", lambda batch: batch["all"]) == expected
    assert cut(mesh.map(Runner.echo)(trajectories()), "length") == expected


def test_faults_in_the_options_name_their_cause(mesh, take):
    with pytest.raises(ValueError, match=r"no column 'n': for 'n', row 1 has only the keys \['m'\]"):
        mesh.map(Runner.echo)(rows(take([{"n": 1}, {"m": 1}]), cost="n")).result()
    with pytest.raises(ValueError, match="one number for each row"):
        mesh.map(Runner.echo)(rows(take([Episode(np.ones(9))]), cost="steps")).result()
    with pytest.raises(ValueError, match="4 rows"):
        mesh.map(Runner.echo)(rows(take([None] * 4), uneven="error")).result()


@pytest.mark.parametrize("options", [{}, {"uneven": "pad"}, {"cost": "n", "together": 2}], ids=str)
def test_an_empty_take_calls_every_rank(mesh, take, options):
    assert mesh.all(Runner.echo)(rows(take([]), **options)).result() == [[], [], []]
    assert mesh.map(Runner.echo)(rows(take([]), **options)).result() == []
    assert mesh.all(Runner.echo)(after(take([]))).result() == [[], [], []]


def test_a_rank_reads_only_its_own_items(mesh, take):
    batch = rows(
        take([CountsUnpicklings()] * 6), shoal.Layout([0, 0, 1], [True, False, True], [True, False, True])
    )
    assert mesh.all(Runner.apply)(batch, lambda _: CountsUnpicklings.unpicklings).result() == [3, 0, 3]


def test_a_kept_item_stays_valid_and_holds_no_other(mesh, take):
    def mib_in_use():
        return mesh._runtime.node.memory_usage()[0] >> 20

    def keep_first(actor, items):
        actor.kept = items[0]

    before = mib_in_use()
    mesh.all(Runner.run)(keep_first, rows(take([np.full(2**17, row) for row in range(12)]))).result()
    deadline = time.monotonic() + 10
    while mib_in_use() != before + 3:
        assert time.monotonic() < deadline
        mesh.all(Runner.echo)(None).result()
    assert mesh.all(Runner.apply)(after(take([np.zeros(2**17)] * 12)), np.sum).result() == [0] * 3
    kept = mesh.all(Runner.run)(lambda actor: np.unique(vars(actor).pop("kept")).tolist())
    assert kept.result() == [[0], [4], [8]]
