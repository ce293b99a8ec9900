"""Properties of cutting and joining, through real workers."""

from dataclasses import dataclass

import numpy as np
import pytest
from data_actors import Runner
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import context, rows

seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)
sizes = st.integers(1, 5)


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 5)()


@dataclass
class Case:
    count: int
    width: int
    options: dict

    def batch(self):
        ids = np.arange(self.count)
        return {"id": ids.tolist(), "inner": (np.add.outer(ids, np.arange(self.width)), ids.astype(object))}


@st.composite
def cases(draw):
    together = draw(st.integers(1, 3))
    count = together * draw(st.integers(0, 12))
    cost = draw(st.none() | st.just("id") | st.lists(st.integers(0, 50), min_size=count, max_size=count))
    options = {"uneven": draw(st.sampled_from(["allow", "pad"])), "cost": cost, "together": together}
    return Case(count, draw(st.sampled_from([0, 1, 9000])), options)  # the widest go to shared memory


def assert_holds(batch, ids, width):
    assert batch["id"] == ids
    dense, objects = batch["inner"]
    np.testing.assert_array_equal(dense, np.add.outer(np.array(ids, int), np.arange(width)), strict=True)
    assert objects.tolist() == ids


def repeater(times):
    return lambda piece: {
        "id": [row for row in piece["id"] for _ in range(times)],
        "inner": tuple(column.repeat(times, axis=0) for column in piece["inner"]),
    }


@seeded
@given(cases(), sizes, st.booleans())
def test_pieces_partition_the_rows(mesh, case, size, from_future):
    source = mesh.one(Runner.echo)(case.batch()) if from_future else case.batch()
    call = mesh[:size].all(Runner.apply)
    seen = call(rows(source, **case.options), lambda piece: (piece, context().padding)).result()
    together, cost = case.options["together"], case.options["cost"]

    real = []
    for piece, padding in seen:
        assert_holds(piece, piece["id"], case.width)
        real.append(ids := piece["id"][: len(piece["id"]) - padding])
        assert ids == sorted(ids)
        assert ids == [start + step for start in ids[::together] for step in range(together)]
    dealt = [row for ids in real for row in ids]
    assert (dealt if cost is None else sorted(dealt)) == list(range(case.count))

    lengths = [len(piece["id"]) for piece, _ in seen]
    if case.options["uneven"] == "pad":
        assert set(lengths) == {-(-case.count // together // size) * together}
    elif cost is None:
        assert max(lengths) - min(lengths) <= together
    else:
        costs = list(range(case.count)) if cost == "id" else cost
        loads = [sum(costs[row] for row in ids) for ids in real]
        assert max(loads) - min(loads) <= together * max(costs, default=0)


@seeded
@given(cases(), sizes, st.integers(0, 3))
def test_joining_restores_the_order(mesh, case, size, times):
    joined = mesh[:size].map(Runner.apply)(rows(case.batch(), **case.options), repeater(times))
    assert_holds(joined.result(), np.arange(case.count).repeat(times).tolist(), case.width)


@seeded
@given(cases(), sizes, sizes, st.integers(1, 3), st.sampled_from(["allow", "pad"]), st.booleans())
def test_a_result_is_cut_again_for_a_mesh_of_another_size(mesh, case, first, second, times, uneven, balance):
    made = mesh[:first].map(Runner.apply)(rows(case.batch(), **case.options), repeater(times))
    cut = rows(made, uneven=uneven, together=times, cost="id" if balance else None)
    again = mesh[-second:].map(Runner.apply)(cut, repeater(2))
    assert_holds(again.result(), np.arange(case.count).repeat(2 * times).tolist(), case.width)


@seeded
@given(sizes, sizes, st.sampled_from(["allow", "pad"]))
def test_the_rows_of_an_all_call_are_its_ranks_results(mesh, first, second, uneven):
    ranks = mesh[:first].all(Runner.run)(lambda _: {"rank": context().rank})
    joined = mesh[-second:].map(Runner.echo)(rows(ranks, uneven=uneven))
    assert joined.result() == [{"rank": rank} for rank in range(first)]
