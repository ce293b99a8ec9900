"""Cutting batches by rows and joining results."""

from collections import ChainMap, OrderedDict, UserDict, defaultdict

import numpy as np
import pytest
from data_actors import Episode, Labelled, Pair, Runner, Scaled, Size

import shoal
from shoal import PerRank, context, rows


@pytest.fixture(scope="module")
def grid(cluster):
    return cluster.spawn(Runner, {"dp": 2, "tp": 2})()


@pytest.fixture(scope="module")
def mesh(grid):
    return grid[:]


@pytest.mark.parametrize("count", [0, 1, 2, 10])
@pytest.mark.parametrize("two_axes", [False, True])
def test_the_same_rows_come_back_in_order(mesh, grid, two_axes, count):
    mesh, along = (grid, "dp") if two_axes else (mesh, None)
    batch = {"x": np.arange(count * 3).reshape(count, 3), "text": [f"row {row}" for row in range(count)]}

    back = mesh.map(Runner.echo, along)(batch).result()
    np.testing.assert_array_equal(back["x"], batch["x"], strict=True)
    assert back["text"] == batch["text"]

    sizes = mesh.all(Runner.apply)(rows(batch, along), lambda piece: len(piece["x"])).result()
    assert len(sizes) == 4
    assert max(sizes) - min(sizes) <= 1


def test_each_ranks_metrics_are_kept(mesh):
    def score(piece):
        rank = context().rank
        return {"rows": piece, "seconds": 1 + rank * 1e-9, "metrics": {f"key{rank % 2}": rank}}

    assert mesh.map(Runner.apply)([1, 2, 3, 4], score).result() == {
        "rows": [1, 2, 3, 4],
        "seconds": PerRank(1 + rank * 1e-9 for rank in range(4)),
        "metrics": {"key0": PerRank([0, None, 2, None]), "key1": PerRank([None, 1, None, 3])},
    }


def test_what_cannot_be_rows_goes_to_every_rank_whatever_its_length(mesh):
    rest = {
        "text": "abcd",
        "bytes": bytearray(4),
        "set": {1, 2, 3, 4},
        "0d": np.array(4),
        "dtype": np.dtype("f4"),
        "record": Pair(1, 2),
        "mapping": ChainMap({"lr": 0.5}),
        "earlier": (PerRank([1, 2, 3, 4]), PerRank("abcd")),
    }
    pieces = mesh.all(Runner.echo)(rows({"x": [0, 1, 2, 3], **rest})).result()
    assert pieces == [{"x": [rank], **rest} for rank in range(4)]


def test_a_scalar_result_is_kept_per_rank(mesh):
    result = mesh.map(Runner.apply)(list(range(6)), len).result()
    assert type(result) is PerRank
    assert result == (2, 2, 1, 1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda column: (column, (column,)),
        lambda column: {"a": {"b": {1: column}}, "empty": {}},
        lambda column: Pair(column, Pair(column, ())),
        lambda column: Episode(column, Episode(column, column)),
        lambda column: OrderedDict(b=column, a=column),
        lambda column: UserDict(a=column),
        lambda column: defaultdict(list, a=column),
    ],
)
def test_structure_keeps_its_types(mesh, wrap):
    batch = wrap([[1], [2, 3], {"four": 4}])
    pieces = mesh.all(Runner.echo)(rows(batch)).result()
    assert repr(pieces) == repr([wrap([[1]]), wrap([[2, 3]]), wrap([{"four": 4}]), wrap([])])
    assert repr(mesh.map(Runner.echo)(batch).result()) == repr(batch)


def test_post_init_does_not_run_again(mesh):
    assert mesh.map(Runner.echo)(Scaled([1, 2, 3])).result().values == [2, 4, 6]


def test_an_enum_of_dataclasses_is_a_value(mesh):
    assert mesh.map(Runner.echo)(([1], Size.SMALL)).result() == ([1], PerRank([Size.SMALL] * 4))


def test_a_dict_class_that_cannot_be_rebuilt_does_not_lose_rows_silently(mesh):
    with pytest.raises(TypeError, match=r"Labelled.*register_batch"):
        mesh.map(Runner.echo)(Labelled("train", x=[1, 2])).result()


def objects(*items):
    return np.fromiter(items, object, len(items))


@pytest.mark.parametrize(
    "column",
    [
        np.arange(30.0).reshape(5, 6)[::-1, ::-2],
        np.asfortranarray(np.arange(30).reshape(5, 3, 2)),
        np.broadcast_to(np.arange(3), (5, 3)),
        np.zeros((5, 0, 2)),
        np.array(["a", "bcd", "", "é", "f"]),
        np.array(["a", "bcd", "", "é", "f"], np.dtypes.StringDType()),
        np.arange(5).astype("datetime64[s]"),
        np.arange(5, dtype=">i4"),
        np.array([(row, [row, 0.5]) for row in range(5)], [("id", "i2"), ("at", "f8", 2)]),
        np.array([(row, {row}) for row in range(5)], [("id", "i2"), ("seen", "O")]),
        np.rec.fromarrays([np.arange(5), np.arange(5.0)], names="a,b"),
        np.ma.masked_equal(np.arange(5), 3),
        objects({"a": 1}, [1, 2], None, "text", np.array([7])),
    ],
    ids=lambda column: f"{type(column).__name__}-{column.dtype}",
)
def test_numpy_arrays_arrive_whole_and_by_rows(mesh, column):
    whole = mesh.one(Runner.echo)(column)
    padded = mesh.map(Runner.echo)(rows(column, uneven="pad", cost=[1, 5, 2, 4, 3]))
    for future in whole, padded, mesh[:3].map(Runner.echo)(padded):
        back = future.result()
        assert (type(back), back.dtype, back.shape) == (type(column), column.dtype, column.shape)
        assert repr(back.tolist()) == repr(column.tolist())
        assert back.flags.writeable


def test_strings_of_different_widths_join(mesh):
    joined = mesh.map(Runner.apply)([1, 2, 3, 4], lambda piece: np.array(["x" * piece[0]])).result()
    assert joined.tolist() == ["x", "xx", "xxx", "xxxx"]


def test_results_may_have_any_number_of_rows(mesh):
    joined = mesh.map(Runner.apply)(
        [0, 3, 0, 1, 2], lambda piece: np.array([n for n in piece for _ in range(n)])
    )
    np.testing.assert_array_equal(joined.result(), np.array([3, 3, 3, 1, 2, 2]), strict=True)


@pytest.mark.parametrize("nothing", [None, [], {}, {"x": []}, {"x": np.empty(0)}])
def test_a_rank_with_no_rows_need_not_know_the_structure(mesh, nothing):
    def keep_twos(piece):
        return {"x": np.array([piece])} if piece == [2] else nothing

    assert mesh.map(Runner.apply)([1, 2], keep_twos).result()["x"].tolist() == [[2]]


@pytest.mark.parametrize("method", [Runner.apply, Runner.apply_async])
def test_a_method_can_tell_padding_from_data(mesh, method):
    seen = mesh.all(method)(rows([0, 1, 2, 3, 4], uneven="pad"), lambda piece: (piece, context().padding))
    assert seen.result() == [([0, 1], 0), ([2, 2], 1), ([3, 3], 1), ([4, 4], 1)]
    assert mesh.all(method)(None, lambda _: context().padding).result() == [0] * 4


@pytest.mark.parametrize("make", [list, lambda items: objects(*items)])
def test_changing_a_padding_row_leaves_the_real_one_alone(mesh, make):
    def count(piece):
        for row in piece:
            row["visits"] += 1
        return piece

    batch = make([{"visits": 0} for _ in range(5)])
    for source in batch, mesh.one(Runner.echo)(batch):
        assert list(mesh.map(Runner.apply)(rows(source, uneven="pad"), count).result()) == [{"visits": 1}] * 5


def test_cost_may_name_a_nested_column(mesh):
    batch = {"id": list("abcd"), "info": {"tokens": np.array([9, 1, 1, 7])}}
    pieces = mesh[:2].all(Runner.echo)(rows(batch, cost="info.tokens")).result()
    assert [piece["id"] for piece in pieces] == [["a"], ["b", "c", "d"]]


def test_other_arguments_of_map_are_whole_unless_marked(grid):
    joined = grid.map(Runner.apply, "dp")(
        [1, 2], lambda piece, whole, cut: [(piece, whole, cut)], [3, 4], cut=rows([5, 6])
    )
    assert joined.result() == [([1], [3, 4], [5]), ([2], [3, 4], [6])]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda piece: {"x": np.zeros((1, piece[0]))}, r"column 'x'.*shape \(1,\).*group 1.*shape \(2,\)"),
        (lambda piece: np.zeros(1, "f4" if piece == [1] else "f8"), "float32.*float64"),
        (lambda piece: piece if piece == [1] else 7, "a list.*int"),
        (lambda piece: (piece,) * piece[0], "a tuple of 1.*a tuple of 2"),
        (lambda piece: {"x": piece} if piece == [1] else "failed", "a dict.*a str"),
    ],
)
def test_results_that_cannot_be_joined_say_why(mesh, answer, message):
    with pytest.raises(shoal.Error, match=message):
        mesh.map(Runner.apply)([1, 2, 3, 4], answer).result()


@pytest.mark.parametrize(
    ("has", "lacks", "name"),
    [
        ({"bonus": [7]}, {}, "bonus"),
        ({"bonus": np.ones(1)}, {"bonus": None}, "bonus"),
        ({"extra": {"bonus": [7]}}, {"extra": {}}, "extra.bonus"),
        ({"extra": Pair([7], 1)}, {"extra": None}, "extra.left"),
    ],
)
def test_a_column_that_one_ranks_rows_lack_is_refused(mesh, has, lacks, name):
    made = mesh[:2].map(Runner.apply)([1, 2], lambda piece: (has if piece == [2] else lacks) | {"id": piece})
    for future in made, mesh.map(Runner.echo)(made), mesh.one(Runner.echo)(shoal.after(made)):
        with pytest.raises(shoal.Error, match=f"'{name}'.*group 0 lacks it, but has rows in 'id'"):
            future.result()


def test_a_list_of_something_else_may_be_empty_on_some_ranks(mesh):
    joined = mesh.map(Runner.apply)(
        [1, 2, 3], lambda piece: {"id": piece, "odd": [n for n in piece if n % 2]}
    )
    assert joined.result() == {"id": [1, 2, 3], "odd": [1, 3]}


def test_a_rank_with_no_rows_may_give_its_metrics_alone(mesh):
    joined = mesh[:2].map(Runner.apply)(
        [1], lambda piece: {"n": len(piece)} | ({"id": piece} if piece else {})
    )
    assert joined.result() == {"n": (1, 0), "id": [1]}


def test_a_tuple_of_metrics_is_kept_per_rank_and_can_be_fed_on(mesh):
    made = mesh[:2].map(Runner.apply)(rows([1, 2], cost=[1, 9]), lambda piece: (piece, (piece[0], 0.5)))
    metrics = (PerRank([2, 1]), PerRank([0.5, 0.5]))
    assert made.result() == ([1, 2], metrics)
    for batch in made, made.result():
        assert mesh[:2].all(Runner.echo)(rows(batch)).result() == [([1], metrics), ([2], metrics)]


def test_a_masked_array_keeps_its_fill_value(mesh):
    masked = np.ma.array([1, 2, 3, 4, 5], mask=[0, 1, 0, 0, 1], fill_value=-1)
    assert mesh.map(Runner.echo)(rows(masked, uneven="pad")).result().filled().tolist() == [1, -1, 3, 4, -1]


def test_values_of_different_structure_with_no_rows_are_kept_per_rank(mesh):
    joined = mesh[:2].map(Runner.apply)([1, 2], lambda piece: {"shape": (0,) * piece[0]})
    assert joined.result() == {"shape": PerRank([(0,), (0, 0)])}


@pytest.mark.parametrize("options", [{"uneven": "pad"}, {"cost": [1] * 7}])
def test_dropping_rows_after_padding_or_balancing_fails(mesh, options):
    dropped = mesh.map(Runner.apply)(rows(list(range(7)), **options), lambda piece: [n for n in piece if n])
    with pytest.raises(shoal.Error, match="same whole number"):
        dropped.result()
