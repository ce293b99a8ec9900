import os
import signal

import pytest
from prelude import error_of, spawn, touch, wait_for
from serving_actors import Member, hang, mark, pids_in, rank, until

import shoal


def test_growing_and_shrinking(spawn):
    pool = spawn(2).pool()
    pool.resize(4).result()
    places = pool.all(Member.run)(lambda: (rank(), shoal.context().coords, os.environ["RANK"])).result()
    assert places == [(index, {"rank": index}, str(index)) for index in range(4)]
    pool.resize(1).result()
    assert (len(pool), pool.all(Member.run)(rank).result()) == (1, [0])
    spawn().one(Member.run)(lambda: pool.resize(3).result()).result()
    assert (len(pool), pool.all(Member.run)(rank).result()) == (3, [0, 1, 2])


def test_an_added_member_has_the_shape_of_the_others_and_is_replaced_too(spawn):
    pool = spawn({"dp": 1, "tp": 2}).pool("dp")
    pool.resize(2).result()

    def place():
        return os.getpid(), rank(), shoal.context().coords, os.environ["RANK"], os.environ["WORLD_SIZE"]

    pid, *rest = pool.all(Member.run)(place).result()[1]
    assert rest == [2, {"dp": 1, "tp": 0}, "0", "2"]
    os.kill(pid, signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{pid}"))
    until(lambda: not error_of(both := pool.all(Member.run)(place)) and len(both.result()) == 2)
    assert list(pool.all(Member.run)(place).result()[1][1:]) == rest


def test_a_leaver_finishes_its_calls_first(spawn, tmp_path):
    pool = spawn(2).ready().pool()
    calls = [pool.call(Member.run, key=key)(wait_for, tmp_path / "go") for key in (0, 1, 0, 1)]
    shrunk = pool.resize(1)
    until(lambda: len(pool) == 1)
    assert not shrunk.done()
    touch(tmp_path / "go")
    shrunk.result()
    assert [call.result() for call in calls] == [None] * 4
    errors = [error_of(pool.call(Member.note, key=key)("")) for key in (0, 1)]
    assert [type(error) for error in errors if error] == [shoal.KeyMoved]


def test_a_leaver_runs_its_keys_waiting_calls_in_order(spawn, tmp_path):
    pool = spawn(2).ready().pool()
    by_rank = {pool.call(Member.run, key=key)(rank).result(): key for key in "ab"}
    for index, key in by_rank.items():
        pool.call(Member.run, key=key)(wait_for, tmp_path / f"go{index}")
    first = pool.call(Member.run, key="new")(lambda: mark(tmp_path / "pid") or wait_for(tmp_path / "go0"))
    note = pool.call(Member.note, key="new")
    before_it_was_bound = note("before")
    touch(tmp_path / "go1")
    pids_in(tmp_path / "pid")
    note("after")
    log, shrunk = pool.call(Member.get, key="new")("log"), pool.resize(1)
    until(lambda: len(pool) == 1)
    touch(tmp_path / "go0")
    assert [error_of(call) for call in (first, before_it_was_bound, shrunk)] == [None] * 3
    assert log.result() == ["before", "after"]


def test_a_member_can_wait_for_the_resize_that_makes_it_leave(spawn):
    pool = spawn(3).ready().pool()
    assert pool.all(Member.run)(lambda: pool.resize(1).result()).result(20) == [None] * 3
    assert pool.all(Member.run)(rank).result() == [0]


def test_a_leaver_that_is_still_starting_finishes_a_call_to_all(spawn, tmp_path):
    pool = spawn(2, lambda: rank() == 1 and wait_for(tmp_path / "go")).pool()
    ranks, shrunk = pool.all(Member.run)(rank), pool.resize(1)
    until(lambda: len(pool) == 1)
    touch(tmp_path / "go")
    assert ranks.result() == [0, 1]
    shrunk.result()


def test_a_member_that_dies_at_every_start_fails_the_pool(spawn, tmp_path):
    def start():
        mark(tmp_path / "starts")
        raise OSError("no such model")

    pool = spawn(start=start, name="broken").pool()
    for _ in range(2):
        error = error_of(pool.call(Member.note)(""))
        assert "pool 'broken' has failed: member 0 ended before it was ready, 3 times" in str(error)
        assert "OSError: no such model" in str(error)
        assert error.started is False
    assert len(pids_in(tmp_path / "starts")) == 3


def test_a_start_that_fails_once_is_tried_again_and_spares_the_others(spawn, tmp_path):
    def start():
        if rank() == 1 and not (tmp_path / "failed").exists():
            wait_for(tmp_path / "go")
            touch(tmp_path / "failed")
            raise OSError("a passing fault")

    pool = spawn(2, start).pool()
    first = pool.call(Member.note)("").result()
    touch(tmp_path / "go")
    until(lambda: pool.call(Member.run)(rank).result() == 1)
    assert pool.all(Member.note)("").result()[0] == first


def test_members_that_cannot_be_added_fail_the_resize_alone(spawn):
    pool = spawn(start=lambda: 1 / (rank() - 1)).pool()
    with pytest.raises(shoal.Error, match=r"(?s)cannot grow: member 1 ended.*ZeroDivisionError"):
        pool.resize(2).result()
    assert (len(pool), pool.call(Member.run)(rank).result()) == (1, 0)
    with pytest.raises(ValueError, match="gave each rank its own value"):
        spawn(1, shoal.each([None])).pool().resize(2).result()
    with pytest.raises(ValueError, match="a whole number of 1 or more"):
        pool.resize(0)


def test_gpus_bound_a_pool_and_are_freed_by_shrinking(check, monkeypatch):
    def program():
        pool = spawn(2, gpus=1).pool()
        error = error_of(pool.resize(4))
        assert isinstance(error, shoal.PlacementError), error
        pool.resize(1).result()
        other = spawn(2, gpus=1).ready()
        assert isinstance(error_of(pool.resize(2)), shoal.PlacementError)
        other.stop()
        pool.resize(3).result()
        assert sorted(pool.all("run")(os.getenv, "CUDA_VISIBLE_DEVICES").result()) == ["0", "1", "2"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    check(program)


def test_a_restart_of_the_mesh_gives_the_pool_the_new_workers(spawn):
    mesh = spawn(2)
    pool, before = mesh.pool(), mesh.all(Member.note)("").result()
    mesh.restart()
    after = mesh.all(Member.note)("").result()
    until(lambda: pool.all(Member.note)("").result() == after)
    assert not set(before) & set(after)


@pytest.mark.parametrize("has_left", [False, True])
def test_a_restart_of_the_mesh_does_not_bring_back_a_leaver(spawn, tmp_path, has_left):
    mesh = spawn(2).ready()
    pool = mesh.pool()
    hangs = [] if has_left else [pool.call(Member.run)(hang, tmp_path / "pids") for _ in range(2)]
    if hangs:
        pids_in(tmp_path / "pids", 2)
    shrunk = pool.resize(1)
    until(shrunk.done if has_left else lambda: len(pool) == 1)
    mesh.restart()
    shrunk.result()
    assert all(map(error_of, hangs))
    assert error_of(mesh[1].one(Member.note)(""))
    assert pool.call(Member.run)(rank).result() == 0


def test_stopping_the_mesh_ends_the_pool_and_its_added_members(spawn):
    mesh = spawn()
    pool = mesh.pool()
    pool.resize(2).result()
    pids = pool.all(Member.note)("").result()
    mesh.stop()
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    with pytest.raises(shoal.Cancelled, match="was stopped with its mesh"):
        pool.call(Member.note)("").result()


def test_replaced_counts_deaths_and_not_leavers_and_waits_for_no_resize(spawn, tmp_path):
    pool = spawn(2, lambda: rank() == 2 and wait_for(tmp_path / "go")).ready().pool()
    assert pool.replaced == 0
    assert isinstance(error_of(pool.call(Member.run)(os._exit, 1)), shoal.WorkerDied)
    until(lambda: pool.replaced)
    grown = pool.resize(3)
    assert spawn().one(Member.run)(lambda: pool.replaced).result() == 1
    touch(tmp_path / "go")
    grown.result()
    pool.resize(1).result()
    assert pool.replaced == 1


def test_a_pool_is_found_by_its_meshs_name_whatever_it_was_made_with(spawn):
    pool = spawn({"dp": 2, "tp": 1}, name="engines").ready().pool("dp", limit=4)
    shoal.find("engines").pool().resize(1).result()
    error_of(pool.call(Member.run)(os._exit, 1))
    until(lambda: pool.replaced)
    shoal.find("engines").pool().resize(3).result()
    assert len(pool) == 3
