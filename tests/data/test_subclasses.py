"""A container that is cut or joined keeps what is not a row."""

import numpy as np
import pytest
from data_actors import Labelled, Runner
from stateful_batches import (
    Dotted,
    Doubled,
    Settings,
    Spread,
    Tempered,
    TemperedArray,
    TemperedDefaultDict,
    TemperedList,
    TemperedMaskedArray,
    TemperedPair,
    TemperedUserDict,
)

import shoal
from shoal import PerRank, rows, whole


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 2)()


KINDS = {
    "dict": lambda x: Tempered({"x": x}),
    "UserDict": lambda x: TemperedUserDict({"x": x}),
    "defaultdict": lambda x: TemperedDefaultDict(list, x=x),
    "list": TemperedList,
    "named tuple": lambda x: TemperedPair(x, x),
    "array": lambda x: np.array(x).view(TemperedArray),
    "masked array": lambda x: np.ma.array(x, mask=np.equal(x, 2)).view(TemperedMaskedArray),
}


@pytest.mark.parametrize("kind", KINDS)
def test_state_is_kept_in_the_pieces_and_in_the_joined_result(mesh, kind):
    make = KINDS[kind]
    batch = make([1, 2, 3])
    batch.temperature = 0.2
    shuffled = mesh.map(Runner.echo)(rows(batch, cost=[1, 9, 1], uneven="pad"))
    got = [
        *mesh.all(Runner.echo)(rows(batch)).result(),
        shuffled.result(),
        mesh.map(Runner.echo)(shuffled).result(),
        mesh.map(Runner.echo)(mesh.one(Runner.echo)(batch)).result(),
    ]
    expected = [make([1, 2]), make([3]), batch, batch, batch]
    assert [(type(one), repr(one), one.temperature) for one in got] == [
        (type(one), repr(one), 0.2) for one in expected
    ]


def test_state_that_follows_from_the_rows_follows_each_piece(mesh):
    batch = Tempered({"x": [1, 2, 3]}, 0.2)
    assert mesh.all(Runner.apply)(rows(batch), lambda piece: piece.count).result() == [2, 1]
    assert mesh.map(Runner.echo)(batch).result().count == 3
    assert mesh.map(Runner.apply)(Dotted({"x": [1, 2, 3]}), lambda piece: piece.x).result() == [1, 2, 3]


def test_state_that_differs_between_ranks_is_kept_per_rank(mesh):
    joined = mesh.map(Runner.apply)([1.0, 0.5], lambda piece: Tempered({"x": piece}, piece[0])).result()
    assert type(joined.temperature) is PerRank
    assert joined.temperature == (1.0, 0.5)


def test_state_may_be_metadata_of_any_kind(mesh):
    state = {"uids": ["a", "b"], "scale": np.ones(2), "settings": Settings(7)}
    back = mesh.map(Runner.echo)(Tempered({"x": [1, 2]}, state)).result().temperature
    assert (back["uids"], back["scale"].tolist(), back["settings"].seed) == (["a", "b"], [1, 1], 7)


@pytest.mark.parametrize("state", [[0.2, 0.3], (0.2, 0.3), np.ones(2)])
def test_state_that_may_be_rows_is_refused_unless_it_is_marked(mesh, state):
    words = r"attribute 'temperature' of a Tempered.*shoal.whole"
    with pytest.raises(TypeError, match=words):
        mesh.map(Runner.echo)(Tempered({"x": [1, 2]}, state))
    with pytest.raises(shoal.Error, match=words):
        mesh.map(Runner.apply)([1, 2], lambda piece: Tempered({"x": piece}, state)).result()
    joined = mesh.map(Runner.echo)(Tempered({"x": [1, 2]}, whole(state))).result()
    assert repr(joined.temperature) == repr(state)


def test_a_constructor_does_not_change_the_rows_again(mesh):
    assert mesh.map(Runner.echo)(Doubled({"x": [1, 2, 3]})).result() == {"x": [2, 4, 6]}


def test_a_list_class_with_no_state_needs_no_constructor(mesh):
    joined = mesh.map(Runner.echo)(Spread(1, 2, 3)).result()
    assert (type(joined), joined) == (Spread, [1, 2, 3])


def test_a_container_with_no_columns_is_sent_as_it_is(mesh):
    batch = {"x": [1, 2], "config": Labelled("train", lr=0.5)}
    assert mesh.all(Runner.apply)(rows(batch), lambda piece: piece["config"].label).result() == ["train"] * 2
