import asyncio
import contextlib
import contextvars
import os
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from probes import Probe, ask

import shoal
from shoal import weights


class Model(Probe):
    def __init__(self, value=0.0, farewell=None):
        if value is None:
            raise KeyError("no value")
        self.weight = np.full(4, value)
        self.born_in = shoal.context().mesh
        self.farewell = farewell

    def state(self):
        return {"weight": self.weight}

    def read(self):
        return self.born_in, self.weight[0]

    def double(self, rows):
        return [2 * row for row in rows]

    def names(self):
        while True:
            yield shoal.context().mesh

    async def name_later(self):
        await asyncio.sleep(0.01)
        return shoal.context().mesh

    def __shoal_shutdown__(self):
        if self.farewell:
            (self.farewell / f"{shoal.context().mesh}-{shoal.context().rank}").touch()


class Waiter(Model):
    """What it notes outlasts it, in a folder."""

    def __init__(self, folder):
        super().__init__(farewell=folder)
        self.gate = asyncio.Event()
        weakref.finalize(self, (folder / f"{self.born_in}-freed").touch)

    async def wait(self):
        await self.gate.wait()
        return self.born_in

    async def items(self):
        yield await self.wait()

    async def wait_stubbornly(self):
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await self.wait()

    async def wait_in_background(self, *version):
        async def background():
            try:
                await self.wait()
            finally:
                await asyncio.sleep(0)
                (self.farewell / f"{shoal.context().mesh}-unwound").touch()

        self.task = asyncio.create_task(background())
        await asyncio.sleep(0)  # a task that is cancelled before its first step has nothing to unwind

    async def open(self):
        self.gate.set()

    async def dawdle(self):
        time.sleep(0.3)  # so that a stop is the next turn, before the loop has forgotten this task


@pytest.fixture
def waiters(cluster, tmp_path):
    host = cluster.spawn(Waiter, name="host")(tmp_path)
    yield host, cluster.spawn(Waiter, name="guest", inside=host)(tmp_path).ready()
    host.stop()


@pytest.fixture
def trainer(cluster):
    mesh = cluster.spawn(Model, 2, name="trainer")(1.0)
    yield mesh
    mesh.stop()


def test_a_guest_has_its_own_actors_name_and_shape_in_the_same_processes(cluster, trainer):
    critic = cluster.spawn(Model, {"dp": 1, "tp": 2}, name="critic", inside=trainer)(shoal.each([2.0, 3.0]))
    assert ask(critic, os.getpid) == ask(trainer, os.getpid)
    assert critic.all(Model.read)().result() == [("critic", 2.0), ("critic", 3.0)]
    assert trainer.all(Model.read)().result() == [("trainer", 1.0)] * 2
    assert ask(critic[1], lambda: shoal.context().coords) == [{"dp": 0, "tp": 1}]
    assert critic.map(Model.double, "tp")([1, 2, 3]).result() == [2, 4, 6]
    later = [mesh[0].one(Model.name_later)() for mesh in (critic, trainer)]
    assert [future.result() for future in later] == ["critic", "trainer"]
    assert {name for _, name in zip(range(40), critic[0].stream(Model.names)(), strict=False)} == {"critic"}
    assert ask(trainer[0], lambda: shoal.find("critic")[1].one(Model.read)().result()) == [("critic", 3.0)]
    with pytest.raises(ZeroDivisionError) as caught:
        ask(critic[1], lambda: 1 / 0)
    assert caught.value.__notes__[0].startswith("critic[1] on ")


def test_stopping_a_guest_removes_only_its_actors(cluster, trainer, tmp_path):
    critic = cluster.spawn(Model, 2, name="critic", inside=trainer)(farewell=tmp_path)
    stream = critic[0].stream(Model.names)()
    critic.stop()
    assert sorted(os.listdir(tmp_path)) == ["critic-0", "critic-1"]
    assert trainer.all(Model.read)().result() == [("trainer", 1.0)] * 2
    cluster.spawn(Model, 2, name="critic", inside=trainer)().ready()
    for use in critic.all(Model.read)().result, lambda: list(stream), critic.restart:
        with pytest.raises(shoal.Error, match="was stopped"):
            use()


def test_stopping_a_guest_fails_its_open_calls_and_leaves_its_hosts(waiters):
    host, guest = waiters
    hosts = host.one(Waiter.wait)()
    calls = [guest.one(method)() for method in (Waiter.wait, Waiter.wait_stubbornly)]
    stream = guest.stream(Waiter.items)()
    guest.stop(wait=False)
    for use in *(call.result for call in calls), lambda: list(stream):
        with pytest.raises(shoal.Error, match="mesh 'guest' was stopped before this call had finished"):
            use()
    host.one(Waiter.open)().result()
    assert hosts.result() == "host"


@pytest.mark.parametrize("starter", ["method", "push"])
def test_a_stopped_guests_background_tasks_end_and_its_actor_is_freed(waiters, tmp_path, starter):
    host, guest = waiters
    host.one(Waiter.wait_in_background)().result()
    if starter == "method":
        guest.one(Waiter.wait_in_background)().result()
    else:
        weights.connect(
            host, Model.state, guest, Model.state, after=Waiter.wait_in_background
        ).push().result()
    guest.stop()
    assert sorted(os.listdir(tmp_path)) == ["guest-0", "guest-freed", "guest-unwound"]


def test_a_guests_hook_may_await_a_cancelled_task_and_leave_another(cluster, trainer, tmp_path):
    class Untidy(Waiter):
        async def __shoal_shutdown__(self):
            cancelled = self.task
            await self.wait_in_background()
            await cancelled

    guest = cluster.spawn(Untidy, 2, name="guest", inside=trainer)(tmp_path)
    guest.all(Waiter.wait_in_background)().result()
    guest.stop()
    assert "guest-freed" in os.listdir(tmp_path)


def test_hooks_run_when_the_last_async_call_ends_just_before_a_stop(waiters, tmp_path):
    host, _ = waiters
    last = host.one(Waiter.dawdle)()
    host.stop()
    last.result()
    assert {"host-0", "guest-0"} <= set(os.listdir(tmp_path))


def test_a_thread_that_is_given_a_guests_context_names_the_guest(cluster, trainer):
    class Threaded:
        def keep(self):
            self.context = contextvars.copy_context()

        async def names(self):
            with ThreadPoolExecutor(1) as thread:
                given = thread.submit(self.context.run, shoal.context).result()
            return given.mesh, (await asyncio.to_thread(shoal.context)).mesh

    guest = cluster.spawn(Threaded, 2, name="guest", inside=trainer)()
    guest.all(Threaded.keep)()
    assert guest.all(Threaded.names)().result() == [("guest", "guest")] * 2


def test_guests_end_with_their_workers(cluster, trainer, tmp_path):
    critic = cluster.spawn(Model, 2, name="critic", inside=trainer)(farewell=tmp_path).ready()
    trainer.stop()
    assert len(os.listdir(tmp_path)) == 2
    with pytest.raises(shoal.Error, match="was stopped"):
        ask(critic, int)
    with pytest.raises(shoal.Error, match="no running mesh"):
        shoal.find("critic")


def test_a_guests_failed_constructor_leaves_the_workers_and_frees_its_name(cluster, trainer):
    critic = cluster.spawn(Model, 2, name="critic", inside=trainer)(shoal.each([None, 1.0]))
    for use in critic.ready, critic.all(Model.read)().result:
        with pytest.raises(KeyError, match="no value"):
            use()
    again = cluster.spawn(Model, 2, name="critic", inside=trainer)(5.0)
    assert again.all(Model.read)().result() == [("critic", 5.0)] * 2


def test_weights_move_between_actors_of_one_process(cluster, trainer):
    sampler = cluster.spawn(Model, 2, name="sampler", inside=trainer)(0.0)
    weights.connect(trainer, Model.state, sampler, Model.state).push().result()
    assert sampler.all(Model.read)().result() == [("sampler", 1.0)] * 2


def test_a_restart_makes_every_actor_again_and_channels_catch_up(cluster, trainer, spawn):
    sampler = cluster.spawn(Model, 2, name="sampler", inside=trainer)(0.0)
    source = cluster.spawn(Model)(7.0)
    weights.connect(source, Model.state, sampler, Model.state).push().result()
    before = ask(trainer, os.getpid)
    with pytest.raises(shoal.WorkerDied):
        ask(sampler[1], signal.raise_signal, signal.SIGKILL)
    sampler.restart(only_dead=True)
    assert sampler.ready().all(Model.read)().result() == [("sampler", 7.0)] * 2
    assert trainer.all(Model.read)().result() == [("trainer", 1.0)] * 2
    assert [old == new for old, new in zip(before, ask(trainer, os.getpid), strict=True)] == [True, False]
    source.stop()


def test_inside_takes_an_equal_size_and_no_process_options(cluster, trainer):
    for shape, options, text in [
        (3, {"inside": trainer}, "must have its 2 ranks, not 3"),
        (1, {"inside": trainer[0]}, "a whole mesh"),
        (2, {"inside": trainer, "gpus": 0}, "takes no gpus="),
        (2, {"inside": trainer, "name": "trainer"}, "already running"),
    ]:
        with pytest.raises(ValueError, match=text):
            cluster.spawn(Model, shape, **options)()
