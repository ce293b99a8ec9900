"""Layouts. Each row of the table of dispatch modes in docs/batches.md is a test here."""

import threading

import pytest
from data_actors import Runner

from shoal import Layout, context, each, rows


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, {"dp": 2, "pp": 2})()


@pytest.fixture
def tag():
    return lambda piece: [(context().rank, row) for row in piece]


def test_broadcast(mesh):
    assert mesh.all(Runner.echo)([1, 2]).result() == [[1, 2]] * 4


def test_one_value_for_each_rank(mesh):
    assert mesh.all(Runner.echo)(each(list("abcd"))).result() == list("abcd")


def test_split_and_join(mesh, tag):
    assert mesh.map(Runner.apply, "dp")(list("abc"), tag).result() == [(0, "a"), (0, "b"), (2, "c")]


def test_split_without_joining(mesh):
    assert mesh.all(Runner.echo)(rows([1, 2, 3], "pp")).result() == [[1, 2], [3], [1, 2], [3]]


def test_rank_zero_alone(mesh, tag):
    assert mesh[0].one(Runner.apply)("a", tag).result() == [(0, "a")]


def test_all_run_and_rank_zero_answers(mesh):
    def mark(actor):
        actor.marked = True
        return context().rank

    layout = Layout([0] * len(mesh), [rank == 0 for rank in range(len(mesh))])
    assert mesh.one(Runner.run, layout)(mark).result() == 0
    assert mesh.all(Runner.run)(lambda actor: actor.marked).result() == [True] * 4


def test_layouts_that_workers_report(mesh, tag):
    def report(_, name):
        rank = context().rank
        return {"train": (10 - rank % 2, rank >= 2), "generate": (rank, True)}[name]

    train = Layout(*zip(*mesh.all(Runner.run)(report, "train").result(), strict=True))
    generate = Layout(*zip(*mesh.all(Runner.run)(report, "generate").result(), strict=True))
    assert mesh.map(Runner.apply, train)(list("ab"), tag).result() == [(3, "a"), (2, "b")]
    assert mesh.map(Runner.apply, generate)(list("ab"), tag).result() == [(0, "a"), (1, "b")]


@pytest.mark.parametrize("from_future", [False, True])
def test_only_the_first_rank_of_each_group_is_fed(mesh, from_future):
    batch = mesh[0].one(Runner.echo)([1, 2]) if from_future else [1, 2]
    layout = Layout.of(mesh, "dp", feed_first=True)
    assert mesh.all(Runner.echo)(rows(batch, layout)).result() == [[1], None, [2], None]
    assert mesh.map(Runner.echo, layout)(batch).result() == [1, 2]


def test_the_first_stage_is_fed_and_the_last_answers(mesh):
    layout = Layout.of(mesh, "dp", answers={"pp": -1}, feed_first=True)
    joined = mesh.map(Runner.apply, layout)(
        rows([1, 2, 3], uneven="pad"), lambda piece: [(context().rank, piece)] * 2
    )
    assert joined.result() == [(1, None), (1, None), (3, None)]


def test_rows_must_divide(mesh):
    assert mesh.map(Runner.echo, "dp")(rows([1, 2], uneven="error")).result() == [1, 2]
    with pytest.raises(ValueError, match="3 rows do not divide evenly over 2"):
        mesh.map(Runner.echo, "dp")(rows([1, 2, 3], uneven="error"))


def test_padding_with_a_loss_mask(mesh):
    def loss(piece):
        return sum(piece[: len(piece) - context().padding]), len(piece)

    assert mesh.map(Runner.apply, "dp")(rows([1, 2, 4], uneven="pad"), loss).result() == ((3, 4), (2, 2))


def test_groups_balanced_by_tokens_with_the_order_restored(mesh, tag):
    cut = rows(list("aabbcc"), cost=[1, 1, 9, 9, 2, 2], together=2)
    assert mesh.map(Runner.apply, "dp")(cut, tag).result() == list(
        zip([2, 2, 0, 0, 2, 2], "aabbcc", strict=True)
    )


def test_results_stay_on_workers(mesh, tag):
    made = mesh.map(Runner.apply, "dp")(list("ab"), tag)
    assert mesh.map(Runner.apply, "pp")(made, tag).result() == [(0, (0, "a")), (1, (2, "b"))]


def test_the_least_busy_group(mesh):
    assert mesh.one(Runner.run, "dp")(lambda _: context().coords["pp"]).result() == 0


def test_a_replicas_result_is_dropped_before_it_is_pickled(mesh):
    joined = mesh.map(Runner.apply, "dp")(
        [1, 2], lambda piece: threading.Lock() if context().coords["pp"] else piece
    )
    assert joined.result() == [1, 2]


def test_a_replicas_error_is_kept(mesh):
    with pytest.raises(ZeroDivisionError):
        mesh.map(Runner.apply, "dp")([1, 2], lambda piece: [1 / (context().rank - 3)]).result()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda mesh: Layout([0, 0], [True]), ValueError, "2 ranks in `group` but 1 in `answers`"),
        (lambda mesh: Layout([0, 0], [True, True]), ValueError, "in group 0, 2 do"),
        (lambda mesh: Layout([0, 1], [True, False]), ValueError, "in group 1, 0 do"),
        (lambda mesh: Layout([0, 1], [True, True], [True, False]), ValueError, "no rank in group 1 is fed"),
        (lambda mesh: Layout.of(mesh, "tp"), ValueError, "no axis 'tp'"),
        (lambda mesh: Layout.of(mesh, "dp", answers={"dp": 0}), ValueError, "cannot name 'dp'"),
        (lambda mesh: Layout.of(mesh, "dp", answers={"pp": 2}), IndexError, "pp=2 is outside"),
        (lambda mesh: mesh.map(Runner.echo, Layout([0], [True])), ValueError, "has 1 ranks, but mesh"),
        (lambda mesh: mesh.map(Runner.echo, 0), TypeError, "an axis name or a Layout"),
        (lambda mesh: mesh.map(Runner.echo)([1]), ValueError, "say which one"),
        (lambda mesh: mesh.map(Runner.echo, "dp")(rows([1], "pp")), ValueError, "goes along 'dp'"),
    ],
)
def test_a_bad_layout_is_refused(mesh, make, error, message):
    with pytest.raises(error, match=message):
        make(mesh)
