"""How many bytes move, when they are freed, and what happens at the limit."""

import gc
import os
import signal
import time
import weakref

import numpy as np
import pytest
from data_actors import CountsPicklings, Runner

import shoal
from shoal import after, each, rows

MIB = 1 << 20


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 8)()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def usage(mesh):
    """MiB in use and MiB ever allocated: the driver's, then each rank's."""

    def measure(_, mesh):
        in_use, _, ever = mesh._runtime.node.memory_usage()
        return in_use / MIB, ever / MIB

    return np.array([measure(None, mesh), *mesh.all(Runner.run)(measure, mesh).result()]).T


def allocated_by(mesh, work):
    before = usage(mesh)[1]
    work()
    return (usage(mesh)[1] - before).round().tolist()


def wait_until_freed(mesh):
    """Releases are messages, so they take a moment."""
    deadline = time.monotonic() + 60
    while (in_use := usage(mesh)[0]).any():
        assert time.monotonic() < deadline, in_use


@pytest.mark.parametrize("send", [rows, lambda array: array, lambda array: each([array] * 8), each])
def test_64_mib_over_8_ranks_moves_64_mib(mesh, send):
    array = np.ones((8, 8 * MIB), np.uint8)
    moved = allocated_by(mesh, lambda: mesh.all(Runner.apply)(send(array), np.min).result())
    assert moved == [64] + [0] * 8


def test_replicas_share_one_piece(mesh):
    layout = shoal.Layout([0, 1] * 4, [True] * 2 + [False] * 6)
    array = np.ones((2, 4 * MIB), np.uint8)
    assert allocated_by(mesh, lambda: mesh.map(Runner.echo, layout)(array).result()) == [8, 4, 4] + [0] * 6


def test_a_view_carries_only_its_own_elements(mesh):
    view = np.ones((8, 8 * MIB), np.uint8)[:, ::8]
    assert allocated_by(mesh, lambda: mesh.one(Runner.apply)(view, len).result())[0] == 8


def test_a_result_that_feeds_another_call_is_not_copied_again(mesh):
    def work():
        made = mesh[:2].map(Runner.apply)([0, 1], lambda _: np.ones((3, MIB), np.uint8))
        assert mesh[2:].map(Runner.apply)(made, np.sum).result() == (MIB,) * 6

    assert allocated_by(mesh, work) == [0, 3, 3] + [0] * 6


@pytest.mark.parametrize(
    "send", [lambda value: value, lambda value: each([value] * 8), lambda value: rows(([0] * 8, value))]
)
def test_an_object_sent_to_all_is_pickled_once(mesh, send):
    CountsPicklings.picklings = 0
    mesh.all(Runner.apply)(send(CountsPicklings()), bool).result()
    assert CountsPicklings.picklings == 1


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("method", [Runner.apply, Runner.apply_async])
@pytest.mark.parametrize("send", [lambda array: array, rows, each])
def test_an_argument_is_let_go(mesh, send, method):
    array = np.ones((8, MIB), np.uint8)
    alive = weakref.ref(array)
    future = mesh.all(method)(send(array), len)
    del array
    assert alive() is None
    future.result()
    wait_until_freed(mesh)


@pytest.mark.usefixtures("no_collector")
def test_a_result_is_freed_with_its_last_future_and_dependent_call(mesh, tmp_path):
    wait_until_freed(mesh)
    os.mkfifo(gate := tmp_path / "gate")
    mesh[1].one(Runner.run)(lambda _: gate.read_text())
    made = mesh[0].one(Runner.apply)(4 * MIB, lambda size: np.ones(size, np.uint8))
    dependent = mesh[1].map(Runner.apply)(made, np.sum)
    assert len(made.result()) == 4 * MIB
    del made
    assert round(usage(mesh[0])[0][1]) == 4
    gate.write_text("")
    assert dependent.result() == (4 * MIB,)
    wait_until_freed(mesh)


@pytest.mark.usefixtures("no_collector")
def test_a_failed_call_lets_its_arguments_go(mesh):
    with pytest.raises(ZeroDivisionError):
        mesh.map(Runner.apply)(np.ones((8, MIB), np.uint8), lambda piece: 1 / 0).result()
    wait_until_freed(mesh)


@pytest.mark.parametrize("killed", [False, True])
def test_a_result_outlives_its_worker(cluster, mesh, killed):
    producer = cluster.spawn(Runner)()
    made = producer.one(Runner.apply)(MIB, np.arange)
    pid = producer.one(Runner.run)(lambda _: os.getpid()).result()
    if killed:
        with pytest.raises(shoal.WorkerDied):
            producer.one(Runner.apply)(pid, os.kill, signal.SIGKILL).result()
    producer.stop()
    assert mesh[0].one(Runner.apply)(after(made), np.max).result() == MIB - 1
    np.testing.assert_array_equal(made.result(), np.arange(MIB))


@pytest.fixture
def small_arena(monkeypatch):
    monkeypatch.setenv("SHOAL_SHARED_MEMORY_MIB", "16")
    with shoal.start() as cluster:
        yield cluster.spawn(Runner)()


def test_a_value_over_the_limit_fails_its_call_and_the_worker_lives(small_arena):
    def five_gib(_):
        return np.broadcast_to(np.uint8(1), 5 << 30)

    call = small_arena.one(Runner.apply)
    with pytest.raises(shoal.Error, match=r"5(\.0)? GiB.*limit is 16(\.0)? MiB"):
        call(five_gib(None), len).result()
    with pytest.raises(shoal.Error, match=r"5(\.0)? GiB.*limit is 16(\.0)? MiB"):
        call(None, five_gib).result()
    assert call(np.ones(MIB, np.uint8), np.sum).result() == MIB


def test_a_replay_buffer_that_keeps_views_does_not_exhaust_the_arena(small_arena):
    call = small_arena.one(Runner.run)
    for step in range(64):
        batch = np.full(MIB, step, np.uint8)
        call(lambda actor, array: vars(actor).setdefault("replay", []).append(array[:2]), batch).result()
    assert call(lambda actor: [view.sum() for view in actor.replay]).result() == list(range(0, 128, 2))


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["argument", "result"])
def test_five_gib_arrive(direction):
    def make(_):
        return np.broadcast_to(np.arange(5 * 1024)[:, None], (5 * 1024, MIB // 8))

    def edges(array):
        return array.nbytes, array[:, 0].tolist(), array[:, -1].tolist()

    with shoal.start() as cluster:
        call = cluster.spawn(Runner)().one(Runner.apply)
        seen = call(make(None), edges).result() if direction == "argument" else edges(call(0, make).result())
    assert seen == (5 << 30, list(range(5 * 1024)), list(range(5 * 1024)))
