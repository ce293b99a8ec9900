import os
import sys

import pytest
from prelude import Actor, forever, raised, spawn, start, touch, wait_for

import shoal

pytestmark = pytest.mark.usefixtures("quiet_forks")


def test_a_fork_of_the_driver_cannot_use_the_run_and_its_exit_does_not_end_it(check):
    @check
    def program(cluster):
        def descriptors():
            return len(os.listdir("/proc/self/fd"))

        cluster.stop()
        without_shoal = descriptors()
        cluster = start()
        mesh = spawn(2).ready()
        pending = mesh.all(Actor.run)(wait_for, "open")
        with cluster:
            if (child := os.fork()) == 0:
                assert descriptors() <= without_shoal
                for attempt in (pending.result, pending.cancel, lambda: mesh.one(Actor.run)(int), spawn):
                    assert "fork" in str(raised(shoal.Error, attempt))
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
            touch("open")
            assert pending.result() == [None, None]


def test_a_fork_can_start_a_run_of_its_own_and_so_can_a_worker(check):
    @check
    def program():
        import multiprocessing

        def own_run(size):
            with shoal.start() as own:
                return own.spawn(Actor, size)().all(Actor.run)(lambda: shoal.context().size).result()

        mesh = spawn().ready()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(own_run, [2]) == [2, 2]
        assert mesh.one(Actor.run)(own_run, 2).result() == [2, 2]


def test_a_fork_of_a_worker_exits_as_in_any_program(drive):
    @drive
    def driver(cluster):
        def fork(leave):
            if (child := os.fork()) == 0:
                return leave()
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        class Concurrent(Actor):
            async def idle(self): ...

        for mesh in (spawn(), cluster.spawn(Concurrent)()):
            for leave in (lambda: sys.exit(7), lambda: os._exit(8), lambda: "returned"):
                print(mesh.one(Actor.run)(fork, leave).result())

    assert driver.finish().split() == ["7", "8", "1"] * 2
    assert "this process is a fork" in driver.stderr


def test_a_workers_fork_does_not_hide_its_death(check):
    @check
    def program():
        def fork_and_die():
            if os.fork() == 0:
                os.setsid()
                forever()
            os._exit(3)

        try:
            spawn().one(Actor.run)(fork_and_die).result()
        except shoal.WorkerDied as died:
            sys.exit(died.exit_code - 3)
        sys.exit("the call returned")


def test_a_fork_keeps_a_received_array_as_it_was(check):
    @check
    def program():
        import numpy

        def change_after_fork(array):
            reader, writer = os.pipe()
            if (child := os.fork()) == 0:
                os.read(reader, 1)
                os._exit(int(array[0]))
            array[0] = 7
            os.write(writer, b"x")
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        mesh = spawn()
        # Later rounds use the same pages, which must be shared again by then.
        for value in (1, 2, 3, 4):
            assert mesh.one(Actor.run)(change_after_fork, numpy.full(100_000, value)).result() == value
