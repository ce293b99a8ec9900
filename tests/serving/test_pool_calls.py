import asyncio
import dataclasses
import math
import os
import signal
import time
import uuid
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from prelude import cluster, error_of, spawn, touch, wait_for
from serving_actors import Member, hang, hang_async, mark, pids_in, rank, until

import shoal
from shoal._client import keys


def test_calls_go_round_a_member_that_hangs(spawn, tmp_path):
    pool = spawn(2).pool()
    stuck = pool.call(Member.run)(wait_for, tmp_path / "go")
    pids = {future.result() for future in [pool.call(Member.note)(index) for index in range(19)]}
    assert len(pids) == 1
    assert not stuck.done()
    touch(tmp_path / "go")
    stuck.result()


def test_one_hang_among_twenty_calls_fails_one(spawn, tmp_path):
    call = spawn(2).ready().pool().call(Member.run, deadline=0.3)
    futures = [call(hang, tmp_path / "pid") if index == 3 else call(abs, index) for index in range(20)]
    error = error_of(futures.pop(3))
    assert isinstance(error, shoal.DeadlineExceeded)
    assert isinstance(error, shoal.WorkerDied)
    assert error.started
    assert "overrunning its deadline of 0.3 s" in str(error)
    assert [future.result() for future in futures] == [index for index in range(20) if index != 3]


def test_a_deadline_cancels_an_async_call_and_spares_its_member(spawn, tmp_path):
    pool = spawn().pool()
    with pytest.raises(shoal.DeadlineExceeded) as late:
        pool.call(Member.run_async, deadline=0.05)(hang_async, tmp_path / "pid").result()
    assert "in hang_async" in late.value.__notes__[0]
    assert pool.call(Member.get)("log").result() == ["cancelled"]


def test_a_deadline_kills_a_member_whose_async_call_will_not_end(spawn, tmp_path):
    async def blocks(file):
        hang(file)

    pool = spawn().pool()
    with pytest.raises(shoal.WorkerOverran):
        pool.call(Member.run_async, deadline=0.05)(blocks, tmp_path / "pid").result()
    assert pool.call(Member.note)("").result() not in pids_in(tmp_path / "pid")


def test_the_wait_for_a_member_is_no_part_of_the_deadline(spawn):
    pool = spawn().pool()
    first = pool.call(Member.run)(time.sleep, 0.7)
    assert pool.call(Member.run, deadline=0.5)(abs, -1).result() == 1
    assert first.done()


def test_a_member_runs_async_calls_up_to_the_limit(spawn):
    pool = spawn(2).ready().pool(limit=3)
    for future in [pool.call(Member.run_async)(asyncio.sleep, 0.1) for _ in range(14)]:
        future.result()
    assert pool.all(Member.get)("most_open").result() == [3, 3]


def test_a_call_behind_a_blocked_loop_goes_to_another_member(spawn, tmp_path):
    async def blocks_later():
        await asyncio.sleep(0.001)
        mark(tmp_path / "pid")
        wait_for(tmp_path / "go")

    pool = spawn(2).ready().pool()
    blocker = pool.call(Member.run_async)(blocks_later)
    [blocked] = pids_in(tmp_path / "pid")
    futures = [pool.call(Member.note, key=key)("") for key in (None, 1, 1, 2, None, 3)]
    assert blocked not in [future.result() for future in futures]
    touch(tmp_path / "go")
    blocker.result()
    assert sorted(map(len, pool.all(Member.get)("log").result())) == [0, 6]


def test_a_death_fails_only_the_call_that_had_started(spawn):
    pool = spawn().pool()
    dying, waiting = pool.call(Member.run)(os._exit, 3), pool.call(Member.run)(abs, -2)
    error = error_of(dying)
    assert (type(error), error.exit_code, error.started) == (shoal.WorkerDied, 3, True)
    assert waiting.result() == 2


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_call_that_its_member_died_before_starting_runs_on_the_next(spawn, size):
    pool = spawn().pool()
    pid = pool.call(Member.note)("").result()
    os.kill(pid, signal.SIGSTOP)
    until(lambda: "T (stopped)" in open(f"/proc/{pid}/status").read())  # noqa: SIM115
    future = pool.call(Member.run)(np.sum, np.ones(size))
    os.kill(pid, signal.SIGKILL)
    assert future.result() == size


def test_equal_keys_keep_their_member_and_their_order(spawn):
    pool = spawn(3).ready().pool()
    futures = [(turn % 5, pool.call(Member.note, key=turn % 5)(turn)) for turn in range(100)]
    homes = {(key, future.result()) for key, future in futures}
    assert len(homes) == 5
    assert len({pid for _, pid in homes}) > 1
    for log in pool.all(Member.get)("log").result():
        assert sorted(log, key=lambda turn: turn % 5) == sorted(log, key=lambda turn: (turn % 5, turn))


def test_a_key_whose_member_is_lost_raises_once_and_binds_anew(spawn):
    pool = spawn(2).pool()
    call = pool.call(Member.run, key="episode")
    first = call(os.getpid).result()
    dying, waiting = call(os._exit, 1), call(os.getpid)
    assert isinstance(error_of(dying), shoal.WorkerDied)
    moved = error_of(waiting)
    assert (type(moved), moved.started) == (shoal.KeyMoved, False)
    assert "key 'episode'" in str(moved)
    assert call(os.getpid).result() != first


def test_a_released_key_is_forgotten(spawn):
    pool = spawn().pool()
    call = pool.call(Member.run, key=("a", 1))
    call(os.getpid).result()
    pool.release(("a", 1.0))
    error_of(pool.call(Member.run)(os._exit, 1))
    assert call(abs, -1).result() == 1


@dataclasses.dataclass(frozen=True)
class Episode:
    number: int


def test_keys_have_equal_text_just_if_they_are_equal():
    some = uuid.uuid4()
    values = [1, 1.0, True, np.int64(1), "1", b"1", (1,), (1.0,), 1.5, np.float64(1.5), np.str_("1"), "(1)"]
    values += [
        frozenset([1, "a"]),
        frozenset(["a", 1]),
        Episode(1),
        Episode(2),
        some,
        uuid.UUID(str(some)),
        (),
    ]
    values += [
        np.float32(1.5),
        Fraction(3, 2),
        Fraction(1, 3),
        1 / 3,
        Fraction(2**61 + 1, 2),
        2**60,
        math.inf,
    ]
    for one in values:
        for other in values:
            assert (keys.text_of(one) == keys.text_of(other)) == (other in {one}), (one, other)
    assert [keys.text_of(Decimal(text)) for text in ("1.0", "1.5", "0.1")] == ["1", "1.5", "1/10"]
    for bad in object(), [1], float("nan"):
        with pytest.raises(TypeError, match="cannot be a key"):
            keys.text_of(bad)


def test_a_member_of_several_ranks_is_replaced_whole(spawn):
    def die_on_second_rank():
        if shoal.context().coords["tp"]:
            os._exit(7)
        time.sleep(1000)

    mesh = spawn({"dp": 2, "tp": 2})
    pool, before = mesh.pool("dp"), mesh.all(Member.note)("").result()
    assert error_of(pool.call(Member.run)(die_on_second_rank)).exit_code == 7
    until(lambda: len(pool.all(Member.note)("").result()) == 2 and mesh.status()[0].pid != before[0])
    after = mesh.all(Member.note)("").result()
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, False, True, True]
    worlds = mesh.all(Member.run)(os.getenv, "WORLD_SIZE").result()
    assert worlds == ["2", "2", "4", "4"]


def test_streams_futures_and_workers_as_callers(spawn):
    pool, other = spawn(2).pool(), spawn()
    assert list(pool.stream(Member.count)(40)) == list(range(40))
    assert pool.call(Member.run)(abs, shoal.after(other.one(Member.run)(int, "-4"))).result() == 4
    ranks = other.one(Member.run)(
        lambda: {pool.call(Member.run)(rank).result() for _ in range(50)} | {len(pool)}
    )
    assert ranks.result() <= {0, 1, 2}
    assert pool.all(Member.run)(rank).result() == [0, 1]


def test_cancelling_a_call_that_waits_for_a_member(spawn, tmp_path):
    pool = spawn().pool()
    first, second = pool.call(Member.run)(wait_for, tmp_path / "go"), pool.call(Member.note)("ran")
    assert second.cancel()
    assert error_of(second).started is False
    touch(tmp_path / "go")
    first.result()
    assert pool.call(Member.get)("log").result() == []


def test_cancelling_a_running_plain_call_replaces_its_member(spawn, tmp_path):
    pool = spawn().pool()
    future = pool.call(Member.run)(hang, tmp_path / "pid")
    [pid] = pids_in(tmp_path / "pid")
    assert not future.cancel()
    assert future.cancel(running=True)
    error = error_of(future)
    assert (type(error), error.started) == (shoal.Cancelled, True)
    assert pool.call(Member.note)("").result() != pid


@pytest.mark.parametrize("is_pool", [False, True])
def test_cancelling_a_running_async_call_ends_those_that_it_awaits(spawn, tmp_path, is_pool):
    async def outer(inner):
        async def nested():
            await inner.call(Member.run_async)(hang_async, tmp_path / "pids")

        await asyncio.gather(nested(), inner.call(Member.run_async)(hang_async, tmp_path / "pids"))

    mesh, inner = spawn(), spawn().pool()
    future = (mesh.pool().call if is_pool else mesh.one)(Member.run_async)(outer, inner)
    pids_in(tmp_path / "pids", 2)
    assert future.cancel(running=True)
    until(lambda: inner.call(Member.get)("log").result() == ["cancelled"] * 2)
    assert mesh.one(Member.get)("log").result() == ["cancelled"]


def test_a_running_plain_call_of_a_mesh_cannot_be_cancelled(spawn, tmp_path):
    future = spawn().one(Member.run)(lambda: (mark(tmp_path / "pid"), wait_for(tmp_path / "go"), 5)[-1])
    pids_in(tmp_path / "pid")
    assert not future.cancel(running=True)
    touch(tmp_path / "go")
    assert future.result() == 5


def test_a_time_out_says_what_the_call_waits_for(spawn, tmp_path):
    pool = spawn(name="tools").ready().pool()
    futures = [pool.call(Member.run)(wait_for, tmp_path / "go") for _ in range(3)]
    assert "waits for a member of pool 'tools', behind 1 other call: 1 busy" in futures[2]._call.explain()
    touch(tmp_path / "go")
    futures[2].result()


def test_bad_options_are_refused(cluster, spawn):
    mesh = spawn({"dp": 1, "tp": 1})
    with pytest.raises(ValueError, match="say which one"):
        mesh.pool()
    with pytest.raises(ValueError, match="limit is a whole number of 1 or more"):
        mesh.pool("dp", limit=0)
    pool = mesh.pool("dp")
    assert mesh.pool("dp")._number == pool._number
    with pytest.raises(ValueError, match="is a pool already"):
        mesh.pool("dp", limit=2)
    with pytest.raises(ValueError, match="lives inside another's workers"):
        spawn(inside=mesh).pool()
    with pytest.raises(ValueError, match="a deadline is a positive number"):
        pool.call(Member.run, deadline=0)
    with pytest.raises(ValueError, match="needs every rank"):
        pool.call(Member.run)(shoal.rows([1]))
    with pytest.raises(TypeError, match="second parentheses"):
        pool.call(Member.run).result()


def test_the_end_of_a_run_cancels_a_pools_calls(check):
    def program():
        async def forever_async():
            await asyncio.sleep(1000)

        pool = spawn().pool(limit=1)
        futures = [pool.call("run")(forever_async) for _ in range(2)]
        while not futures[0]._call.explain().endswith("running it"):
            time.sleep(0.01)
        cluster.stop()
        errors = [error_of(future) for future in futures]
        assert [(type(error), error.started) for error in errors] == [
            (shoal.Cancelled, True),
            (shoal.Cancelled, False),
        ]

    check(program)


def test_ready_and_stop_can_be_awaited_while_the_loop_runs(check):
    def program():
        class Slow:
            def __init__(self):
                wait_for("started")

            def __shoal_shutdown__(self):
                wait_for("stopped")

        async def main():
            async with shoal.start() as own:
                mesh = own.spawn(Slow)()
                asyncio.get_running_loop().call_later(0.01, touch, "started")
                assert await mesh.ready_async() is mesh
                asyncio.get_running_loop().call_later(0.01, touch, "stopped")
                await mesh.stop_async()
            assert "stopped" in repr(own)

        asyncio.run(main())

    check(program)
