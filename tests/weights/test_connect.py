"""What a channel writes where, and what connect() refuses."""

import numpy as np
import pytest
from weight_actors import Store

import shoal
from shoal import each, weights


@pytest.fixture(scope="module")
def source(cluster):
    return cluster.spawn(Store, 2, name="source")()


@pytest.fixture(scope="module")
def target(cluster):
    return cluster.spawn(Store, 3, name="target")()


@pytest.fixture
def connect(source, target):
    def connect(make_source, make_target):
        source.all(Store.load)(make_source)
        target.all(Store.load)(make_target)
        return weights.connect(source, Store.weights, target, Store.weights)

    return connect


def tied(value):
    return lambda: dict.fromkeys(["embed", "head"], np.full(2, value))


def untied(*values):
    return lambda: {name: np.full(2, value) for name, value in zip(["embed", "head"], values, strict=True)}


def only(name, value):
    return lambda: {name: np.full(2, value)}


def test_each_push_is_a_new_version(connect, source, target):
    channel = connect(untied(1, 2), untied(0, 0))
    assert target.all(Store.read)().result() == [{"embed": [0, 0], "head": [0, 0]}] * 3

    report = channel.push().result()
    assert (report.version, report.bytes_moved) == (1, 3 * 32)
    assert target.all(Store.read)().result() == [{"embed": [1, 1], "head": [2, 2]}] * 3

    source.all(Store.load)(untied(3, 4))
    target.all(Store.load)(untied(0, 0))
    assert channel.push().result().version == 2
    assert target.all(Store.read)().result() == [{"embed": [3, 3], "head": [4, 4]}] * 3


def test_tied_sources_fill_tied_untied_and_split_targets(connect, target):
    connect(tied(7), each([tied(0), untied(0, 0), only("head", 0)])).push()
    both = {"embed": [7, 7], "head": [7, 7]}
    assert target.all(Store.read)().result() == [both, both, {"head": [7, 7]}]


def test_a_tied_target_needs_only_one_of_its_names(connect, target):
    assert connect(only("head", 7), tied(0)).push().result().bytes_moved == 3 * 16
    assert target[0].one(Store.read)().result() == {"embed": [7, 7], "head": [7, 7]}


def test_pipeline_stages_on_both_sides(connect, target):
    connect(each([only("embed", 1), only("head", 2)]), each([only("head", 0), untied(0, 0), dict])).push()
    assert target.all(Store.read)().result() == [{"head": [2, 2]}, {"embed": [1, 1], "head": [2, 2]}, {}]


@pytest.mark.parametrize("size", [3, 300])
def test_views_are_written_in_place(source, target, size):
    def views(actor):
        square, line = actor.tensors["square"], actor.tensors["line"]
        return {"a": square.T, "b": line[:0:-2], "scalar": line[0, ...], "empty": line[:0]}

    def plain():
        square = np.arange(size * size).reshape(size, size)
        return {"a": square, "b": np.arange(1, 4), "scalar": np.array(9), "empty": np.zeros(0, int)}

    source.all(Store.load)(plain)
    target.all(Store.load)(lambda: {"square": np.zeros((size, size), int), "line": np.zeros(6, int)})
    weights.connect(source, "weights", target, views).push()
    expected = {"square": plain()["a"].T.tolist(), "line": [9, 3, 0, 2, 0, 1]}
    assert target.all(Store.read)().result() == [expected] * 3

    source.all(Store.fill)(0)
    weights.connect(target, views, source, "weights").push()
    assert source.all(Store.read)().result() == [{name: t.tolist() for name, t in plain().items()}] * 2


def test_anything_with_dlpack(source, target):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__

    def foreign(actor):
        return {name: Foreign(array) for name, array in actor.tensors.items()}

    source.all(Store.load)(only("w", 4))
    target.all(Store.load)(only("w", 0))
    weights.connect(source, foreign, target, foreign).push()
    assert target[0].one(Store.read)().result() == {"w": [4, 4]}


def test_one_rank_of_a_mesh_feeds_all_of_it(target):
    target.all(Store.load)(each([only("w", rank) for rank in range(3)]))
    weights.connect(target[2], "weights", target, "weights").push()
    assert target.all(Store.read)().result() == [{"w": [2, 2]}] * 3


@pytest.mark.parametrize(
    ("offered", "needed", "message"),
    [
        (only("embed", 1), untied(0, 0), "'head' is not in source"),
        (only("w", 1.0), only("w", 0), r"'w' is float64 \[2\] in source\[0\] but int64 \[2\] in target"),
        (each([only("w", 1), lambda: {"w": np.ones(3, int)}]), only("w", 0), r"\[3\] in source\[1\]"),
        (untied(1, 2), tied(0), "'head' is tied to 'embed' in target.0., but not in source"),
        (only("w", 1), lambda: {"w": np.broadcast_to(0, 2)}, "'w' is read-only"),
        (dict, lambda: {str(name): np.zeros(2) for name in range(20)}, "and 12 more"),
        (only("w", 1), dict, "no rank of target has any weights"),
    ],
)
def test_a_mismatch_is_refused_with_the_targets_untouched(connect, target, offered, needed, message):
    with pytest.raises(shoal.Error, match=message):
        connect(offered, needed)
    assert target.all(Store.read)().result() == [{name: [0, 0] for name in needed()}] * 3


@pytest.mark.parametrize(
    ("getter", "error", "message"),
    [
        ("wieghts", AttributeError, "Did you mean 'weights'"),
        ({"w": 1}, TypeError, "not a dict"),
        (lambda actor: actor, TypeError, "map names to tensors"),
        (lambda actor: {"w": [1.0]}, TypeError, "'w' is a list"),
        (lambda actor: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_bad_weights_are_refused(source, target, getter, error, message):
    with pytest.raises(error, match=message):
        weights.connect(source, "weights", target, getter)


def test_weights_may_be_given_as_items(connect, source, target):
    connect(only("w", 1), only("w", 0)).close()
    weights.connect(source, lambda actor: actor.weights().items(), target, "weights").push().result()
    assert target.all(Store.read)().result() == [{"w": [1, 1]}] * 3


def test_a_closed_channel_finishes_its_pushes_and_takes_no_more(connect):
    channel = connect(only("w", 1), only("w", 0))
    pushed = channel.push()
    channel.close()
    assert pushed.result().version == 1
    with pytest.raises(shoal.Error, match="closed"):
        channel.push()
