import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from call_actors import Async, Plain, rank

import shoal

WINDOW = 16
ENDLESS = 10**9

either_kind = pytest.mark.parametrize("count", [Async.count, Async.count_async])


@either_kind
@pytest.mark.parametrize("length", [0, 1, WINDOW, WINDOW + 1, 500])
def test_every_item_arrives_in_order(concurrent, count, length):
    async def read():
        return [item async for item in concurrent.stream(count)(length)]

    assert list(concurrent.stream(count)(length)) == list(range(length))
    assert asyncio.run(read()) == list(range(length))


def test_an_item_arrives_before_the_next_is_made(four, gate):
    def slow():
        yield None
        gate.hold()
        yield "second"

    items = iter(four.stream(Plain.generate)(slow))
    assert next(items) is None
    gate.open()
    assert list(items) == ["second"]


@either_kind
def test_a_lagging_reader_holds_the_generator_back_and_other_calls_run(concurrent, count):
    items = iter(concurrent.stream(count)(ENDLESS))
    assert next(items) == 0
    made = [number for _ in range(20) for number in concurrent.one(Plain.take_log)().result()]
    assert len(made) <= WINDOW + 1
    assert [next(items) for _ in range(100)] == list(range(1, 101))


@either_kind
def test_closing_closes_the_generator_and_ends_the_reader(concurrent, count, gate):
    stream = concurrent.stream(count)(ENDLESS, gate)
    items = iter(stream)
    next(items)
    stream.close()
    gate.wait_for("closed-0")
    assert list(items) == []


@either_kind
def test_leaving_the_loop_closes_the_generator(concurrent, count, gate):
    for _ in concurrent.stream(count)(ENDLESS, gate):
        break
    gate.wait_for("closed-0")


def test_closing_interrupts_an_async_generator_and_a_blocked_reader(concurrent, gate):
    async def stuck(actor):
        try:
            gate.mark("stuck")
            yield await asyncio.Event().wait()
        finally:
            gate.mark("closed")

    stream = concurrent.stream(Async.generate_async)(stuck)
    reader = threading.Thread(target=list, args=[stream])
    reader.start()
    gate.wait_for("stuck")
    stream.close()
    reader.join()
    gate.wait_for("closed")


def test_items_come_before_the_error(concurrent):
    def failing():
        yield from range(40)
        raise KeyError("late")

    async def failing_async(actor):
        for item in failing():
            yield item

    for method, generator in ((Async.generate, failing), (Async.generate_async, failing_async)):
        items = iter(concurrent.stream(method)(generator))
        assert [next(items) for _ in range(40)] == list(range(40))
        with pytest.raises(KeyError, match="late"):
            next(items)


def test_an_item_that_cannot_be_sent_fails_the_stream_and_closes_the_generator(four, gate):
    def unsendable():
        try:
            yield threading.Lock()
        finally:
            gate.mark("closed")

    with pytest.raises(TypeError, match="lock"):
        list(four.stream(Plain.generate)(unsendable))
    gate.wait_for("closed")


def test_a_group_streams_together_and_stops_at_the_same_item(grid, gate):
    group = grid.slice(dp=slice(1, 2))
    stream = group.stream(Plain.count, "dp")(ENDLESS, gate)
    items = iter(stream)
    assert [next(items) for _ in range(50)] == list(range(50))
    stream.close()
    first, second = group.all(Plain.take_log)().result()
    assert first == second
    assert gate.has("closed-2")
    assert gate.has("closed-3")


def test_a_silent_rank_of_a_group_can_fail_the_stream(grid):
    def fails_on_odd_ranks():
        while True:
            yield 1 / (1 - rank() % 2)

    with pytest.raises(ZeroDivisionError):
        list(grid.stream(Plain.generate, "dp")(fails_on_odd_ranks))


def test_threads_share_a_streams_items_and_none_ends_early(four, gate):
    stream = four.stream(Plain.count)(3000, gate)

    def read(_):
        items = list(stream)
        assert any(gate.has(f"closed-{rank}") for rank in range(4))
        return items

    with ThreadPoolExecutor(3) as threads:
        assert sorted(item for items in threads.map(read, range(3)) for item in items) == list(range(3000))


@either_kind
def test_an_open_stream_fails_once_the_weights_are_torn(spawn, count):
    mesh = spawn(Async)()
    stream = mesh.stream(count)(ENDLESS)

    def tear():
        from shoal._worker import state

        state.own.unusable_weights["layer"] = "half written"

    mesh.one(Plain.run)(tear).result()
    with pytest.raises(shoal.weights.Incomplete):
        list(zip(range(4 * WINDOW), stream, strict=False))


def test_many_streams_interleave_on_one_worker(four):
    streams = [four[0].stream(Plain.count)(100) for _ in range(10)]
    assert list(zip(*streams, strict=True)) == [(number,) * 10 for number in range(100)]


@either_kind
def test_a_stream_cut_short_by_a_stop_does_not_look_complete(spawn, count, gate):
    mesh = spawn(Async, name="stopped")()
    items = iter(mesh.stream(count)(ENDLESS, gate))
    next(items)
    mesh.stop()
    assert gate.has("closed-0")
    with pytest.raises(shoal.Error, match="'stopped' was stopped"):
        list(items)


def test_a_closed_generator_makes_no_more_than_the_item_it_is_at(four, gate):
    def slow():
        yield "first"
        gate.hold()
        yield "second"
        gate.mark("went on")

    stream = four[0].stream(Plain.generate)(slow)
    gate.wait_for_ranks(0)
    stream.close()
    assert four[0].one(Plain.rank)().cancel()  # so the worker has heard of the close
    gate.open()
    four[0].one(Plain.rank)().result()
    assert not gate.has("went on")
