"""each() and after(), and arguments that must be refused."""

import threading

import numpy as np
import pytest
from data_actors import Episode, Runner

import shoal
from shoal import PerRank, after, each, rows


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 2)()


def test_markers_work_at_any_depth(mesh):
    seven = mesh.one(Runner.echo)(7)
    value = {"a": [each([1, 2])], "b": Episode(rows([3, 4]), (after(seven),))}
    assert mesh.all(Runner.echo)(value=value).result() == [
        {"a": [1], "b": Episode([3], (7,))},
        {"a": [2], "b": Episode([4], (7,))},
    ]


def test_markers_beside_a_batchs_columns_are_not_columns(mesh):
    batch = {"x": [1, 2, 3], "seed": each([10, 20]), "scale": after(mesh.one(Runner.echo)([5]))}
    assert mesh.all(Runner.echo)(rows(batch)).result() == [
        {"x": [1, 2], "seed": 10, "scale": [5]},
        {"x": [3], "seed": 20, "scale": [5]},
    ]


def test_after_works_inside_each_and_inside_a_column(mesh):
    pair = [after(mesh.one(Runner.echo)(word)) for word in ("a", "b")]
    assert mesh.all(Runner.echo)(each(pair)).result() == ["a", "b"]
    assert mesh.map(Runner.echo)(pair).result() == ["a", "b"]


def test_each_takes_an_array(mesh):
    got = mesh.all(Runner.echo)(each(np.arange(6).reshape(2, 3))).result()
    assert [row.tolist() for row in got] == [[0, 1, 2], [3, 4, 5]]


def test_after_gives_what_result_would(mesh):
    futures = [
        mesh.one(Runner.echo)(None),
        mesh.all(Runner.echo)(each([1, 2])),
        mesh.map(Runner.echo)(rows({"x": [1, 2, 3], "lr": 0.5}, uneven="pad")),
    ]
    expected = [None, [1, 2], {"x": [1, 2, 3], "lr": PerRank([0.5, 0.5])}]
    assert mesh.one(Runner.apply)([after(future) for future in futures], repr).result() == repr(expected)
    assert list(mesh.stream(Runner.items)(after(futures[1]), iter)) == [1, 2]


def test_a_constructor_takes_markers(cluster, mesh):
    made = mesh.map(Runner.echo)([1, 2, 3])
    other = cluster.spawn(Runner, 2)((each(["a", "b"]), after(made), rows(made), rows([4, 5])))
    assert other.all(Runner.run)(lambda actor: actor.given).result() == [
        ("a", [1, 2, 3], [1, 2], [4]),
        ("b", [1, 2, 3], [3], [5]),
    ]
    other.stop()


@pytest.mark.parametrize("marker", [after, rows])
def test_a_call_fails_with_its_inputs_error(mesh, marker):
    failed = mesh.one(Runner.apply)("x", int)
    with pytest.raises(ValueError, match="invalid literal"):
        mesh.all(Runner.echo)(marker(failed)).result()


def test_a_result_that_cannot_be_cut_fails_the_call(mesh):
    uneven = mesh.one(Runner.echo)({"a": [1], "b": [1, 2]})
    with pytest.raises(ValueError, match="'a' has 1 rows and 'b' has 2"):
        mesh.map(Runner.echo)(uneven).result()
    assert mesh.map(Runner.echo)([1]).result() == [1]


def cyclic():
    batch = {"x": [1]}
    batch["self"] = batch
    return batch


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {"deep": [threading.Lock()]}, TypeError, r"argument 1 \('value'\) of apply\(\).*lock"),
        (lambda: each([1, threading.Lock()]), TypeError, r"argument 1 \('value'\).*lock"),
        (lambda: rows([1, threading.Lock()]), TypeError, r"argument 1 \('value'\).*lock"),
        (lambda: each([1, 2, 3]), ValueError, "3 values, but the mesh has 2 ranks"),
        (lambda: each("ab"), TypeError, "not a str"),
        (lambda: each([each([1, 2]), 3]), ValueError, r"inside each\(\) or rows\(\)"),
        (lambda: after(3), TypeError, "takes a shoal.Future"),
        (lambda: rows({"a": [1], "b": {"c": np.zeros(2)}}), ValueError, "'a' has 1 rows and 'b.c' has 2"),
        (lambda: rows({"a": 1}), ValueError, "no rows to cut"),
        (lambda: rows(cyclic()), ValueError, "argument 1.*holds itself"),
        (lambda: rows([1], "dp"), ValueError, "no axis 'dp'"),
        (lambda: rows([1], uneven="drop"), ValueError, "not 'drop'"),
        (lambda: rows([1], together=0), ValueError, "at least 1"),
        (lambda: rows([1, 2, 3], together=2), ValueError, "whole blocks"),
        (lambda: rows([1, 2], cost=[1]), ValueError, "1 values for 2 rows"),
        (lambda: rows([1, 2], cost=[1, float("nan")]), ValueError, "cost of row 1"),
        (lambda: rows([1, 2], cost=len), ValueError, "one number for each row"),
        (lambda: rows({"a": ["x"]}, cost="a"), ValueError, "one number for each row"),
        (lambda: rows({"a": [1]}, cost="b"), ValueError, r"no column 'b'; the columns are \['a'\]"),
    ],
)
def test_a_bad_argument_is_refused_and_nothing_is_sent(mesh, tmp_path, make, error, message):
    trace = tmp_path / "ran"
    with pytest.raises(error, match=message):
        mesh.all(Runner.apply)(make(), lambda _: trace.touch())
    assert mesh.map(Runner.echo)([1, 2]).result() == [1, 2]
    assert not trace.exists()


def test_the_bad_argument_is_the_one_named(mesh):
    with pytest.raises(TypeError, match=r"argument 'guard' of apply\(\)"):
        mesh.map(Runner.apply)([1, 2], len, fine=np.zeros(3), guard=threading.Lock(), also_fine=1)


def test_a_bare_future_is_refused(mesh):
    with pytest.raises(TypeError, match=r"shoal\.after"):
        mesh.all(Runner.echo)(mesh.one(Runner.echo)(1))


def test_one_cannot_deal_to_every_rank(mesh):
    with pytest.raises(ValueError, match="needs every rank"):
        mesh.one(Runner.echo)(each([1, 2]))


def test_a_marker_cannot_be_returned(mesh):
    with pytest.raises(TypeError, match="only be used in the arguments"):
        mesh.one(Runner.run)(lambda _: shoal.each([1, 2])).result()
