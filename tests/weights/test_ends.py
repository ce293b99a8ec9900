"""Senders and receivers with no cluster."""

import dataclasses
import itertools
import multiprocessing
import os
import pickle
import signal

import numpy as np
import psutil
import pytest
from local_ends import join, push, together
from weight_values import POISON, fill, model, poison, values, version_of

import shoal
from shoal import weights
from shoal.weights import Receiver, Sender, Shard
from shoal.weights._transport import native


def chunks(whole, ranks, axis=0):
    """As FSDP2 cuts: rounded up, so that the last may be short or empty."""
    size = -(-whole.shape[axis] // ranks)
    for rank in range(ranks):
        offset = [0] * whole.ndim
        offset[axis] = min(rank * size, whole.shape[axis])
        yield Shard(
            whole[(slice(None),) * axis + (slice(rank * size, (rank + 1) * size),)], whole.shape, offset
        )


@pytest.mark.parametrize("rows", [10, 2])
@pytest.mark.parametrize("axis", [0, 1])
def test_uneven_and_empty_shards_go_to_three_ranks_on_either_axis(rows, axis):
    source = np.arange(rows * 7.0).reshape(rows, 7)
    target = np.full_like(source, -1)
    senders = [Sender({"w": shard}) for shard in chunks(source, 4)]
    reports = push(*join(*senders, *(Receiver({"w": shard}) for shard in chunks(target, 3, axis))))
    assert target.tolist() == source.tolist()
    assert sum(report.bytes_moved for report in reports[4:]) == source.nbytes


def test_experts_go_from_four_ranks_to_two_unless_a_layout_is_left_out():
    source = np.arange(48.0).reshape(8, 3, 2)
    target = np.full_like(source, -1)
    receivers = [Receiver({"experts": shard}) for shard in chunks(target, 2)]
    with pytest.raises(shoal.Error, match=r"'experts' is float64 \[2, 3, 2\] in the sender .* \[8, 3, 2\]"):
        join(*(Sender({"experts": shard.tensor}) for shard in chunks(source, 4)), *receivers)
    assert (target == -1).all()
    push(*join(*(Sender({"experts": shard}) for shard in chunks(source, 4)), *receivers))
    assert target.tolist() == source.tolist()


@pytest.mark.parametrize("ring_bytes", [1024, 4096, 1 << 16])
def test_a_tensor_far_larger_than_the_staging_buffer_moves_in_pieces(ring_bytes, monkeypatch):
    monkeypatch.setattr(native, "ring_bytes", ring_bytes)
    source = {"line": np.arange(100 * ring_bytes // 8), "wide": np.arange(3.0 * ring_bytes).reshape(3, -1)}
    target = {name: np.full_like(array, -1) for name, array in source.items()}
    push(*join(Sender(source), Receiver(target)))
    assert all((target[name] == source[name]).all() for name in source)


def test_replicas_share_the_sending_and_send_once_for_receivers_that_are_alike():
    source = model(1, ["large"], (1024, 1024)) | model(1, [f"small {number}" for number in range(40)], 100)
    targets = [{name: poison(array.shape) for name, array in source.items()} for _ in range(3)]
    reports = push(*join(*(Sender(source) for _ in range(4)), *map(Receiver, targets)))
    assert list(map(version_of, targets)) == [1] * 3
    size = sum(array.nbytes for array in source.values())
    assert [report.bytes_moved for report in reports] == [size // 4] * 4 + [size] * 3


def part(start, end, whole=6):
    return Shard(np.zeros(end - start), [whole], [start])


def overlapping_views():
    fused = np.zeros((4, 6))
    return {"q": fused[:, :3], "k": fused[:, 2:5]}


@pytest.mark.parametrize(
    ("sources", "target", "error", "message"),
    [
        ([part(0, 2), part(4, 6)], part(1, 5), shoal.Error, r"'w' has a gap: .* needs \[2:4\]"),
        (
            [part(0, 4), part(3, 6)],
            part(0, 6),
            shoal.Error,
            r"'w' has shards that overlap: \[0:4\] .* \[3:6\]",
        ),
        ([part(0, 3), part(3, 6, 7)], part(0, 6), shoal.Error, r"'w' is float64 \[7\]"),
        ([np.zeros(6, "f4")], np.zeros(6, "f8"), shoal.Error, "'w' is float32 .* but float64"),
        ([part(4, 8)], part(0, 6), ValueError, r"'w' has a shard of shape \[4\] at \[4\]"),
        ([Shard(np.zeros(2), [2, 1], [0])], part(0, 6), ValueError, "not inside its whole shape"),
        ([Shard(np.zeros(2), [2.5], [0])], part(0, 6), TypeError, "shape of a Shard of 'w' is whole numbers"),
        ([[part(0, 3), part(3, 6, 7)]], part(0, 6), ValueError, r"are of \[6\] and of \[7\]"),
        ([part(0, 6)], overlapping_views(), shoal.Error, "weights '[qk]' and '[qk]' overlap in memory"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(sources, target, error, message):
    with pytest.raises(error, match=message):
        join(
            *(Sender({"w": one}) for one in sources),
            Receiver(target if isinstance(target, dict) else {"w": target}),
        )


def test_a_delta_is_small_and_exact_and_dense_only_where_that_is_smaller():
    rng = np.random.default_rng(0)
    source = {"w": rng.standard_normal(1 << 20).astype("f2"), "busy": np.zeros(1000, "f2")}
    target = {name: poison(array.shape, "f2") for name, array in source.items()}
    ends = join(Sender(source, delta=True), Receiver(target))
    size = push(*ends)[1].bytes_moved
    assert push(*ends)[1].bytes_moved == 0

    source["w"].view("u2")[rng.choice(1 << 20, (1 << 20) // 50, replace=False)] ^= 1
    source["busy"][:] = -0.0
    assert 0.02 * size < push(*ends)[1].bytes_moved < 0.07 * size
    assert all(target[name].tobytes() == source[name].tobytes() for name in source)
    source["w"][[0, -1]] = np.nan
    source["busy"][:] = values(1000, 1)
    assert 2000 < push(*ends)[1].bytes_moved < 2100
    assert all(target[name].tobytes() == source[name].tobytes() for name in source)


@pytest.mark.parametrize("change", ["in place", "reallocated"])
def test_a_target_that_was_changed_gets_a_dense_push_and_not_a_delta(change):
    source, target = {"w": np.arange(1000.0)}, {"w": np.full(1000, -1.0)}
    ends = join(Sender(source, delta=True), Receiver(target))
    push(*ends)
    if change == "in place":
        target["w"][[3, 11]] = 11, 3
    else:
        target["w"] = np.full(1000, -1.0)
    assert push(*ends)[1].bytes_moved == 8000
    assert target["w"].tolist() == source["w"].tolist()
    assert push(*ends)[1].bytes_moved == 0


def test_shared_weights_are_read_in_place_and_found_again_when_they_move():
    base = np.arange(6000.0).reshape(2, -1)
    source = {"a": base[0], "tied": base[0], "b": base[1, ::-1], "odd": np.asfortranarray(base)}
    target = {name: np.full(array.shape, -1.0) for name, array in source.items()}
    ends = join(Sender(source), Receiver(target))
    for shares in (True, True, False):
        if shares:
            weights.share(source)
            assert np.shares_memory(source["a"], source["tied"])
        else:
            source.update({name: array.copy() for name, array in source.items()})
            source["tied"] = source["a"]
        source["b"] += 1
        for array in target.values():
            array[...] = -1
        sent, _ = push(*ends)
        assert (sent.bytes_moved == 0) == shares
        assert all((target[name] == source[name]).all() for name in source)
    assert source["b"][0] == 6002


def test_a_loader_may_keep_every_tensor_while_a_generator_reuses_one_buffer(monkeypatch):
    monkeypatch.setattr(native, "ring_bytes", 1024)

    def gathered(step=0):
        buffer = np.zeros(500)
        for layer in range(20):
            buffer[:] = values(500, layer + step)
            yield f"layer {layer}", buffer
        yield "nothing", buffer[:0]

    *senders, loader = join(Sender(gathered), Sender(gathered), Receiver())
    for step in (0, 100):
        sends = [lambda sender=sender, step=step: sender.send(gathered(step)) for sender in senders]
        *_, kept = together(*sends, lambda: dict(itertools.islice(loader.tensors(), 21)))
        expected = [values(500, layer + step).tolist() for layer in range(20)]
        assert [array.tolist() for array in kept.values()] == [*expected, []]
    assert (loader.version, loader.complete) == (2, True)


def test_a_reused_buffer_is_right_even_out_of_order():
    def backwards():
        buffer = np.zeros(2)
        for name in "cba":
            buffer[:] = values(2, 1, name=name)
            yield name, buffer

    target = model(POISON, "abc", 2)
    sender, receiver = join(Sender({name: np.zeros(2) for name in target}), Receiver(target))
    together(lambda: sender.send(backwards()), receiver.receive)
    assert version_of(target) == 1


def test_a_source_that_is_no_longer_tied_is_refused():
    source, target = (dict.fromkeys(["embed", "head"], array) for array in (values(2, 1), poison(2)))
    sender, receiver = join(Sender(source), Receiver(target))
    source["head"] = values(2, 9)
    assert "'head' was tied to 'embed'" in str(together(sender.send, receiver.receive)[0])
    assert version_of(target) == POISON


def test_a_loader_that_gives_up_does_not_hold_up_the_other_receivers(monkeypatch):
    monkeypatch.setattr(native, "ring_bytes", 1024)
    source = model(7, "01234", 1000)
    target = model(POISON, "01234", 1000)
    sender, receiver, loader = join(Sender(source), Receiver(target), Receiver())
    sent, received, _ = together(sender.send, receiver.receive, lambda: next(loader.tensors()))
    assert "failed during the push" in str(sent)
    assert (received.version, version_of(target), loader.complete) == (1, 7, False)
    fill(source, 8)
    *_, loaded = together(sender.send, receiver.receive, lambda: list(loader.tensors()))
    assert (len(loaded), version_of(dict(loaded)), version_of(target)) == (5, 8, 8)


def send_from_another_process(pipe, version, dies):
    def one_by_one():
        yield "a", values(10, version, name="a")
        if dies and sender.version:
            os.kill(os.getpid(), signal.SIGKILL)
        yield "b", values(10, version, name="b")

    sender = Sender(one_by_one)
    pipe.send(sender.describe())
    sender.connect(pipe.recv())
    for _ in range(1 + dies):
        sender.send()
        version += 1


def test_a_sender_is_killed_mid_push_and_a_new_one_connects():
    target = model(POISON, "ab", 10)
    receiver = Receiver(target)
    own = receiver.describe()

    def start_sender(*arguments):
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(
            target=send_from_another_process, args=(theirs, *arguments)
        )
        process.start()
        ours.send(descriptions := [own, ours.recv()])
        receiver.connect(descriptions)
        return process

    first = start_sender(1, True)
    assert receiver.receive().version == 1
    with pytest.raises(
        weights.Incomplete, match=rf"pid {first.pid}\) failed during the push: its process ended"
    ):
        receiver.receive()
    assert (receiver.complete, receiver.version, version_of({"b": target["b"]})) == (False, 1, 1)
    second = start_sender(7, False)
    assert receiver.receive().version == 2
    assert (receiver.complete, version_of(target)) == (True, 7)
    for process in first, second:
        process.join()


def test_an_absent_or_closed_end_is_named_and_nothing_is_written():
    target = model(POISON)
    sender, receiver = join(Sender(model(1)), Receiver(target))
    with pytest.raises(shoal.WaitTimeout, match=rf"the sender on .* \(pid {os.getpid()}\) to join the push"):
        receiver.receive(timeout=0.05)
    with pytest.raises(shoal.Error, match=r"the receiver .* did not join the push: shoal\.WaitTimeout"):
        sender.send()
    assert (receiver.complete, version_of(target)) == (True, POISON)
    push(sender, receiver)
    assert version_of(target) == 1
    sender.close()
    with pytest.raises(shoal.Error, match="closed its end"):
        receiver.receive()


def test_mistakes_in_joining_are_explained():
    sender, receiver = Sender(model(1)), Receiver(model(POISON))
    ours, theirs = sender.describe(), receiver.describe()
    far = dataclasses.replace(theirs, address=(*theirs.address[:2], 1))
    for descriptions, error, message in [
        ([theirs], ValueError, "at least one sender"),
        ([Sender(model(1)).describe(), theirs], ValueError, "own is not among them"),
        ([[ours], [theirs]], TypeError, "flat list"),
        ([ours, dataclasses.replace(theirs, format=99)], shoal.Error, "another version of Shoal"),
        ([ours, far], shoal.Error, "It has ended, or .*transport=.tcp."),
    ]:
        with pytest.raises(error, match=message):
            sender.connect(descriptions)
    with pytest.raises(shoal.Error, match="not connected"):
        sender.send()
    with pytest.raises(TypeError, match="give a function"):
        Sender(iter([]))


def test_a_description_of_many_experts_is_small():
    memory = np.zeros((20_000, 2))
    description = Sender(
        {f"layers.{row // 256}.experts.{row % 256}.weight": memory[row] for row in range(20_000)}
    )
    assert len(pickle.dumps(description.describe())) < 100_000


@pytest.mark.parametrize("megabytes", [400, pytest.param(2500, marks=pytest.mark.slow)])
def test_extra_memory_does_not_grow_with_the_model(cluster, megabytes):
    class Model:
        def __init__(self, version):
            sizes = {"large": megabytes * 750_000, "rest": megabytes * 250_000}
            self.tensors = {name: model(version, [name], size, "u1")[name] for name, size in sizes.items()}
            self.resident = psutil.Process().memory_info().rss

        def growth(self):
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024 - self.resident

        def version(self):
            return version_of(self.tensors)

    source, target = (cluster.spawn(Model)(version) for version in (1, POISON))
    weights.connect(source, lambda actor: actor.tensors, target, lambda actor: actor.tensors).push().result()
    for mesh in source, target:
        assert mesh.one(Model.growth)().result() < 32 << 20
        assert mesh.one(Model.version)().result() == 1
        mesh.stop()
