"""Shutdown hooks, and the grace period after SIGTERM."""

import asyncio
import os
import re
import signal
import subprocess
import time

import pytest
from prelude import Actor, forever, spawn, touch, wait_for
from scripting import script_of

import shoal


class Server(Actor):
    def __init__(self):
        self.child = subprocess.Popen(["sleep", "1000"])

    def __shoal_shutdown__(self):
        time.sleep(0.05)
        if self.child.poll() is None:
            touch(f"hook-{shoal.context().rank}")


@pytest.mark.parametrize("count", [10, pytest.param(50, marks=pytest.mark.slow)])
def test_many_short_runs_end_quietly_with_hooks_before_children(drive, count):
    def program(cluster):
        cluster.spawn(Server, 2)().ready()

    for _ in range(count // 5):
        for driver in [drive(program) for _ in range(5)]:
            assert (driver.finish(), driver.stderr, driver.processes()) == ("", "", [])
            assert len(list(driver.folder.glob("hook-*"))) == 2


def test_a_hook_runs_even_if_its_worker_is_stuck_in_a_call(drive):
    @drive
    def driver(cluster):
        cluster.spawn(Server)().ready().one(Actor.run)(forever)
        cluster.stop(wait=False)

    driver.finish()
    assert (driver.folder / "hook-0").exists()
    assert driver.stderr == "shoal: server[0] was stopped before it finished run(), call 2.\n"


def test_a_hook_may_be_async_or_fail_and_has_a_bounded_wait(drive):
    def program(cluster):
        class Async:
            async def __shoal_shutdown__(self):
                await asyncio.sleep(0)
                touch("async")

        class Failing:
            def __shoal_shutdown__(self):
                raise KeyError("in the hook")

        class Endless:
            def __shoal_shutdown__(self):
                forever()

        for kind in (Async, Failing, Endless):
            cluster.spawn(kind)().ready()

    driver = drive(program, grace=3)
    driver.finish(1)
    assert (driver.folder / "async").exists()
    assert "failing[0] | KeyError: 'in the hook'" in driver.stderr
    assert "endless[0] was ended after 3 s in __shoal_shutdown__()" in driver.stderr
    assert "_worker" not in driver.stderr


@pytest.mark.parametrize("whom", ["driver", "everyone"])
def test_sigterm_is_one_notice_and_workers_can_still_write_a_checkpoint(drive, whom):
    def program(cluster):
        class Trainer(Actor):
            def __shoal_shutdown__(self):
                touch("hook")

        mesh = cluster.spawn(Trainer, 2)().ready()
        try:
            forever("up")
        except shoal.Terminated:
            print("saving", flush=True)
            mesh.all(Actor.run)(time.sleep, 0.5).result()  # past the time in which a lone SIGTERM kills
            mesh.all(Actor.run)(lambda: touch(f"checkpoint-{shoal.context().rank}")).result()
            raise

    driver = drive(program, grace=1000)
    driver.expect("up")
    targets = driver.processes() if whom == "everyone" else [driver.process]
    for process in sorted(targets, key=lambda process: process.pid):
        process.terminate()
    driver.expect("saving")
    driver.process.terminate()
    driver.finish(128 + signal.SIGTERM)
    assert driver.stderr == "shoal: got SIGTERM. This run has 1000 s to end.\n"
    assert {"checkpoint-0", "checkpoint-1", "hook"} <= set(os.listdir(driver.folder))


def test_sigterm_waits_for_the_end_of_the_outermost_uninterrupted_block(drive):
    @drive
    def driver():
        mesh = spawn()
        with shoal.uninterrupted():
            with shoal.uninterrupted():
                signal.raise_signal(signal.SIGTERM)
            print(mesh.one(Actor.run)(lambda: "finished").result())
        print("went on")

    assert driver.finish(128 + signal.SIGTERM) == "finished\n"


def test_a_crash_in_a_hook_is_reported(drive, terminal):
    @drive
    def driver(cluster):
        class Saver:
            def __shoal_shutdown__(self):
                os.abort()

        cluster.spawn(Saver)().ready()

    driver.finish(1)
    for text in driver.stderr, terminal("doctor"):
        assert re.search(r"saver\[0\] .* killed by SIGABRT during __shoal_shutdown__", text)


@pytest.mark.parametrize(("stops", "code"), [(True, 128 + signal.SIGTERM), (False, 0)])
def test_sigterm_during_a_stop_lets_the_hooks_finish(drive, stops, code):
    @drive
    def driver(cluster):
        class Saver:
            def __shoal_shutdown__(self):
                print("saving")
                wait_for("open")
                touch("saved")

        cluster.spawn(Saver)().ready()
        if stops:
            cluster.stop()

    driver.expect("saving")
    driver.process.terminate()
    driver.wait_for_stderr("got SIGTERM")
    (driver.folder / "open").touch()
    driver.finish(code)
    assert (driver.folder / "saved").exists()


def test_a_driver_that_is_stuck_past_its_grace_period_is_killed(drive):
    def program():
        spawn().ready()
        print("up", flush=True)
        sum(range(1 << 62))

    driver = drive(program, grace=0.3)
    driver.expect("up")
    driver.process.terminate()
    assert driver.process.wait() in (-signal.SIGKILL, 128 + signal.SIGTERM)  # the second, if not yet stuck
    driver.wait_until_nothing_is_left()


def test_a_programs_own_handler_is_kept_and_the_default_comes_back(python):
    def program():
        shoal.start().stop()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        signal.signal(signal.SIGTERM, lambda *_: print("own"))
        with shoal.start():
            signal.raise_signal(signal.SIGTERM)

    driver = python("-c", script_of(program))
    assert (driver.finish(), driver.stderr) == ("own\n", "")


@pytest.mark.parametrize("numbers", [[signal.SIGINT], [signal.SIGINT] * 2, [signal.SIGKILL]])
@pytest.mark.parametrize("moment", ["__init__", "work"])
def test_interrupting_the_driver_leaves_nothing_and_blames_no_worker(drive, numbers, moment):
    @drive
    def driver(cluster):
        class Stuck:
            def __init__(self):
                if moment == "__init__":
                    self.work()

            def work(self):
                subprocess.Popen(["sleep", "1000"], start_new_session=True)
                forever("stuck")

        cluster.spawn(Stuck, 2)().all(Stuck.work)().result()

    driver.expect("stuck", "stuck")
    os.killpg(driver.process.pid, numbers[0])
    if numbers[1:]:
        driver.wait_for_stderr("KeyboardInterrupt")
        os.killpg(driver.process.pid, numbers[1])
    assert driver.process.wait() == -numbers[0]
    driver.wait_until_nothing_is_left()
    assert not re.search("WorkerDied|killed by", driver.stderr)
