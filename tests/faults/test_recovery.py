"""Restarts and deadlines."""

import os
import pickle
import re
import signal
import time

import cloudpickle
import numpy
import pytest

import shoal


class Counter:
    def __init__(self, start=0):
        self.count = start
        self.weights = {"w": numpy.full(3, start)}

    def add(self):
        self.count += 1
        return self.count

    def run(self, function, *args):
        return function(*args)

    def first_weight(self):
        return self.weights["w"][0]

    def items(self, seconds):
        yield from range(3)
        time.sleep(seconds)

    async def nap(self, seconds):
        await __import__("asyncio").sleep(seconds)


@pytest.fixture
def cluster(request, runs):
    cloudpickle.register_pickle_by_value(request.module)
    with shoal.start() as cluster:
        yield cluster
    cloudpickle.unregister_pickle_by_value(request.module)


def kill(part):
    with pytest.raises(shoal.WorkerDied) as caught:
        part.one(Counter.run)(signal.raise_signal, signal.SIGKILL).result()
    return caught.value


def test_ten_restarts_are_each_clean_while_another_mesh_goes_on(cluster):
    mesh = cluster.spawn(Counter, 3)(shoal.each([10, 20, 30]))
    other = cluster.spawn(Counter)()
    old_slice = mesh[1:]
    pids = set()
    for round in range(10):
        pids.update(mesh.all(Counter.run)(os.getpid).result())
        assert mesh.all(Counter.add)().result() == [11, 21, 31]
        assert old_slice.all(Counter.add)().result() == [22, 32]
        mesh[round % 3].one(Counter.run)(signal.raise_signal, signal.SIGKILL)
        late = mesh.all(Counter.add)()
        with pytest.raises(shoal.WorkerDied):
            late.result()
        mesh.restart()
        assert other.one(Counter.add)().result() == round + 1
    assert len(pids) == 30
    assert other.one(Counter.run)(lambda: old_slice.all(Counter.add)().result()).result() == [21, 31]


def test_a_pool_goes_on_without_a_dead_rank_and_gets_just_that_one_back(cluster):
    pool = cluster.spawn(Counter, 3)()
    pool.all(Counter.add)().result()
    kill(pool[1])
    assert {pool.one(Counter.run)(os.getenv, "RANK").result() for _ in range(10)} <= {"0", "2"}
    for count in (1, 2):  # as when several calls report one death
        pool.restart(only_dead=True)
        assert pool.all(Counter.add)().result() == [count + 1, count, count + 1]
    assert [status.phase for status in pool.status()] == ["idle"] * 3


def test_a_restart_keeps_the_arguments_as_they_were_given(cluster):
    class MeshController(Counter):
        def __init__(self, data):
            self.count = int(data.sum())
            data[:] = 0

    data = numpy.ones(1 << 20)
    mesh = cluster.spawn(MeshController)(data).ready()
    data[:] = 5
    mesh.restart()
    assert mesh.one(Counter.add)().result() == (1 << 20) + 1


def test_a_restart_retries_a_failed_constructor_and_a_stopped_mesh_refuses(cluster, tmp_path):
    class Reader(Counter):
        def __init__(self, file):
            self.count = int(file.read_text())

    mesh = cluster.spawn(Reader, 2)(tmp_path / "file")
    with pytest.raises(FileNotFoundError):
        mesh.ready()
    (tmp_path / "file").write_text("4")
    mesh.restart()
    assert mesh.ready().all(Counter.add)().result() == [5, 5]
    with pytest.raises(shoal.Error, match="only the driver can restart"):
        mesh[0].one(Counter.run)(mesh.restart).result()
    mesh.stop()
    with pytest.raises(shoal.Error, match="spawn it again"):
        mesh.restart()


def test_a_restarted_mesh_forms_its_process_group_again_on_the_same_gpus(cluster, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")

    class Peer(Counter):
        def __init__(self):
            import torch.distributed

            torch.distributed.init_process_group("gloo")

        def meet(self):
            import torch.distributed

            torch.distributed.barrier()
            return os.environ["CUDA_VISIBLE_DEVICES"]

    mesh = cluster.spawn(Peer, 2, gpus=1)().ready()
    kill(mesh[1])
    mesh.restart()
    assert mesh.all(Peer.meet)().result() == ["4", "6"]


def test_a_channel_stays_valid_when_either_side_is_restarted(cluster):
    source, target = cluster.spawn(Counter)(7), cluster.spawn(Counter, 2)(0)
    channel = shoal.weights.connect(source, lambda actor: actor.weights, target, lambda actor: actor.weights)
    for part in (target[1], source):
        channel.push().result()
        kill(part)
        part.restart()
        channel.push().result()
        assert target.all(Counter.first_weight)().result() == [7, 7]


def test_a_deadline_ends_the_stuck_rank_alone_and_says_where_it_was(cluster):
    def stuck_on_one():
        while shoal.context().rank == 1:
            sum(range(1 << 62))

    mesh = cluster.spawn(Counter, 2)().ready()
    with pytest.raises(shoal.WorkerDied, match="deadline of 1 s during run") as caught:
        mesh[1].with_deadline(1).all(Counter.run)(stuck_on_one).result()
    assert re.search(r"last at  .*test_recovery.py:\d+ in stuck_on_one", str(caught.value))
    mesh[1].restart()
    assert mesh.all(Counter.add)().result() == [1, 1]


def test_a_deadline_counts_only_its_own_calls_running_time(cluster):
    mesh = cluster.spawn(Counter)()
    bounded = pickle.loads(pickle.dumps(mesh.with_deadline(1)))
    bounded.one(Counter.add)()
    mesh.one(Counter.run)(time.sleep, 1.5)
    assert bounded.one(Counter.add)().result() == 2


@pytest.mark.parametrize("verb", ["stream", "async"])
def test_a_deadline_holds_for_streams_and_async_methods(cluster, verb):
    mesh = cluster.spawn(Counter)().ready().with_deadline(0.5)
    wait = (
        mesh.stream(Counter.items)(1000)
        if verb == "stream"
        else iter(mesh.one(Counter.nap)(1000).result, None)
    )
    with pytest.raises(shoal.WorkerDied, match="deadline"):
        list(wait)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "1", None, True])
def test_a_deadline_must_be_a_positive_number(cluster, seconds):
    with pytest.raises(ValueError, match="positive number of seconds"):
        cluster.spawn(Counter)().with_deadline(seconds)
