"""However the driver ends, nothing is left, and nothing else is touched."""

import asyncio
import atexit
import contextlib
import os
import signal
import subprocess
import sys
import threading

import pytest
from prelude import Actor, forever, spawn, step, touch, wait_for

import shoal


def spawn_with_grandchildren():
    def start_children():
        for alone in (False, True):
            subprocess.Popen(["sh", "-c", "sleep 1000 & wait"], start_new_session=alone)

    mesh = spawn(2)
    mesh.all(Actor.run)(start_children).result()
    return mesh


def agent_of(driver):
    (agent,) = (process for process in driver.processes() if process.name() == "shoal-agent")
    return agent


@pytest.mark.parametrize(("ending", "code"), [(None, 0), (ZeroDivisionError(), 1), (SystemExit(4), 4)])
def test_all_is_gone_by_the_time_the_driver_has_exited(drive, ending, code):
    @drive
    def driver():
        spawn_with_grandchildren()
        step("up")
        if ending:
            raise ending

    driver.expect("up")
    assert len(driver.processes()) >= 8
    driver.send()
    driver.finish(code)
    assert driver.processes() == []
    assert "shoal" not in driver.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_in_the_middle_of_a_call_leaves_nothing(drive, number):
    @drive
    def driver():
        spawn_with_grandchildren().all(Actor.run)(forever, "busy").result()

    driver.expect("busy", "busy")
    os.killpg(driver.process.pid, number)
    assert driver.process.wait() == (128 + number if number == signal.SIGTERM else -number)
    driver.wait_until_nothing_is_left()
    assert driver.stderr.count("Traceback") == (number == signal.SIGINT)


def test_a_driver_killed_while_workers_start_leaves_nothing(drive):
    @drive
    def driver():
        spawn(4)
        os.kill(os.getpid(), signal.SIGKILL)

    assert driver.process.wait() == -signal.SIGKILL
    driver.wait_until_nothing_is_left()
    assert driver.stderr == ""


def test_a_ctrl_c_during_the_stop_leaves_nothing(drive):
    @drive
    def driver(cluster):
        def stall_the_exit():
            atexit.register(forever, "exiting")

        with cluster:
            spawn().one(Actor.run)(stall_the_exit).result()
        forever()

    driver.expect("exiting")
    os.killpg(driver.process.pid, signal.SIGINT)
    driver.finish(-signal.SIGINT)
    assert driver.processes() == []


def test_a_killed_agent_fails_calls_and_leaves_nothing(drive):
    @drive
    def driver():
        mesh = spawn_with_grandchildren()
        for attempt in (mesh.all(Actor.run)(forever, "busy").result, spawn):
            try:
                attempt()
            except shoal.Error as error:
                print(type(error).__name__, "agent" in str(error))

    driver.expect("busy", "busy")
    agent_of(driver).kill()
    driver.expect("WorkerDied True", "Error True")
    assert driver.process.wait() == 0
    driver.wait_until_nothing_is_left()


def test_a_fork_of_a_killed_driver_does_not_keep_the_run_alive(drive):
    @drive
    def driver():
        spawn().ready()
        if (child := os.fork()) == 0:
            forever()
        print(child, flush=True)
        forever()

    child = int(driver.process.stdout.readline())
    agent = agent_of(driver)
    driver.process.kill()
    driver.wait_until_nothing_is_left(but=[child])
    assert agent not in driver.processes()


@pytest.mark.parametrize("victim", ["driver", "agent"])
def test_an_identical_run_is_untouched(drive, victim):
    def program():
        mesh = spawn_with_grandchildren()
        print("up", flush=True)
        if sys.stdin.read():
            print(mesh.all(Actor.run)(int).result())

    survivor, other = drive(program), drive(program)
    survivor.expect("up")
    other.expect("up")
    before = survivor.processes()
    (other.process if victim == "driver" else agent_of(other)).kill()
    other.process.stdin.close()
    other.wait_until_nothing_is_left()
    assert set(survivor.processes()) >= set(before)
    survivor.send()
    assert survivor.finish() == "[0, 0]\n"
    assert survivor.stderr == ""


def test_ctrl_c_interrupts_every_kind_of_wait_and_the_mesh_stays_usable(drive):
    @drive
    def driver(cluster):
        class Held:
            def hold(self):
                wait_for("open")
                return "held"

            def items(self):
                yield "item"

        async def awaited():
            await future

        mesh = cluster.spawn(Held)()
        future, stream = mesh.one(Held.hold)(), mesh.stream(Held.items)()
        waits = [future.result, lambda: list(stream), lambda: list(shoal.as_completed([future]))]
        for wait in [*waits, lambda: asyncio.run(awaited())]:
            with contextlib.suppress(KeyboardInterrupt):
                os.write(1, b"waiting\n")
                wait()
        touch("open")
        print(future.result(), *stream)

    for _ in range(4):
        driver.expect("waiting")
        driver.wait_until_asleep()
        os.killpg(driver.process.pid, signal.SIGINT)
    assert driver.finish() == "held item\n"
    assert driver.stderr == ""


def test_daemon_threads_that_use_a_mesh_do_not_spoil_the_exit(check):
    @check
    def program():
        mesh = spawn(2)

        def keep_calling(started):
            while True:
                with contextlib.suppress(shoal.Error):
                    mesh.all(Actor.run)(int).result()
                started.set()

        def start_callers():
            for _ in range(3):
                started = threading.Event()
                threading.Thread(target=keep_calling, args=[started], daemon=True).start()
                started.wait()

        start_callers()
        spawn().one(Actor.run)(start_callers).result()
