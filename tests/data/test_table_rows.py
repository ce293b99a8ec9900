"""Other libraries' batches. They share a module with the property test because importing those is slow."""

import pickle
import sys
from collections import OrderedDict, deque
from dataclasses import dataclass

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data_actors import Episode, Pair, Runner
from hypothesis import given, settings
from hypothesis import strategies as st
from stateful_batches import TemperedList, TemperedUserDict
from table_kinds import KINDS, cells

import shoal
from shoal import PerRank, context, rows, whole


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 3)()


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_is_cut_and_joined_as_rows(mesh, kind):
    make = KINDS[kind]
    table = make([0, 1, 2, 3])
    pieces = mesh.all(Runner.echo)(rows({"id": [0, 1, 2, 3], "table": table})).result()
    assert [cells(piece["table"]) for piece in pieces] == [cells(make(ids)) for ids in ([0, 1], [2], [3])]

    shuffled = mesh.map(Runner.echo)(rows(table, cost=[1, 9, 2, 5], uneven="pad"))
    fresh = mesh.map(Runner.apply)(rows([0, 1, 2, 3], cost=[1, 9, 2, 5]), make)
    for future in shuffled, fresh, mesh[:2].map(Runner.echo)(fresh):
        back = future.result()
        assert (type(back), cells(back)) == (type(table), cells(table))
        assert not hasattr(table, "equals") or back.equals(table)  # with types and labels


@pytest.mark.parametrize("kind", KINDS)
def test_a_piece_carries_only_its_own_rows(mesh, kind):
    table = KINDS[kind](list(range(3000)))
    for options in {}, {"cost": [1] * 3000}:
        sizes = mesh.all(Runner.apply)(rows(table, **options), lambda piece: len(pickle.dumps(piece, 5)))
        assert max(sizes.result()) < 0.45 * len(pickle.dumps(table, 5))
        assert cells(mesh.map(Runner.echo)(rows(table, **options)).result()) == cells(table)


@pytest.mark.parametrize("kind", ["pandas DataFrame", "Arrow Table", "polars DataFrame", "Dataset"])
def test_cost_may_name_a_column_of_a_table(mesh, kind):
    table = KINDS[kind]([9, 1, 1, 7])
    for batch, cost in (table, "id"), (mesh.one(Runner.echo)({"table": table}), "table.id"):
        sizes = mesh[:2].all(Runner.apply)(
            rows(batch, cost=cost), lambda piece: len(piece["table"] if type(piece) is dict else piece)
        )
        assert sizes.result() == [1, 3]
    with pytest.raises(ValueError, match=r"the columns are \['id', 'text', 'turns'\]"):
        mesh.map(Runner.echo)(rows(table, cost="tokens"))


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, pl.DataFrame, datasets.Dataset.from_dict])
def test_tables_are_joined_only_if_they_agree(mesh, make):
    for columns in lambda n: {"id": [n]} | ({"bonus": [n]} if n else {}), lambda n: {"id": [n or "none"]}:
        made = mesh[:2].map(Runner.apply)([0, 1], lambda piece, columns: make(columns(*piece)), columns)
        with pytest.raises(shoal.Error, match=r"group 0 gave.*'id'.*group 1"):
            made.result()
    few = mesh.map(Runner.apply)([7], lambda piece: make({"id": piece}))
    assert cells(few.result()) == {"id": [7]}


def test_a_frame_keeps_its_attributes_and_its_padding_is_its_own(mesh):
    def visit(frame):
        for row in frame["row"]:
            row["visits"] += 1
        return frame

    frame = pd.DataFrame({"row": [{"visits": 0} for _ in range(4)]})
    frame.attrs["split"] = "train"
    series = mesh.map(Runner.apply)(rows({"row": frame["row"]}, uneven="pad"), visit).result()["row"]
    assert series.tolist() == [{"visits": 1}] * 4
    back = mesh.map(Runner.apply)(rows(frame, uneven="pad"), visit).result()
    assert (back["row"].tolist(), back.attrs) == ([{"visits": 1}] * 4, {"split": "train"})


def test_a_dataset_keeps_its_features_and_format(mesh):
    features = datasets.Features(
        label=datasets.ClassLabel(names=["no", "yes"]), text=datasets.Value("string")
    )
    dataset = datasets.Dataset.from_dict({"label": [0, 1, 1], "text": list("abc")}, features)
    back = mesh.map(Runner.echo)(dataset.with_format("numpy", ["label"])).result()
    assert (back.features, repr(back[:])) == (features, repr({"label": np.array([0, 1, 1])}))
    assert back.with_format(None)["text"] == list("abc")


def test_a_datasets_column_arrives_as_its_values(mesh):
    column = KINDS["Dataset"]([4, 5, 6])["id"]
    assert mesh.all(Runner.echo)(rows(column)).result() == [[4], [5], [6]]
    assert mesh.map(Runner.apply)(KINDS["Dataset"]([4, 5, 6]), lambda piece: piece["id"]).result() == [
        4,
        5,
        6,
    ]


def test_a_table_that_is_not_read_yet_is_refused(mesh):
    for lazy in pl.LazyFrame({"id": [1]}), KINDS["Dataset"]([1]).to_iterable_dataset():
        with pytest.raises(TypeError, match=r"'lazy'.*shoal\.whole"):
            mesh.map(Runner.echo)({"x": [1], "lazy": lazy})


def test_each_does_not_deal_out_a_tables_columns():
    with pytest.raises(TypeError, match="not a DataFrame"):
        shoal.each(pd.DataFrame({"a": [1, 2], "b": [3, 4]}))


def test_a_tokenizers_batch_keeps_each_rows_encoding(mesh):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers.tokenization_utils_base import BatchEncoding

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    encodings = tokenizer.encode_batch(["a", "b b", "a b a"])
    batch = BatchEncoding({"input_ids": [one.ids for one in encodings]}, encodings)
    back = mesh[:2].map(Runner.echo)(rows(batch, cost=[1, 9, 1])).result()
    assert dict(back) == {"input_ids": [[0], [1, 1], [0, 1, 0]]}
    assert [back.tokens(row) for row in range(3)] == [["a"], ["b", "b"], ["a", "b", "a"]]


def test_a_record_that_can_be_iterated_is_a_value(mesh):
    import pydantic

    config = pydantic.create_model("Config", lr=(float, 0.5))()
    assert (
        mesh.map(Runner.apply)({"x": [1], "config": config}, lambda b: b["config"].lr).result() == (0.5,) * 3
    )


def test_shoal_imports_none_of_the_libraries(cluster):
    def loaded(piece):
        return [name for name in ("numpy", "pandas", "pyarrow", "polars", "datasets") if name in sys.modules]

    fresh = cluster.spawn(Runner)()
    made = fresh.one(Runner.echo)({"x": [1], "other": Exception()})
    assert fresh.map(Runner.apply)(made, loaded).result() == []


# The property. A recipe makes a nest from the numbers of its rows, and so also what each rank should see.

COLUMNS = {
    "list": list,
    "array": lambda ids: np.array(ids, int).reshape(-1, 1).repeat(2, 1),
    "objects": lambda ids: np.array(ids, object),
    "masked": lambda ids: np.ma.masked_equal(np.array(ids, int), 1),
    "list with state": lambda ids: TemperedList(ids, 0.2),
    **KINDS,
}
SEQUENCES = {"tuple": tuple, "deque": deque, "keys": lambda ids: dict.fromkeys(ids).keys()}
CONTAINERS = {
    "dict": lambda left, right: {"left": left, "right": right},
    "OrderedDict": lambda left, right: OrderedDict(right=right, left=left),
    "UserDict with state": lambda left, right: TemperedUserDict({"left": left, "right": right}, 0.2),
    "named tuple": Pair,
    "dataclass": Episode,
}
recipes = st.recursive(
    st.sampled_from([*COLUMNS, "scalar", "whole", *SEQUENCES]),
    lambda inner: st.tuples(st.sampled_from(list(CONTAINERS)), inner, inner),
    max_leaves=4,
)


def build(recipe, ids, shared):
    """`shared` says what becomes of a value that is not rows."""
    if isinstance(recipe, tuple):
        return CONTAINERS[recipe[0]](*(build(part, ids, shared) for part in recipe[1:]))
    if recipe in ("scalar", "whole"):
        return shared(0.5 if recipe == "scalar" else ["a", "b", "c"])
    return SEQUENCES[recipe](ids or [0]) if recipe in SEQUENCES else COLUMNS[recipe](ids)


def contents(value):
    if isinstance(value, Episode):
        held = [contents(value.steps), contents(value.source)]
    elif isinstance(value, Pair):
        held = list(map(contents, value))
    elif isinstance(value, dict | TemperedUserDict):
        held = [(key, contents(item)) for key, item in value.items()]
    elif isinstance(value, np.ndarray):
        held = value.dtype, value.shape, value.tolist()
    else:
        held = value if isinstance(value, list | float | PerRank) else cells(value)
    return type(value), held, getattr(value, "temperature", None)


def has_sequence(recipe):
    return any(map(has_sequence, recipe[1:])) if isinstance(recipe, tuple) else recipe in SEQUENCES


@dataclass
class Cut:
    count: int
    ranks: int
    options: dict


@st.composite
def cuts(draw):
    together = draw(st.integers(1, 2))
    count = together * draw(st.integers(0, 5))
    cost = draw(st.none() | st.lists(st.integers(0, 9), min_size=count, max_size=count))
    options = {"uneven": draw(st.sampled_from(["allow", "pad"])), "cost": cost, "together": together}
    return Cut(count, draw(st.integers(1, 3)), options)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(recipes, cuts(), st.sampled_from(["value", "one", "map"]))
def test_the_identity_gives_the_same_rows_or_a_refusal(mesh, recipe, cut, source):
    def make(ids):
        return ids, build(recipe, ids, lambda value: whole(value) if isinstance(value, list) else value)

    def keep(piece):
        sys.modules["data_actors"].seen = piece, context().padding
        return piece

    def run():
        if source == "value":
            batch = make(ids)
        elif source == "one":
            batch = mesh.one(Runner.apply)(ids, make)
        else:
            batch = mesh[:2].map(Runner.apply)(rows(ids, cost=[row * 3 % 4 for row in ids]), make)
        return part.map(Runner.apply)(rows(batch, **cut.options), keep).result()

    ids, part = list(range(cut.count)), mesh[: cut.ranks]
    if has_sequence(recipe):
        if source != "map":  # in a result, a tuple is `loss, accuracy`
            with pytest.raises(TypeError, match=r"list\(x\).*shoal\.whole\(x\)"):
                run()
        return

    def given_to_ranks(value):
        return PerRank([value] * 2) if source == "map" else value

    back = run()
    expected = build(recipe, ids, lambda value: PerRank([given_to_ranks(value)] * cut.ranks))
    assert (back[0], contents(back[1])) == (ids, contents(expected))
    real = []
    for (own, nest), padding in part.all(Runner.run)(lambda _: sys.modules["data_actors"].seen).result():
        assert contents(nest) == contents(build(recipe, own, given_to_ranks))
        real += own[: len(own) - padding]
    assert sorted(real) == ids
