"""What a channel writes where, and what connect() refuses."""

import numpy as np
import pytest
from weight_actors import Store
from weight_values import POISON, model, poison, values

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


def array_of(version, dtype="int64"):
    return model(version, shape=2, dtype=dtype)["w"]


def tied(version):
    return lambda: dict.fromkeys(["embed", "head"], array_of(version))


def untied(embed, head):
    return lambda: {"embed": array_of(embed), "head": array_of(head)}


def only(name, version, dtype="int64"):
    return lambda: {name: array_of(version, dtype)}


def as_read(*makers):
    """What `Store.read` gives on ranks that hold these."""
    return [{name: array.tolist() for name, array in make().items()} for make in makers]


def read(mesh):
    return mesh.all(Store.read)().result()


def test_each_push_is_a_new_version(connect, source, target):
    channel = connect(untied(1, 2), untied(POISON, POISON))
    assert read(target) == as_read(untied(POISON, POISON)) * 3

    report = channel.push().result()
    assert (report.version, report.bytes_moved) == (1, 3 * 32)
    assert read(target) == as_read(untied(1, 2)) * 3

    source.all(Store.load)(untied(3, 4))
    target.all(Store.load)(untied(POISON, POISON))
    assert channel.push().result().version == 2
    assert read(target) == as_read(untied(3, 4)) * 3


def test_tied_sources_fill_tied_untied_and_split_targets(connect, target):
    connect(tied(7), each([tied(POISON), untied(POISON, POISON), only("head", POISON)])).push()
    assert read(target) == as_read(tied(7), tied(7), only("head", 7))


def test_a_tied_target_needs_only_one_of_its_names(connect, target):
    assert connect(only("head", 7), tied(POISON)).push().result().bytes_moved == 3 * 16
    assert read(target) == as_read(tied(7)) * 3


def test_pipeline_stages_on_both_sides(connect, target):
    connect(
        each([only("embed", 1), only("head", 2)]), each([only("head", POISON), untied(POISON, POISON), dict])
    ).push()
    assert read(target) == as_read(only("head", 2), untied(1, 2), dict)


@pytest.mark.parametrize("size", [3, 300])
def test_views_are_written_in_place(source, target, size):
    def views(actor):
        square, line = actor.tensors["square"], actor.tensors["line"]
        return {"a": square.T, "b": line[:0:-2], "scalar": line[0, ...], "empty": line[:0]}

    def plain():
        square = np.arange(size * size).reshape(size, size)
        return {"a": square, "b": np.arange(1, 4), "scalar": np.array(9), "empty": np.zeros(0, int)}

    source.all(Store.load)(plain)
    target.all(Store.load)(lambda: {"square": np.full((size, size), -1), "line": np.full(6, -1)})
    weights.connect(source, "weights", target, views).push()
    expected = {"square": plain()["a"].T.tolist(), "line": [9, 3, -1, 2, -1, 1]}
    assert read(target) == [expected] * 3

    source.all(Store.load)(lambda: {name: np.full_like(array, -1) for name, array in plain().items()})
    weights.connect(target, views, source, "weights").push()
    assert read(source) == as_read(plain) * 2


def test_anything_with_dlpack(source, target):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__

    def foreign(actor):
        return {name: Foreign(array) for name, array in actor.tensors.items()}

    source.all(Store.load)(only("w", 4))
    target.all(Store.load)(only("w", POISON))
    weights.connect(source, foreign, target, foreign).push()
    assert read(target) == as_read(only("w", 4)) * 3


def test_one_rank_of_a_mesh_feeds_all_of_it(target):
    target.all(Store.load)(each([only("w", rank) for rank in range(3)]))
    weights.connect(target[2], "weights", target, "weights").push()
    assert read(target) == as_read(only("w", 2)) * 3


@pytest.mark.parametrize(
    ("offered", "needed", "message"),
    [
        (only("embed", 1), untied(POISON, POISON), "'head' is not in source"),
        (
            only("w", 1, "float64"),
            only("w", POISON),
            r"'w' is float64 \[2\] in source\[0\] but int64 \[2\] in target",
        ),
        (each([only("w", 1), lambda: {"w": values(3, 1, int)}]), only("w", POISON), r"\[3\] in source\[1\]"),
        (untied(1, 2), tied(POISON), "'head' is tied to 'embed' in target.0., but not in source"),
        (only("w", 1), lambda: {"w": np.broadcast_to(POISON, 2)}, "'w' is read-only"),
        (dict, lambda: {str(name): poison(2) for name in range(20)}, "and 12 more"),
        (only("w", 1), dict, "no rank of target has any weights"),
    ],
)
def test_a_mismatch_is_refused_with_the_targets_untouched(connect, target, offered, needed, message):
    with pytest.raises(shoal.Error, match=message):
        connect(offered, needed)
    assert read(target) == as_read(needed) * 3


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
    connect(only("w", 1), only("w", POISON)).close()
    weights.connect(source, lambda actor: actor.weights().items(), target, "weights").push().result()
    assert read(target) == as_read(only("w", 1)) * 3


def test_a_closed_channel_finishes_its_pushes_and_takes_no_more(connect, target):
    channel = connect(only("w", 1), only("w", POISON))
    pushed = channel.push()
    channel.close()
    assert pushed.result().version == 1
    assert read(target) == as_read(only("w", 1)) * 3
    with pytest.raises(shoal.Error, match="closed"):
        channel.push()
