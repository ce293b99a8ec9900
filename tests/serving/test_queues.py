import asyncio
import gc
import os
import signal
import threading

import numpy as np
import pytest
from prelude import cluster, error_of, spawn, touch, wait_for
from serving_actors import Member, hang, hang_async, pids_in, until

import shoal


def test_items_come_out_in_order_and_as_they_were_put(queue):
    queue, array = queue(), np.arange(100_000)
    for item in None, "text", {"array": array}:
        queue.put(item).result()
    array[:] = 0
    assert len(queue) == 3
    assert queue.take(2).result() == [None, "text"]
    [taken] = queue.take(1).result()
    taken["array"] += 1
    assert (taken["array"] == np.arange(1, 100_001)).all()


@pytest.mark.parametrize("limit", [{"items": 2}, {"bytes": 2500}])
def test_a_put_waits_for_room(queue, limit):
    queue = queue(**limit)
    puts = [queue.put(bytes([index]) * 1000) for index in range(4)]
    assert [put.done() for put in puts] == [True, True, False, False]
    assert "waits for room in queue" in puts[2]._call.explain()
    assert puts[2].cancel()
    assert [queue.take(1).result()[0][0] for _ in range(3)] == [0, 1, 3]
    assert puts[3].done()


def test_what_can_never_fit_fails_at_once(queue):
    queue = queue(items=4, bytes=2500)
    with pytest.raises(ValueError, match="can never fit in queue"):
        queue.put(bytes(3000))
    with pytest.raises(ValueError, match="holds 4 items"):
        queue.take(5)
    with pytest.raises(TypeError, match="cannot be put in queue"):
        queue.put(x for x in ())
    take = queue.take(3)
    for _ in range(3):
        queue.put(bytes(1000))
    with pytest.raises(shoal.Error, match=r"take\(3\) can never be served: queue .* is full with 2 items"):
        take.result()
    assert len(queue.take(2).result()) == 2


def test_closing_gives_takers_what_is_left(cluster, queue):
    queue = queue(items=2)
    with pytest.raises(ValueError, match="is already open"):
        cluster.queue(queue.name)
    puts = [queue.put(index) for index in range(3)]
    queue.close()
    assert [put.result() for put in puts] == [None] * 3
    with pytest.raises(shoal.QueueClosed):
        queue.put(3).result()
    assert [queue.take(2).result() for _ in range(3)] == [[0, 1], [2], []]


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("how", ["cancel", "drop", "time_out"])
def test_a_take_that_is_given_up_consumes_nothing(queue, how, is_served):
    queue = queue()
    for index in range(1 + is_served):
        queue.put(index)
    take = queue.take(2 + (how == "time_out"))
    if how == "cancel":
        assert take.cancel()
        assert isinstance(error_of(take), shoal.Cancelled)
    elif how == "drop":
        del take
    else:
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(take, 0.01))
    for index in range(1 + is_served, 3):
        queue.put(index)
    assert queue.take(3).result() == [0, 1, 2]


@pytest.mark.parametrize("timeout", [0.01, None], ids=["time-out", "Ctrl-C"])
def test_the_error_that_ended_a_wait_does_not_keep_the_take_in_line(queue, timeout):
    queue = queue()
    queue.put("item")
    if timeout is None:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises((TimeoutError, KeyboardInterrupt)) as _kept:
        queue.take(8).result(timeout)
    assert queue.take(1).result(10) == ["item"]


@pytest.mark.parametrize("deadline", [None, 0.05])
def test_a_cancelled_method_lets_go_of_its_unread_take(queue, spawn, tmp_path, deadline):
    async def take_and_hang():
        gc.disable()
        _unread = queue.take(1)
        await hang_async(tmp_path / "pid")

    queue = queue()
    queue.put("item")
    call = spawn().pool().call(Member.run_async, deadline=deadline)(take_and_hang)
    pids_in(tmp_path / "pid")
    if deadline is None:
        call.cancel(running=True)
    assert error_of(call)
    assert queue.take(1).result(10) == ["item"]


def test_a_take_that_was_read_cannot_be_cancelled(queue):
    queue = queue()
    queue.put(1)
    take = queue.take(1)
    assert take.result() == [1]
    assert not take.cancel()
    assert len(queue) == 0


def test_items_outlive_their_producer_and_a_taker_that_had_not_read_them(queue, spawn, tmp_path):
    def take_and_hang():
        first, unread, waiting = queue.take(1), queue.take(2), queue.take(5)
        first.result()
        until(unread.done)
        hang(tmp_path / "pid")
        return waiting

    queue = queue()
    error_of(
        spawn().one(Member.run)(
            lambda: [queue.put(np.full(9000, n)).result() for n in range(4)] and os._exit(1)
        )
    )
    taker = spawn().one(Member.run)(take_and_hang)
    os.kill(*pids_in(tmp_path / "pid"), signal.SIGKILL)
    error_of(taker)
    assert [item.mean() for item in queue.take(3).result()] == [1, 2, 3]


def test_many_producers_and_consumers_share_the_items_out(queue, spawn):
    def produce():
        for index in range(500):
            queue.put((shoal.context().rank, index)).result()

    def consume():
        return [item for batch in iter(lambda: queue.take(3).result(), []) for item in batch]

    queue = queue(items=8)
    consumers = spawn(2).all(Member.run)(consume)
    spawn(2).all(Member.run)(produce).result()
    queue.close()
    taken = consumers.result()
    assert sorted(taken[0] + taken[1]) == [(rank, index) for rank in range(2) for index in range(500)]
    assert all(sorted(some, key=lambda item: item[0]) == sorted(some) for some in taken)


def test_a_take_feeds_calls_without_being_read(queue, spawn):
    queue, mesh = queue(), spawn(2)
    fed = mesh.all(Member.run)(sum, shoal.rows(queue.take(4)))
    whole = mesh.one(Member.run)(list, shoal.after(queue.take(1)))
    for index in range(5):
        queue.put(index)
    assert (fed.result(), whole.result(), len(queue)) == ([1, 5], [4], 0)


def test_a_take_whose_call_is_cancelled_consumes_nothing(queue, spawn):
    queue = queue()
    queue.put(0)
    assert spawn().all(Member.run)(sum, shoal.rows(queue.take(2))).cancel()
    queue.put(1)
    assert queue.take(2).result() == [0, 1]


@pytest.mark.parametrize("is_pool", [False, True])
def test_a_served_take_goes_back_if_the_call_that_it_fed_never_starts(queue, spawn, tmp_path, is_pool):
    queue, mesh = queue(), spawn()
    run = (mesh.pool().call if is_pool else mesh.one)(Member.run)
    first = run(wait_for, tmp_path / "go")
    for index in range(3):
        queue.put(index)
    assert run(list, shoal.after(queue.take(2))).cancel()
    again = run(list, shoal.after(queue.take(3)))
    touch(tmp_path / "go")
    assert (first.result(), again.result(), len(queue)) == (None, [0, 1, 2], 0)


def test_the_end_of_a_run_closes_its_queues_quietly(check):
    def program():
        def produce():
            while True:
                queue.put(0).result()

        def consume():
            while queue.take(1).result():
                pass
            print("consumed")

        queue = cluster.queue("endless", items=1)
        spawn().one("run")(produce)
        spawn().one("run")(consume)

    assert "consumed" in check(program)
