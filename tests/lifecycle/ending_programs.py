"""Programs whose last calls nobody waits for. The first argument names one."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import shoal
from shoal._util import timeouts


def until(file):
    while not os.path.exists(file):
        time.sleep(0.002)


class Trainer:
    def save(self, name="saved"):
        print("saving")
        until("open")
        Path(name).touch()

    async def save_in_the_loop(self):
        await asyncio.to_thread(self.save)

    def hand_over(self, other, gate=None):
        if gate:
            until(gate)
        other.all(Trainer.save)()

    def relay(self, other):
        other.all(Trainer.hang)().result()

    def hang(self):
        print("hanging")
        until("never")

    def nap(self, seconds):
        time.sleep(seconds)

    def tick(self, mesh):
        time.sleep(0.01)
        mesh.all(Trainer.tick)(mesh)

    def fail(self, *_):
        raise OSError("the disk is full")

    def drop_a_failure(self, other):
        list(shoal.as_completed([other.all(Trainer.fail)()]))

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def items(self):
        yield 1
        self.hang()

    def broken_items(self):
        yield 1
        self.fail()


def spawn(cluster, **options):
    return cluster.spawn(Trainer, name="trainer" if not options else None, **options)().ready()


def other(cluster):
    return cluster.spawn(Trainer, name="other")().ready()


def done(future):
    return next(shoal.as_completed([future]))


def saves_at_the_end_of_a_block():
    with shoal.start() as cluster:
        spawn(cluster).all(Trainer.save)()


def saves_at_exit():
    spawn(shoal.start()).all(Trainer.save_in_the_loop)()


def saves_before_exiting_with_0():
    with shoal.start() as cluster:
        spawn(cluster).all(Trainer.save)()
        sys.exit(0)


def saves_before_its_mesh_stops():
    mesh = spawn(shoal.start())
    mesh.all(Trainer.save)()
    mesh.stop()
    assert os.path.exists("saved")


def saves_before_a_guest_leaves():
    cluster = shoal.start()
    guest = spawn(cluster, inside=spawn(cluster))
    guest.all(Trainer.save_in_the_loop)()
    guest.stop()
    assert os.path.exists("saved")


def saves_through_a_worker():
    with shoal.start() as cluster:
        spawn(cluster).all(Trainer.hand_over)(other(cluster)).result()


def saves_by_a_call_that_is_made_during_the_wait():
    with shoal.start() as cluster:
        first, second = spawn(cluster), other(cluster)
        first.all(Trainer.nap)(0.3)
        first.all(Trainer.hand_over)(second)


def gives_up():
    """Each of these would hold the end up for good."""
    with shoal.start() as cluster:
        meshes = cluster.spawn(Trainer, 8)().ready()
        with contextlib.suppress(shoal.WaitTimeout):
            meshes[0].all(Trainer.hang)().result(0.01)
        with contextlib.suppress(shoal.WaitTimeout):
            list(shoal.as_completed([meshes[rank].all(Trainer.hang)() for rank in (1, 2)], 0.01))
        with contextlib.suppress(TimeoutError):
            asyncio.run(asyncio.wait_for(meshes[3].all(Trainer.hang)(), 0.01))
        running = meshes[4].all(Trainer.hang)()
        while meshes[4].status()[0].phase != "running":
            pass
        assert not running.cancel()
        stream = meshes[5].stream(Trainer.items)()
        next(iter(stream))
        with contextlib.suppress(shoal.WaitTimeout):
            meshes[6].all(Trainer.relay)(meshes[7]).result(0.2)


def raises():
    with shoal.start() as cluster:
        spawn(cluster).all(Trainer.hang)()
        raise KeyError("mine")


def hangs_in_a_block():
    with shoal.start() as cluster:
        spawn(cluster).all(Trainer.hang)()


def hangs_at_exit():
    spawn(shoal.start()).all(Trainer.hang)()


def stalls():
    with shoal.start(stall_after=0.3) as cluster:
        mesh = spawn(cluster)
        mesh.all(Trainer.tick)(mesh)


def is_slow_but_steady():
    with shoal.start(stall_after=1) as cluster:
        mesh = spawn(cluster)
        futures = [mesh.all(Trainer.nap)(0.05) for _ in range(50)]
    assert all(future.result() == [None] for future in futures)


def drops_a_failure():
    with shoal.start() as cluster:
        spawn(cluster).all(Trainer.fail)()
    print("uploading")


def holds_a_failure():
    global held
    with shoal.start() as cluster:
        held = spawn(cluster).all(Trainer.fail)()


def drops_a_failure_at_exit():
    spawn(shoal.start()).all(Trainer.fail)()


def drops_a_failure_in_a_worker():
    with shoal.start() as cluster:
        spawn(cluster).all(Trainer.drop_a_failure)(other(cluster)).result()


def drops_a_failure_that_it_passed_on():
    with shoal.start() as cluster:
        mesh = spawn(cluster)
        mesh.all(Trainer.nap)(shoal.after(mesh.one(Trainer.fail)()))


def drops_a_death():
    with shoal.start() as cluster:
        spawn(cluster).all(Trainer.crash)()


def calls_a_worker_that_died_while_idle():
    with shoal.start() as cluster:
        mesh = spawn(cluster)
        os.kill(mesh.status()[0].pid, signal.SIGKILL)
        while mesh.status()[0].phase != "dead":
            pass
        mesh.all(Trainer.save)()


def calls_a_stopped_mesh():
    with shoal.start() as cluster:
        mesh = spawn(cluster)
        mesh.stop()
        mesh.all(Trainer.save)()


def restarts_under_a_call():
    with shoal.start() as cluster:
        mesh = spawn(cluster)
        mesh.all(Trainer.nap)(100)
        mesh.restart()
        mesh.ready()


def fails_in_a_hook():
    class Closing(Trainer):
        __shoal_shutdown__ = Trainer.fail

    with shoal.start() as cluster:
        cluster.spawn(Closing)().ready()


def drops_a_failure_inside_a_handler():
    try:
        raise ImportError
    except ImportError:
        drops_a_failure()


def holds_a_failure_in_a_child():
    child = multiprocessing.get_context("fork").Process(target=holds_a_failure)
    child.start()
    child.join()
    sys.exit(child.exitcode)


def has_its_own_status():
    spawn(shoal.start()).all(Trainer.fail)()
    sys.exit(7)


def handles_every_failure():
    with shoal.start() as cluster:
        mesh, doomed = spawn(cluster), other(cluster)
        with contextlib.suppress(OSError):
            mesh.all(Trainer.nap)(shoal.after(mesh.one(Trainer.fail)())).result()
        done(mesh.all(Trainer.fail)()).cancel()
        done(mesh.all(Trainer.nap)(shoal.after(mesh.one(Trainer.fail)()))).cancel()
        stream = mesh.stream(Trainer.broken_items)()
        mesh.all(Trainer.nap)(0).result()
        stream.close()
        first, *_ = [doomed.all(Trainer.crash)() for _ in range(3)]
        with contextlib.suppress(shoal.WorkerDied):
            first.result()
        late = mesh.all(Trainer.fail)()
    with contextlib.suppress(OSError):
        late.result()


if __name__ == "__main__":
    if sys.argv[1].startswith("hangs"):  # its test waits for the stop to speak
        timeouts.STILL_STOPPING = 0.3
    globals()[sys.argv[1]]()
