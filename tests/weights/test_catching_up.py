"""After restarts, equal versions still mean equal weights."""

import contextlib
import os
import threading

import pytest
from forking import forked
from weight_actors import Model, connect
from weight_values import POISON

import shoal
from shoal import weights
from shoal.weights._endpoint import mesh_channel


def served(mesh):
    return mesh.all(Model.serve)().result()


def crash(*meshes):
    for mesh in meshes:
        with pytest.raises(shoal.WorkerDied):
            mesh.all(Model.crash)().result()


@pytest.fixture(scope="module")
def forking(cluster):
    """Its idle worker keeps the process alive from which the tests' own are forked."""
    options = forked("weight_actors")
    cluster.spawn(Model, **options)().ready()
    return options


@pytest.fixture
def spawn(cluster, forking):
    meshes = []

    def spawn(size=1, *args, inside=None):
        options = forking if inside is None else {"inside": inside}
        meshes.append(cluster.spawn(Model, size, **options)(*args))
        return meshes[-1]

    yield spawn
    for mesh in meshes:
        mesh.stop(wait=False)


@pytest.fixture
def trainer(spawn):
    trainer = spawn()
    trainer.all(Model.train)()
    return trainer


@pytest.mark.parametrize("fate", ["trains on", "dies", "restarts", "stops"])
def test_a_restarted_target_copies_a_peer_whatever_became_of_the_source(spawn, trainer, fate):
    samplers = spawn(4, True)
    connect(trainer, samplers).push().result()
    {
        "trains on": trainer.all(Model.train),
        "dies": lambda: crash(trainer),
        "restarts": trainer.restart,
        "stops": trainer.stop,
    }[fate]()
    for ranks in [0, 1], [2, 3]:  # the second time, from those that caught up
        samplers[ranks].restart()
        assert served(samplers) == [(1, 100)] * 4


@pytest.mark.parametrize("snapshot", [False, True])
def test_among_many_ranks_one_gathers_what_all_must_know(spawn, trainer, monkeypatch, snapshot):
    monkeypatch.setattr(mesh_channel, "few_readers", 0)
    samplers = spawn(4, True)
    channel = weights.connect(
        trainer, Model.weights, samplers, Model.weights, after=Model.note, snapshot=snapshot
    )
    assert [push.result().version for push in (channel.push(), channel.push())] == [1, 2]
    samplers[0].restart()
    assert served(samplers) == [(2, 100)] * 4
    samplers.restart()
    assert served(samplers) == [(3, 100)] * 4
    assert channel.push().result().version == 4


def test_with_no_peer_the_sources_weights_go_to_all_as_a_new_version(spawn, trainer):
    samplers = spawn(2, True)
    channel = connect(trainer, samplers)
    channel.push().result()
    trainer.all(Model.train)()
    samplers[1].restart()
    assert served(samplers) == [(2, 200)] * 2
    assert channel.push().result().version == 3


def test_a_peer_that_has_changed_its_weights_since_is_not_copied(spawn, trainer):
    samplers = spawn(2)
    connect(trainer, samplers, after=Model.alter).push().result()
    samplers[0].restart()
    assert served(samplers) == [(2, 200)] * 2


@pytest.mark.parametrize("shares_processes", [False, True])
def test_a_restarted_source_feeds_nobody_until_it_pushes(spawn, trainer, shares_processes):
    sampler = spawn(inside=trainer if shares_processes else None)
    channel = connect(trainer, sampler)
    channel.push().result()
    trainer.restart()
    sampler.restart()
    with pytest.raises(weights.Incomplete, match="restarted too"):
        served(sampler)
    trainer.all(Model.train)()
    assert channel.push().result().version == 2
    if not shares_processes:
        sampler.restart()
    assert served(sampler) == [(2 if shares_processes else 3, 100)]


def test_peers_that_are_restarted_in_turn_or_are_dead_hold_nobody_up(spawn, trainer):
    samplers = spawn(3)
    connect(trainer, samplers).push().result()
    crash(samplers[2])
    samplers[0].restart()
    samplers[1].restart()
    first, second = served(samplers[:2])
    assert first == second
    assert first[1] == 100


def test_a_channel_that_a_worker_connected_feeds_restarted_targets_even_after_that_worker(spawn, trainer):
    sampler, helper = spawn(), spawn()
    helper.all(Model.connect)(trainer, sampler).result()
    helper.stop()
    sampler.restart()
    assert served(sampler) == [(2, 100)]


def test_a_channel_that_was_never_pushed_or_was_closed_elsewhere_feeds_nobody(spawn, trainer):
    sampler = spawn()
    channel = connect(trainer, sampler)
    sampler.restart()
    assert served(sampler) == [(0, POISON)]
    channel.push().result()
    spawn().all("__setattr__")("channel", channel).result()
    channel.close()
    sampler.restart()
    assert served(sampler) == [(0, POISON)]


def test_closing_pushing_restarting_and_stopping_may_race(cluster, spawn, trainer):
    samplers = spawn(2)
    for _ in range(12):
        channel, guest = connect(trainer, samplers), spawn(inside=trainer)
        channel.push().result()
        barrier, errors = threading.Barrier(4), []

        def push(channel=channel):
            with contextlib.suppress(shoal.Error):
                channel.push().result()

        def run(step, barrier=barrier, errors=errors):
            barrier.wait()
            try:
                step()
            except Exception as error:
                errors.append(error)

        steps = channel.close, push, samplers[0].restart, guest.stop
        threads = [threading.Thread(target=run, args=[step]) for step in steps]
        for method in threading.Thread.start, threading.Thread.join:
            list(map(method, threads))
        assert errors == []
        connect(trainer, samplers).push().result()
        assert served(samplers) == [(1, 100)] * 2


def test_versions_go_on_when_every_worker_was_restarted_and_no_report_was_read(spawn, trainer):
    sampler = spawn()
    channel = connect(trainer, sampler)
    unread = [channel.push() for _ in range(3)]
    served(sampler)
    trainer.restart()
    sampler.restart()
    assert channel.push().result().version == len(unread) + 1


@pytest.mark.parametrize(("halves", "version"), [(False, 1), (True, 2)])
def test_catching_up_does_not_wait_for_a_targets_endless_call(spawn, trainer, halves, version):
    samplers = spawn(2, halves)
    connect(trainer, samplers).push().result()
    endless = samplers[0].all(Model.serve_for_ever)()
    samplers[1].restart()
    assert served(samplers) == [(version, 100)] * 2
    endless.cancel()


def test_a_copy_from_a_peer_does_not_wait_for_the_source(spawn, trainer, tmp_path, capfd):
    samplers = spawn(2)
    connect(trainer, samplers).push().result()
    os.mkfifo(tmp_path / "gate")
    step = trainer.all(Model.wait_for)(tmp_path / "gate")
    samplers[1].restart()
    assert served(samplers) == [(1, 100)] * 2
    (tmp_path / "gate").write_text("open")
    step.result()
    assert "nobody read" not in capfd.readouterr().err
