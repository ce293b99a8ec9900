import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from call_actors import Plain

import shoal


def test_a_timeout_says_who_is_missing_and_the_call_goes_on(four, gate):
    held = four[[1, 2]].all(Plain.hold)(gate)
    future = four.all(Plain.rank)()
    four[[0, 3]].all(Plain.rank)().result()
    gate.wait_for_ranks(1, 2)
    while any(psutil.Process(worker.pid).status() != "sleeping" for worker in four[[1, 2]].status()):
        pass
    with pytest.raises(
        shoal.WaitTimeout, match=r"rank\(\).*2 of 4 ranks\nVerdict: four\[1-2\] .* into hold\(\)"
    ):
        future.result(timeout=0.01)
    with pytest.raises(TimeoutError, match=r"hold\(\), call \d+, running for"):
        held.result(timeout=0)
    with pytest.raises(shoal.WaitTimeout, match=r"(?s)note\(\).*Verdict: four\[1-2\] .* into hold\(\)"):
        four[0].one(Plain.note)(shoal.after(held)).result(timeout=0)
    assert not future.done()
    gate.open()
    assert future.result() == [0, 1, 2, 3]
    assert future.done()


def test_a_timeout_works_in_a_worker(four, grid, gate):
    def explain(mesh):
        try:
            mesh[2].one(Plain.hold)(gate).result(timeout=0.01)
        except shoal.WaitTimeout as timeout:
            return str(timeout)

    assert "grid[2]" in four.one(Plain.run)(explain, grid).result()


def test_ready_times_out_on_a_slow_constructor(spawn, gate):
    mesh = spawn(lambda: gate.hold(), name="slow")()
    with pytest.raises(shoal.WaitTimeout, match=r"(?s)__init__.*slow\[0\]"):
        mesh.ready(timeout=0.01)
    gate.open()
    assert mesh.ready() is mesh


def test_a_dropped_future_still_runs(four, gate):
    four.all(Plain.hold)(gate)
    four.all(Plain.note)(1)
    gc.collect()
    gate.open()
    assert four.all(Plain.take_log)().result() == [[1]] * 4


def test_a_chain_runs_while_the_driver_waits_on_none_of_it(four, gate):
    future = four[0].one(Plain.hold)(gate)
    for rank in (1, 2, 3):
        future = four[rank].one(Plain.note)(shoal.after(future))
    four[0].one(Plain.run)(lambda _: gate.mark("end"), shoal.after(future))
    gate.open()
    gate.wait_for("end")


def test_as_completed_yields_in_the_order_of_finishing(four, gate):
    slow, quick = four[0].one(Plain.hold)(gate), four[1].one(Plain.rank)()
    completed = shoal.as_completed([slow, quick, quick])
    assert next(completed) is quick
    gate.open()
    assert list(completed) == [slow]
    assert list(shoal.as_completed([])) == []


def test_as_completed_yields_what_is_done_before_it_times_out(four, gate):
    slow, failed = four[0].one(Plain.hold)(gate), four[1].one(Plain.run)(int, "x")
    with pytest.raises(ValueError, match="invalid literal"):
        failed.result()
    completed = shoal.as_completed([slow, failed], timeout=0.01)
    assert next(completed) is failed
    with pytest.raises(shoal.WaitTimeout, match=r"(?s)1 of 2 futures.*hold\(\).*four\[0\]"):
        next(completed)


def test_threads_and_their_loops_wait_on_shared_and_own_futures(four, gate):
    shared = four[0].one(Plain.hold)(gate)
    all_waiting = threading.Barrier(6, action=gate.open)

    async def awaiting():
        pending = asyncio.ensure_future(shared)
        own = await asyncio.gather(*(four[1:].one(Plain.note)(number) for number in range(200)))
        all_waiting.wait()
        return own, await pending

    def blocking():
        own = [four[1:].one(Plain.note)(number).result() for number in range(200)]
        all_waiting.wait()
        return own, shared.result()

    with ThreadPoolExecutor(6) as threads:
        outcomes = list(threads.map(lambda wait: wait(), [blocking, lambda: asyncio.run(awaiting())] * 3))
    assert outcomes == [(list(range(200)), 0)] * 6


def test_giving_up_an_await_leaves_the_call_alone(four, gate):
    async def main():
        future = four[2].one(Plain.hold)(gate)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)
        gate.open()
        with pytest.raises(KeyError):
            await four.one(Plain.run)(lambda: {}["missing"])
        return await future

    assert asyncio.run(main()) == 2


def test_closed_loops_leave_no_descriptor(four):
    async def main():
        await four.all(Plain.rank)()

    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(30):
        asyncio.run(main())
    gc.collect()
    assert psutil.Process().num_fds() <= before
