"""What the doctor, status and the metrics say of pools and queues."""

import asyncio
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
import state_schema
from prelude import error_of, forever, raised, spawn, step, touch, wait_for

import shoal
import shoal.weights
from shoal._observe.doctor import members, pace, report, serving, verdict, waits
from shoal._observe.monitor.health import HealthMonitor
from shoal._observe.records.runs import find_run


class Worker:
    def run(self, function, *args):
        return function(*args)

    async def serve(self, function, *args):
        return await function(*args)

    def ping(self):
        pass


def workers(name, count=1):
    return spawn(count, Worker, name=name).ready()


@pytest.fixture
def diagnose(drive, runs, monkeypatch):
    """The report on a program, once it has stalled in that way. This doctor has little patience."""
    for module in members, pace, serving, verdict, waits:
        monkeypatch.setattr(module, "QUIET_SECONDS", 0.2)

    def diagnose(program, kind, pattern):
        drive(program).expect("up")
        run, give_up = find_run(None), time.monotonic() + 20
        while True:
            state = run.examine()
            found, text = verdict.verdict_of(state), "\n".join(report.lines(state))
            if found.kind == kind and re.search(pattern, found.text):
                return text
            assert time.monotonic() < give_up, f"{found.kind}\n{text}"

    return diagnose


def test_a_starved_taker_is_told_what_its_producers_do(diagnose):
    def program(cluster):
        queue, pool, trainer = cluster.queue("q"), workers("sampler", 2).pool(), workers("trainer")
        pool.call("run")(lambda: queue.put(1).result()).result()
        _hung = pool.call("run")(forever, "up")
        trainer.one("run")(lambda: queue.take(4).result()).result()

    text = diagnose(
        program, "starved", r"^trainer\[0\] has waited .* for 4 items from queue 'q', which has 1"
    )
    assert re.search(r"sampler\[\d\] is blocked at .* in forever, .* into run\(\)", text)
    assert re.search(r"sampler\[\d\] is in no call", text)
    assert "Queue 'q': 1 item; 0 puts and 1 take waiting" in text


def test_a_taker_whose_producers_have_all_gone(diagnose):
    def program(cluster):
        queue, sampler = cluster.queue("q"), workers("sampler")
        sampler.one("run")(lambda: queue.put(1).result()).result()
        sampler.stop()
        print("up", flush=True)
        queue.take(2).result()

    diagnose(program, "starved", r"^The driver has waited .* No producer is left: sampler\[0\] ended")


def test_a_full_queue_names_what_its_takers_do(diagnose):
    def program(cluster):
        queue = cluster.queue("q", items=1)
        _hung = workers("trainer").one("run")(lambda: (queue.take(1).result(), forever("up")))
        for item in range(3):
            queue.put(item).result()

    diagnose(
        program, "queue-full", r"full with 1 item .* Its takers: trainer\[0\] is blocked at .* in forever"
    )


def test_a_member_that_is_stuck_in_a_call_while_the_others_work(diagnose):
    def program():
        pool = workers("grader", 2).pool()
        for _ in range(6):
            pool.call("run")(int).result()
        _hung = pool.call("run")(forever, "up")
        while True:
            pool.call("run")(time.sleep, 0.02).result()

    diagnose(program, "stuck-member", r"grader\[\d\] has been in run\(\) for .* in forever. The longest that")


def test_a_member_with_a_blocked_loop(diagnose):
    def program():
        async def episode():
            await asyncio.sleep(0)
            forever("up")

        workers("env").pool().call("serve")(episode).result()

    diagnose(program, "blocked-loop", r"env\[0\] is blocked at .* in forever, which blocks the event loop")


def test_a_frozen_member_that_has_no_call(diagnose, terminal):
    def program():
        pool = workers("env", 2).pool()
        os.kill(pool.all("run")(os.getpid).result()[1], signal.SIGSTOP)
        step("up")

    diagnose(program, "stopped", r"In pool 'env', env\[1\] is stopped.* kill -CONT \d+")
    assert "frozen: env[1]" in terminal("status")


def test_a_pool_whose_only_member_is_starting(diagnose):
    def program(cluster):
        class Slow:
            def __init__(self):
                forever("up")

            def ping(self):
                pass

        cluster.spawn(Slow)().pool().call("ping")().result()

    assert "0 of 1 member serving; 0 calls running, 1 waiting" in diagnose(program, "starting", "in forever")


def test_a_pool_whose_only_member_waits_for_weights(diagnose):
    def program():
        def table(worker):
            import numpy as np

            return vars(worker).setdefault("tensors", {"table": np.zeros(3)})

        trainer, samplers = workers("trainer"), workers("sampler")
        pool = samplers.pool()
        channel = shoal.weights.connect(trainer, table, pool, table)
        channel.push().result()
        trainer.restart()
        samplers.restart()
        print("up", flush=True)
        pool.call("ping")().result()

    diagnose(
        program, "awaiting-weights", r"1 call waits for pool 'sampler'.*sampler\[0\] is waiting for weights"
    )


def test_calls_that_wait_for_the_member_with_their_key(diagnose):
    def program():
        pool = workers("env", 2).pool()
        _hung = pool.call("run", key="<b>\x1b[2J")(forever, "up")
        pool.call("ping", key="<b>\x1b[2J")().result()

    assert "\x1b" not in diagnose(
        program, "key-held", r"waits for env\[\d\], which holds its key .*<b>.*forever"
    )


def test_a_failed_call_that_a_rank_never_left(diagnose):
    def program():
        pool = workers("engine", {"dp": 1, "tp": 2}).pool("dp")
        error_of(pool.call("run")(lambda: forever() if shoal.context().rank else 1 / 0))
        step("up")

    diagnose(program, "abandoned", r"has failed, and engine\[0\] left it, but engine\[1\] is still in it")


@pytest.mark.parametrize("is_async", [False, True])
def test_members_that_all_wait_on_their_own_pool(diagnose, is_async):
    def plain():
        pool = workers("judge", 2).pool()
        _calls = [pool.call("run")(lambda: (wait_for("go"), pool.call("ping")().result())) for _ in range(2)]
        touch("go")
        step("up")

    def awaiting():
        async def ask():
            await asyncio.gather(asyncio.create_task(call()), asyncio.create_task(call()))

        async def call():
            await pool.call("ping")()

        pool = workers("judge", 2).pool(limit=2)
        _calls = [pool.call("serve")(ask) for _ in range(4)]
        step("up")

    pattern = r"judge\[\d\], in (run|serve)\(\), waits for a member of pool 'judge' to take ping\(\)"
    diagnose(awaiting if is_async else plain, "deadlock", pattern)


def test_a_cycle_through_a_queue_and_an_async_method(diagnose):
    def program(cluster):
        async def episode():
            await queue.put(1)
            while not os.path.exists("taking"):
                await asyncio.sleep(0.01)
            await trainer.one("ping")()

        queue, trainer, sampler = cluster.queue("q"), workers("trainer"), workers("sampler")
        _open = sampler.one("serve")(episode)
        print("up", flush=True)
        trainer.one("run")(lambda: (touch("taking"), queue.take(2).result())).result()

    text = diagnose(program, "deadlock", r"sampler\[0\], in serve\(\), waits for ping\(\) on trainer\[0\]")
    assert "trainer[0], in run(), waits for 2 items from queue 'q', which sampler[0] fills" in text


@pytest.mark.parametrize("hook", ["before", "after"])
def test_a_cycle_through_a_hook_of_a_push(diagnose, hook):
    def before():
        import numpy

        async def ask(_):
            await trainer.one("ping")()

        trainer, sampler, weights = workers("trainer"), workers("sampler"), {"w": numpy.zeros(4)}
        channel = shoal.weights.connect(trainer, lambda _: weights, sampler, lambda _: weights, before=ask)
        print("up", flush=True)
        channel.push().result()

    def after():
        import numpy

        def ask(*_):
            trainer.one("ping")().result()

        trainer, sampler, weights = workers("trainer"), workers("sampler"), {"w": numpy.zeros(4)}
        channel = shoal.weights.connect(trainer, lambda _: weights, sampler, lambda _: weights, after=ask)
        pushing = channel.push()
        _waiting = trainer.one("run")(lambda: sampler.one("ping")().result())
        print("up", flush=True)
        pushing.result()

    pattern = r"sampler\[0\], in a hook of push\(\), waits for ping\(\) on trainer\[0\]"
    diagnose(before if hook == "before" else after, "deadlock", pattern)


def test_a_timeout_explains_its_own_call_among_ten_thousand(check):
    @check
    def _(cluster):
        pool, queue = workers("env", 2).pool(limit=2500), cluster.queue("q")
        calls = [pool.call("serve")(asyncio.sleep, 1000) for _ in range(10_000)]
        run = pool._mesh._runtime.folder
        from shoal._observe.records.runs import Run

        while Run.at(run).status().pools[0].waiting > 5000:
            time.sleep(0.05)
        began = time.process_time()
        text = str(raised(shoal.WaitTimeout, calls[-2].result, 0))
        assert "Verdict: 5,000 calls wait for pool 'env', where no member has room: env[0-1] are" in text, (
            text
        )
        assert time.process_time() - began < 1
        assert len(Run.at(run).glance().calls) < 100
        text = str(raised(shoal.WaitTimeout, queue.take(1).result, 0))
        assert "Nothing has ever been put" in text, text


@pytest.mark.slow
def test_a_stall_is_reported_once_and_only_when_the_loop_has_stopped(drive):
    def program(cluster):
        queue, pool = cluster.queue("q"), workers("sampler").pool()
        _take = workers("trainer").one("run")(lambda: queue.take(1000).result())
        for _ in range(30):
            pool.call("run")(lambda: (time.sleep(0.1), queue.put(1).result())).result()
        step("stopping")

    driver = drive(program, stall_after=1)
    driver.expect("stopping")
    assert driver.stderr == ""
    driver.wait_for_stderr("for 1,000 items from queue 'q', which has 30")
    reports = driver.stderr.count("no progress")
    time.sleep(3)
    assert driver.stderr.count("no progress") == reports == 1


def healthy_loop(cluster):
    async def episode():
        await asyncio.sleep(0.05)
        await queue.put(b"x" * 100)

    async def watch():
        await rare.take(1)

    async def prefetch():
        _unread = trainer.one("ping")()
        await asyncio.sleep(1000)

    queue, rare = cluster.queue("episodes", items=8), cluster.queue("rare")
    pool, trainer = workers("sampler", 2).pool(), workers("trainer")
    _idle = workers("spare").pool()
    for _ in range(2):
        error_of(pool.call("run")(os._exit, 1))
    while len(pool.all("ping")().result()) < 2:
        pass
    for size in 4, 3:
        pool.resize(size).result()
    _open = pool.call("serve", key="k")(watch), pool.call("serve")(prefetch)
    print("up", flush=True)
    while not os.path.exists("enough"):
        _episodes = [pool.call("serve")(episode) for _ in range(4)]
        trainer.one("run")(lambda: queue.take(4).result()).result()


def test_a_healthy_loop_is_shown_and_not_called_stalled(drive, terminal):
    driver = drive(healthy_loop, stall_after=1.5)
    driver.expect("up")
    run = find_run(None)
    monitor = HealthMonitor(run)
    while next(iter((state := run.examine()).calls.values())).seconds < 3:
        assert verdict.verdict_of(state).kind == "progressing", "\n".join(report.lines(state))
        assert monitor.look().findings == []
        time.sleep(0.2)
    places = state_schema.check(run._ask("status"), state_schema.unwritten_by_agent, "status")
    assert places >= {"pools", "members", "queues", "puts", "takes"}

    status = terminal.json("status")
    pool, queue = status["pools"][0], status["queues"][0]
    assert [pool[key] for key in ("size", "serving", "starting", "keys", "replaced")] == [3, 3, 0, 1, 2]
    assert pool["note"].startswith("busiest: sampler[")
    assert (queue["most_items"], queue["lost"], status["queues"][1]["waiting_takes"]) == (8, 0, 1)
    assert 0 < queue["taken"] <= queue["put"]
    assert sorted(one["rank"] for one in status["workers"] if one["mesh"] == "sampler") == [0, 1, 2]
    metrics = terminal("metrics")
    assert re.search(r'shoal_pool_replaced_total\{pool="sampler",run="[^"]*"\} 2', metrics)
    assert re.search(r'shoal_queue_waiting\{kind="take",queue="rare",run="[^"]*"\} 1', metrics)

    touch(driver.folder / "enough")
    driver.finish()
    assert "no progress" not in driver.stderr
    state_schema.check(
        json.loads(Path(run.folder, "state.json").read_text()), state_schema.unwritten_by_agent
    )
    assert verdict.verdict_of(run.examine()).kind == "ended"
    summary = terminal("summary")
    assert re.search(r"\nsampler \(closed\) +3 .* 2\n", summary)
    assert re.search(r"\nepisodes \(closed\) +0 of 8 +0 B of 4 GiB +0 +0 +(\d+) +\1 +0", summary)
    terminal("logs", "--mesh", "sampler", "--rank", "3")
    terminal("trace", "-o", str(driver.folder / "trace.json"))


@pytest.mark.slow
def test_a_long_push_and_a_full_queue_say_so_unasked(drive):
    @drive
    def driver(cluster):
        import numpy

        queue, weights = cluster.queue("q", items=1), {"w": numpy.zeros(4)}
        trainer, sampler = workers("trainer"), workers("sampler")
        channel = shoal.weights.connect(trainer, lambda _: weights, sampler, lambda _: weights)
        _waiting = sampler.one("serve")(asyncio.sleep, 1000), channel.push(), queue.put(1), queue.put(2)
        input()

    driver.wait_for_stderr("has waited 10 s for 1 open async call, such as serve()")
    driver.wait_for_stderr("and the driver has waited 10 s to put")
    assert "mesh.pool()" in driver.stderr
