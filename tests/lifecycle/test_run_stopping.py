import asyncio
import atexit
import gc
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from prelude import Actor, forever, spawn, start, touch, wait_for

import shoal


def test_a_stop_lets_queued_calls_and_exit_hooks_finish_before_it_ends_children(check):
    @check
    def program():
        def prepare():
            child = subprocess.Popen(["sleep", "1000"])
            atexit.register(lambda: child.poll() is None and touch("hook"))
            return [os.getpid(), child.pid]

        mesh, other = spawn(), spawn()
        worker, child = map(psutil.Process, mesh.one(Actor.run)(prepare).result())
        queued = [mesh.one(Actor.run)(int, number) for number in range(100)]
        mesh.stop()
        assert [future.result() for future in queued] == list(range(100))
        assert os.path.exists("hook")
        assert not worker.is_running()
        child.wait()
        mesh.stop()
        assert other.one(Actor.run)(int).result() == 0


def test_a_stuck_worker_is_ended_and_all_that_follows_says_stopped(drive):
    @drive
    def driver(cluster):
        mesh = spawn(name="stuck").ready()
        done = mesh.one(Actor.run)(bytes, 1 << 20)
        done.result()
        stuck = mesh.one(Actor.run)(forever)
        cluster.stop(wait=False)
        cluster.stop()
        mesh.stop()
        assert len(done.result()) == 1 << 20
        assert not stuck.cancel()
        for attempt in (stuck.result, lambda: mesh.one(Actor.run)(int).result(), spawn):
            try:
                attempt()
            except shoal.Error as error:
                print(type(error).__name__, error)

    assert driver.finish().splitlines() == [
        "Error mesh 'stuck' was stopped",
        "Error the cluster was stopped",
        "Error the cluster was stopped",
    ]
    assert re.fullmatch(r"shoal: stuck\[0\] was stopped before it finished run\(\).*\n", driver.stderr)


def test_replies_that_are_backed_up_at_a_stop_still_arrive(check):
    @check
    def program(cluster):
        with cluster:
            mesh = spawn().ready()
            futures = [mesh.one(Actor.run)(bytes, 30_000) for _ in range(1000)]
        assert all(len(future.result()) == 30_000 for future in futures)


def test_a_crash_during_a_stop_is_a_death(check):
    @check
    def program():
        mesh = spawn().ready()
        future = mesh.one(Actor.run)(lambda: (wait_for("open"), os._exit(3)))
        stopping = threading.Thread(target=lambda: mesh.stop(wait=False))
        stopping.start()
        while not (refused := mesh.one(Actor.run)(int)).done():  # calls fail at once from the stop on
            time.sleep(0.002)
        refused.cancel()
        touch("open")
        stopping.join()
        try:
            future.result()
        except shoal.WorkerDied as died:
            sys.exit(died.exit_code - 3)


def test_an_error_is_printed_if_its_caller_is_gone(drive):
    @drive
    def driver():
        def fail_later():
            wait_for("open")
            raise ZeroDivisionError

        caller, callee = spawn(), spawn()
        caller.one(Actor.run)(lambda: callee.one(Actor.run)(fail_later) and None).result()
        caller.stop()
        touch("open")
        callee.one(Actor.run)(int).result()

    driver.finish(1)
    assert driver.stderr.count("nobody read this error") == driver.stderr.count("\nZeroDivisionError") == 1


def test_a_cluster_outlives_the_thread_that_started_it_and_a_second_one(check):
    @check
    def program(cluster):
        spawn(name="same")
        with ThreadPoolExecutor() as thread:
            cluster = thread.submit(start).result()
            second = thread.submit(spawn, 2, name="same").result()
        assert second.all(Actor.run)(int).result() == [0, 0]
        assert len(shoal.find("same")) == 2
        cluster.stop()
        assert shoal.find("same").all(Actor.run)(int).result() == [0]


def test_rounds_of_meshes_and_clusters_leak_no_descriptor_thread_or_mapping(check):
    @check
    def program():
        def held(process):
            gc.collect()
            mapped = Path(f"/proc/{process.pid}/maps").read_text().count("memfd:")
            return process.num_fds(), process.num_threads(), len(process.children()), mapped

        def one_round():
            mesh = spawn(2)
            mesh.all(Actor.run)(int).result()
            mesh.stop()
            with shoal.start() as other:
                other.spawn(Actor)().ready()

        processes = [psutil.Process(), *psutil.Process().children()]
        one_round()
        before = [held(process) for process in processes]
        for _ in range(5):
            one_round()
        after = [held(process) for process in processes]
        assert after[0] == before[0], (before, after)
        assert after[1][0] <= before[1][0] + 1, (before, after)  # the agent may be writing a record


def test_an_unread_error_is_printed_once_and_a_read_one_never(drive):
    @drive
    def driver(cluster):
        def fail(word):
            raise ValueError(word.upper())

        class Broken:
            def __init__(self):
                fail("constructor")

        mesh = spawn(2)
        mesh.all(Actor.run)(fail, "dropped")
        _kept = mesh.all(Actor.run)(fail, "kept")
        mesh.all(Actor.run)(int, shoal.after(mesh.one(Actor.run)(fail, "input")))
        mesh[0].one(Actor.run)(lambda: mesh[1].one(Actor.run)(fail, "nested") and None).result()
        broken = cluster.spawn(Broken, 2)()
        list(shoal.as_completed([broken.all("__init__")() for _ in range(3)]))
        try:
            mesh.all(Actor.run)(fail, "read").result()
        except ValueError:
            mesh.all(Actor.run)(int).result()

    driver.finish(1)
    for part in driver.stderr.split("shoal.Error: nobody read 5 errors:"):  # as they come, and at the end
        printed = re.findall(r"ValueError: (\w+)", part)
        assert sorted(printed) == ["CONSTRUCTOR", "DROPPED", "INPUT", "KEPT", "NESTED"], driver.stderr


def test_a_death_while_idle_is_printed(drive):
    @drive
    def driver():
        mesh = spawn(2, name="idle")
        psutil.Process(mesh[1].one(Actor.run)(os.getpid).result()).kill()
        sys.stdin.read()

    driver.wait_for_stderr("while idle")
    driver.finish()
    assert re.fullmatch(r"shoal: idle\[1\] .* was killed by SIGKILL while idle.*\n(  .*\n)+", driver.stderr)


def test_an_async_method_that_blocks_its_loop_is_named(drive):
    @drive
    def driver(cluster):
        class Server:
            async def patient(self):
                while not os.path.exists("open"):
                    await asyncio.sleep(0.01)

            async def greedy(self):
                await asyncio.sleep(0)
                wait_for("open")

        mesh = cluster.spawn(Server)()
        for future in [mesh.one(Server.patient)(), mesh.one(Server.greedy)()]:
            future.result()

    driver.wait_for_stderr("blocked the event loop")
    (driver.folder / "open").touch()
    driver.finish()
    assert re.fullmatch(r"server\[0\] \| shoal: async method greedy\(\) .*\n", driver.stderr)


def test_calls_that_wait_behind_a_push_still_run_at_a_stop(check):
    @check
    def program(cluster):
        import numpy

        class Model(Actor):
            def __init__(self, value):
                self.weights = {"w": numpy.full(3, value)}

            def first(self):
                return self.weights["w"][0]

        source, target = cluster.spawn(Model)(1), cluster.spawn(Model)(0)
        channel = shoal.weights.connect(source, lambda m: m.weights, target, lambda m: m.weights)

        def wait_until_refused(mesh):
            try:
                while mesh.ready():
                    time.sleep(0.002)
            except shoal.Error:
                pass

        source.one(Actor.run)(wait_until_refused, target)
        channel.push()
        seen = target.one(Model.first)()
        cluster.stop(wait=False)
        assert seen.result() == 1


def test_unread_errors_do_not_deadlock_on_a_pipe_that_a_python_thread_drains(check):
    @check
    def program():
        mesh = spawn().ready()
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        heard = bytearray()

        def drain():
            while heard.count(b"nobody read this error") < 20:
                heard.extend(os.read(reader, 4096))

        def shout():
            raise ValueError("a" * 50_000)

        drainer = threading.Thread(target=drain)
        drainer.start()
        futures = [mesh.one(Actor.run)(shout) for _ in range(20)]
        mesh.one(Actor.run)(int).result()
        assert [future.cancel() for future in futures] == [False] * 20
        del futures
        drainer.join()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def test_a_daemon_thread_that_is_unpickling_does_not_spoil_the_exit(check):
    @check
    def program():
        unpickling = threading.Event()

        def spin():
            sys.modules["__main__"].unpickling.set()
            while True:
                pass

        class Endless:
            def __reduce__(self):
                return spin, ()

        threading.Thread(target=spawn().one(Actor.run)(Endless).result, daemon=True).start()
        unpickling.wait()
