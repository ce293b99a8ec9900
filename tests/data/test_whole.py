"""Sequences that are not columns: they are refused, or marked with whole()."""

import array
import copy
from collections import ChainMap, UserList, deque
from types import MappingProxyType

import numpy as np
import pytest
from data_actors import Episode, Proto, Runner

import shoal
from shoal import PerRank, after, rows, whole


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 2)()


class Packed:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)


SEQUENCES = {
    "tuple": tuple,
    "tuple of dicts": lambda items: tuple({"answer": item} for item in items),
    "deque": deque,
    "range": lambda items: range(len(items)),
    "array": lambda items: array.array("i", items),
    "UserList": UserList,
    "keys": lambda items: dict.fromkeys(items).keys(),
    "values": lambda items: dict(enumerate(items)).values(),
    "iterator": iter,
    "generator": lambda items: (item for item in items),
    "a class with a length": Packed,
    "scipy": lambda items: pytest.importorskip("scipy.sparse").eye(len(items), format="csr"),
}


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("kind", SEQUENCES)
def test_another_sequence_is_refused_whatever_its_length(mesh, kind, length):
    sequence, advice = SEQUENCES[kind](list(range(length))), r".*list\(x\).*shoal\.whole\(x\)"
    with pytest.raises(TypeError, match=rf"argument 1 \('value'\).*'info.steps'{advice}"):
        mesh.map(Runner.echo)({"said": [1, 2, 3, 4], "info": Episode(sequence)})
    with pytest.raises(TypeError, match=advice):
        mesh.map(Runner.echo)(sequence)


@pytest.mark.parametrize("kind", [MappingProxyType, ChainMap])
def test_another_mapping_of_columns_is_refused(mesh, kind):
    with pytest.raises(TypeError, match=r"'info'.*dict\(x\).*shoal\.whole\(x\)"):
        mesh.map(Runner.echo)({"said": [1, 2], "info": kind({"answer": [1, 2]})})


def test_a_sequence_in_a_futures_result_is_refused_too(mesh):
    made = mesh.one(Runner.echo)({"said": [1, 2], "answer": (1, 2)})
    with pytest.raises(TypeError, match=r"'answer'.*list\(x\)"):
        mesh.map(Runner.echo)(made).result()


@pytest.mark.parametrize("make", [deque, lambda piece: ChainMap({"id": piece})])
def test_a_sequence_in_a_result_is_kept_per_rank_only_while_that_is_the_rows_order(mesh, make):
    def call(**options):
        return mesh.map(Runner.apply)(
            rows([1, 2, 3], **options), lambda piece: {"seen": make(piece)}
        ).result()

    assert call() == {"seen": PerRank([make([1, 2]), make([3])])}
    for options in {"cost": [1, 9, 1]}, {"uneven": "pad"}:
        with pytest.raises(shoal.Error, match=r"'seen'.*padded or balanced.*shoal\.whole\(x\)"):
            call(**options)


@pytest.mark.parametrize("value", [["a", "b"], ("a", "b"), range(2), np.arange(2), {"ids": [7, 8]}], ids=repr)
def test_a_marked_value_reaches_every_rank_and_is_not_joined_if_it_comes_back(mesh, value):
    batch = {"x": [1, 2], "info": {"stop": whole(value)}}
    made = mesh.one(Runner.run)(lambda _: {"x": [1, 2], "info": {"stop": whole(value)}})
    assert repr(made.result()) == repr({"x": [1, 2], "info": {"stop": value}})
    for source in batch, copy.deepcopy(batch), made:
        pieces = mesh.all(Runner.apply)(rows(source), repr).result()
        assert pieces == [repr({"x": [row], "info": {"stop": value}}) for row in (1, 2)]
        joined = mesh.map(Runner.echo)(rows(source, cost=[1, 9])).result()
        assert repr(joined) == repr({"x": [1, 2], "info": {"stop": PerRank([value, value])}})


def test_one_list_may_be_both_cut_and_whole(mesh):
    def both(items):
        return {"own": items, "all": whole(items)}

    for source in both([1, 2]), mesh.one(Runner.apply)([1, 2], both):
        assert mesh.all(Runner.echo)(rows(source)).result() == [{"own": [n], "all": [1, 2]} for n in (1, 2)]
    made = mesh.map(Runner.apply)([1, 2], both)
    for future in made, mesh.one(Runner.echo)(after(made)):
        assert future.result() == {"own": [1, 2], "all": PerRank([[1], [2]])}


def test_a_mark_never_reaches_a_method_or_a_caller(mesh):
    assert mesh.one(Runner.apply)(whole(whole([1])), repr).result() == "[1]"
    assert mesh.map(Runner.apply)([whole(1), 2], lambda piece: [whole(repr(piece))]).result() == [
        "[1]",
        "[2]",
    ]


def test_a_registered_class_marks_its_metadata(mesh):
    class Marked(Proto):
        pass

    shoal.register_batch(
        Marked, lambda batch: (batch.columns, whole(batch.meta)), lambda parts: Marked(*parts)
    )
    joined = mesh.map(Runner.echo)(Marked([1, 2], {"eos": [7, 8]})).result()
    assert (joined.columns, joined.meta) == ([1, 2], PerRank([{"eos": [7, 8]}] * 2))


def test_a_mesh_in_a_batch_is_a_value(mesh):
    assert mesh.map(Runner.apply)({"x": [1, 2], "peers": mesh}, lambda b: [len(b["peers"])]).result() == [
        2,
        2,
    ]
