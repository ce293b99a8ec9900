"""Pushes that free their source as soon as it has copied its shards."""

import os
import signal
import threading

import numpy as np
import pytest
from forking import forked
from weight_actors import Store
from weight_values import POISON, model

import shoal
from shoal import weights

FORKED = forked("weight_actors")


@pytest.fixture(scope="module")
def meshes(cluster):
    return [cluster.spawn(Store, 2, **FORKED)() for _ in range(2)]


@pytest.fixture(scope="module")
def pusher(cluster):
    return cluster.spawn(Store, 1, **FORKED)()


@pytest.fixture
def source(meshes):
    meshes[0].all(Store.load)(model, 1, "ab", 1 << 20)
    return meshes[0]


@pytest.fixture
def target(meshes):
    meshes[1].all(Store.load)(model, POISON, "ab", 1 << 20, "float64")
    return meshes[1]


@pytest.fixture
def gate(tmp_path):
    os.mkfifo(tmp_path / "gate")
    return tmp_path / "gate"


@pytest.fixture
def connect(source, target):
    channels = []

    def connect(gives="weights", **options):
        channels.append(weights.connect(source, gives, target, "weights", snapshot=True, **options))
        return channels[-1]

    yield connect
    for channel in channels:
        channel.close()


def versions(mesh):
    return mesh.all(Store.version)().result()


@pytest.mark.parametrize("options", [{}, {"delta": True}, {"transport": "tcp"}], ids=str)
def test_the_source_goes_on_while_the_target_is_busy(source, target, connect, gate, options):
    channel = connect(**options)
    for version in 1, 2:
        source.all(Store.fill)(version)
        target[1].one(Store.run)(lambda _: gate.read_text())
        push = channel.push()
        source.all(Store.fill)(99)
        assert versions(source) == [99, 99]
        assert not push.done()
        gate.write_text("")
        assert push.result().version == version
        assert versions(target) == [version] * 2
        channel.verify().result()  # against what was pushed


def test_pushes_in_a_row_keep_their_order_though_a_target_calls_the_source(source, target, connect):
    channel, reads = connect(), []
    for version in range(1, 11):
        source.all(Store.fill)(version)
        target[0].one(Store.run)(lambda _: source.all(Store.version)().result())
        channel.push()
        reads.append(target.all(Store.version)())
    assert [read.result() for read in reads] == [[version] * 2 for version in range(1, 11)]


@pytest.mark.parametrize("transport", [None, "tcp"])
def test_one_source_fails_and_the_next_push_is_whole_whoever_makes_it(
    source, target, connect, pusher, transport
):
    def gives(actor):
        if shoal.context().rank == 1 and actor.version() == 2:
            raise KeyError("not now")
        return actor.tensors

    channel = connect(gives, transport=transport)
    source.all(Store.fill)(2)
    with pytest.raises(shoal.Error, match=r"\[1\] could not take its snapshot: KeyError: 'not now'"):
        channel.push().result()
    assert versions(target) == [POISON] * 2
    source.all(Store.fill)(4)
    assert pusher.one(Store.run)(lambda _: channel.push().result().version).result() == 1
    assert versions(target) == [4, 4]


def test_two_processes_push_at_once_and_neither_can_cancel(source, target, connect, pusher):
    def push_often(_):
        pushes = [channel.push() for _ in range(15)]
        assert not pushes[-1].cancel()
        return [push.result().version for push in pushes]

    channel = connect()
    theirs = pusher.one(Store.run)(push_often)
    assert sorted(push_often(None) + theirs.result()) == list(range(1, 31))


def test_a_push_that_was_made_outlasts_close(source, target, connect, gate):
    channel = connect()
    target[0].one(Store.run)(lambda _: gate.read_text())
    push = channel.push()
    channel.close()
    versions(source)
    gate.write_text("")
    assert push.result().version == 1
    assert versions(target) == [1, 1]


def test_ties_hold_and_only_what_targets_want_is_kept(source, target, connect):
    def tie(actor):
        actor.tensors["b"] = actor.tensors["a"]

    def kept(_):
        from shoal.weights._endpoint import steps

        (ends,) = steps._channels.values()
        return {name: id(shards) for name, shards in ends.snapshot.weights.items()}

    for mesh in source, target:
        mesh.all(Store.run)(tie)
    channel = connect(lambda actor: actor.tensors | {"momentum": np.zeros(3)})
    channel.push().result()
    assert target.all(Store.run)(lambda actor: actor.tensors["b"][0]).result() == [1, 1]
    for copies in source.all(Store.run)(kept).result():
        assert copies.keys() == {"a", "b"}
        assert copies["a"] == copies["b"]


def test_a_restarted_target_catches_up(source, cluster):
    class Sampler(Store):
        def __init__(self):
            self.tensors = model(POISON, "ab", 1 << 20)

    target = cluster.spawn(Sampler, 1, **FORKED)()
    channel = weights.connect(source, "weights", target, "weights", snapshot=True)
    channel.push().result()
    target.restart()
    assert versions(target) == [1]
    source.all(Store.fill)(5)
    channel.push().result()
    assert versions(target) == [5]
    target.stop()


def test_a_source_that_dies_while_it_sends_is_named_with_its_signal(cluster, target, gate):
    source = cluster.spawn(Store, 2, **FORKED)()
    source.all(Store.load)(model, 6, "ab", 1 << 20)
    channel = weights.connect(source, "weights", target, "weights", snapshot=True)
    target[0].one(Store.run)(lambda _: gate.read_text())
    push = channel.push()
    os.kill(source[1].one(Store.run)(lambda _: os.getpid()).result(), signal.SIGKILL)
    gate.write_text("")
    with pytest.raises(shoal.WorkerDied) as death:
        push.result()
    assert (death.value.rank, death.value.signal) == (1, signal.SIGKILL)
    source.restart()
    source.all(Store.load)(model, 7, "ab", 1 << 20)
    channel.push().result()
    assert versions(target) == [7, 7]
    source.stop()


@pytest.mark.parametrize("wait", [True, False])
def test_stopping_the_source_waits_for_its_snapshot(cluster, target, gate, wait):
    source = cluster.spawn(Store, 2, **FORKED)()
    source.all(Store.load)(model, 6, "ab", 1 << 20)
    channel = weights.connect(source, "weights", target, "weights", snapshot=True)
    target[0].one(Store.run)(lambda _: gate.read_text())
    push = channel.push()
    opener = threading.Timer(0.3, gate.write_text, [""])
    opener.start()
    source.stop(wait=wait)
    opener.join()
    assert push.result().version == 1
    assert versions(target) == [6, 6]
