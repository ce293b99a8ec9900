"""Each push checks a sample of what arrived, and verify() all of it."""

import numpy as np
import pytest
from forking import forked
from local_ends import join, push, together
from prelude import spawn
from weight_actors import Store
from weight_values import POISON, fill, model, poison, values

import shoal
from shoal import weights
from shoal.weights import Receiver, Sender, Shard
from shoal.weights._transport import native

FORKED = forked("weight_actors")
SHAPE = 300, 700


@pytest.fixture(scope="module")
def meshes(cluster):
    return [cluster.spawn(Store, size, **FORKED)() for size in (3, 4)]


def rows():
    own = slice(start := 100 * shoal.context().rank, start + 100)
    wholes = {name: values(SHAPE, 1, "float32", name) for name in "abc"}
    wholes["b"][::7] = np.nan
    return {name: Shard(whole[own].copy(), SHAPE, (start, 0)) for name, whole in wholes.items()}


def columns():
    start = 350 * (shoal.context().rank % 2)
    return {name: Shard(poison((350, 300), "float16").T, SHAPE, (0, start)) for name in "abc"}


def nudge(actor, name, index):
    actor.tensors[name].tensor[index] += 1


def test_verify_names_each_tensor_and_rank_with_one_wrong_element(meshes):
    source, target = meshes
    source.all(Store.load)(rows)
    target.all(Store.load)(columns)
    hooks = {
        "before": lambda actor: vars(actor).update(paused=True),
        "after": lambda actor, _: vars(actor).pop("paused"),
    }
    channel = weights.connect(source, "weights", target, "weights", **hooks)
    channel.push()
    assert channel.verify().result() is None
    target[3].one(Store.run)(nudge, "a", (299, 349))
    target[::2].all(Store.run)(nudge, "c", (100, 0))
    with pytest.raises(shoal.Error) as caught:
        channel.verify().result()
    assert str(caught.value).splitlines()[1:3] == [
        f"  'a' on {target.name}[3]",
        f"  'c' on {target.name}[0], {target.name}[2]",
    ]
    channel.push()
    channel.verify().result()
    source[1].one(Store.run)(nudge, "b", (1, 1))
    with pytest.raises(shoal.Error, match="or the source has changed since"):
        channel.verify().result()
    channel.close()
    with pytest.raises(shoal.Error, match="closed"):
        channel.verify()


def test_a_verify_that_nobody_reads_still_fails_the_program(drive):
    def program():
        source, target = spawn(1, Store), spawn(1, Store)
        source.all("load")(model, 1)
        target.all("load")(model, POISON)
        weights.connect(source, "weights", target, "weights").verify()

    driver = drive(program)
    driver.finish(1)
    assert "targets do not hold what was pushed" in driver.stderr


@pytest.mark.parametrize("hosts", [None, [0, 1]], ids=["one host", "two"])
@pytest.mark.parametrize("is_lazy", [False, True], ids=["mapping", "generator"])
def test_a_tensor_that_did_not_arrive_fails_the_push(monkeypatch, hosts, is_lazy):
    names = [f"w{index}" for index in range(150)]
    given, taken = model(1, names, (5, 9)), model(POISON, names, (5, 9), "float64")
    sender, receiver = join(
        Sender((lambda: iter(given.items())) if is_lazy else given), Receiver(taken), hosts=hosts
    )
    push(sender, receiver)
    move, old = native.Receiving._move, taken["w77"].copy()

    def lose_one(self, *arguments):
        yield from move(self, *arguments)
        taken["w77"][...] = old

    fill(given, 2)
    with monkeypatch.context() as patch:
        patch.setattr(native.Receiving, "_move", lose_one)
        errors = together(sender.send, receiver.receive)
    assert all("weight 'w77' is not what the sender" in str(error) for error in errors), errors
    assert (receiver.complete, receiver.version) == (False, 1)
    assert {report.version for report in push(sender, receiver)} == {2}
