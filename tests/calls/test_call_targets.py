"""Which ranks a call reaches: slices, `one`, and handles used in workers."""

import os

import pytest
from call_actors import Async, Plain, rank

import shoal


def ranks_of(mesh):
    return mesh.all(Plain.rank)().result()


@pytest.mark.parametrize(
    ("part", "ranks", "shape"),
    [
        (lambda grid: grid.slice(dp=1), [2, 3], {"tp": 2}),
        (lambda grid: grid.slice(tp=-1), [1, 3], {"dp": 2}),
        (lambda grid: grid.slice(dp=slice(1, None)), [2, 3], {"dp": 1, "tp": 2}),
        (lambda grid: grid.slice(dp=slice(None, None, -1)).slice(tp=0), [2, 0], {"dp": 2}),
        (lambda grid: grid.slice(dp=1, tp=0), [2], {"rank": 1}),
        (lambda grid: grid.slice(), [0, 1, 2, 3], {"dp": 2, "tp": 2}),
        (lambda grid: grid[-1], [3], {"rank": 1}),
        (lambda grid: grid[1::2], [1, 3], {"rank": 2}),
        (lambda grid: grid[[3, 0, 2]][1:], [0, 2], {"rank": 2}),
    ],
)
def test_slices(grid, part, ranks, shape):
    part = part(grid)
    assert (ranks_of(part), len(part), part.shape) == (ranks, len(ranks), shape)


def test_each_follows_the_order_of_the_slice(four):
    four[[2, 0]].all(Plain.note)(shoal.each(["a", "b"]))
    assert four.all(Plain.take_log)().result() == [["b"], [], ["a"], []]


def test_one_takes_turns_among_idle_ranks(four):
    assert sorted(four.one(Plain.rank)().result() for _ in range(8)) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_one_avoids_busy_ranks(four, gate):
    four[[0, 1, 3]].all(Plain.hold)(gate)
    assert {four.one(Plain.rank)().result() for _ in range(8)} == {2}


def test_one_runs_a_whole_idle_group_and_its_first_rank_answers(grid, gate):
    grid[1].all(Plain.hold)(gate)
    assert grid.one(Plain.rank, "dp")().result() == 2
    grid.one(Plain.note, "dp")("x").result()
    gate.open()
    assert grid.all(Plain.take_log)().result() == [[], [], ["x"], ["x"]]


def test_one_reports_the_error_of_a_rank_that_does_not_answer(grid):
    with pytest.raises(ZeroDivisionError):
        grid.one(Plain.run, "dp")(lambda: 1 / (1 - rank() % 2)).result()


def test_one_skips_dead_ranks_until_none_is_left(spawn):
    mesh = spawn(Plain, 2)()
    with pytest.raises(shoal.WorkerDied):
        mesh[0].one(Plain.run)(os._exit, 1).result()
    assert [mesh.one(Plain.rank)().result() for _ in range(4)] == [1] * 4
    for _ in range(2):
        with pytest.raises(shoal.WorkerDied):
            mesh.one(Plain.run)(os._exit, 1).result()


def test_a_worker_uses_every_verb_on_a_mesh_that_it_is_given(four, grid):
    def use(mesh):
        return (
            mesh.ready().slice(tp=1).all(Plain.rank)().result(),
            mesh.one(Plain.note, "dp")(shoal.after(mesh[3].one("rank")())).result(),
            mesh.map(Plain.note, "dp")([1, 2, 3]).result(),
            list(mesh.stream(Plain.count, "dp")(40)),
        )

    assert four.one(Plain.run)(use, grid).result() == ([1, 3], 3, [1, 2, 3], list(range(40)))


def test_find_works_in_the_driver_and_in_workers_and_its_handle_can_come_back(four, grid):
    assert ranks_of(shoal.find("grid")) == [0, 1, 2, 3]
    returned = four.one(Plain.run)(lambda: shoal.find("grid").slice(dp=1)).result()
    assert ranks_of(returned) == [2, 3]


def test_a_constructor_can_find_and_call_an_earlier_mesh(spawn, four):
    class Client(Plain):
        def __init__(self):
            super().__init__(ranks_of(shoal.find("four")))

    assert spawn(Client)().one(Plain.constructed_with)().result() == (([0, 1, 2, 3],), {})


def test_default_names_are_distinct_and_a_stopped_mesh_is_not_found(spawn):
    first, second = spawn(Async)(), spawn(Async)()
    assert (first.name, second.name) == ("async", "async-2")
    second.stop()
    with pytest.raises(shoal.Error, match="no running mesh"):
        shoal.find("async-2")


def test_only_the_driver_stops_a_mesh(four, grid):
    with pytest.raises(shoal.Error, match="only the driver"):
        four.one(Plain.run)(lambda mesh: mesh.stop(), grid).result()


@pytest.mark.parametrize(
    "wait",
    [
        lambda own: own.all(Plain.rank)().result(),
        lambda own: own[0].one(Plain.rank)().result(timeout=60),
        lambda own: list(own[0].stream(Plain.count)(1)),
        lambda own: list(shoal.as_completed([own.all(Plain.rank)()])),
        lambda own: own[1].one(Plain.note)(shoal.after(own[0].one(Plain.rank)())).result(),
        lambda own: own.ready(),
    ],
)
def test_waiting_on_oneself_is_an_error(four, wait):
    with pytest.raises(shoal.Error, match="must run itself"):
        four[0].one(Plain.run)(wait, four).result()
    assert ranks_of(four) == [0, 1, 2, 3]


def test_a_worker_can_queue_a_call_to_itself_and_wait_on_its_peers(four):
    def call_own_mesh(own):
        own[0].one(Plain.note)("later")
        return {own.one(Plain.rank)().result() for _ in range(8)}

    assert four[0].one(Plain.run)(call_own_mesh, four).result() == {1, 2, 3}
    assert four[0].one(Plain.take_log)().result() == ["later"]
