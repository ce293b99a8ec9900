"""When a push exports, opens and closes IPC handles, and what it does where one cannot be opened."""

import os
import signal
import time
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch
from gpu_actors import IS_REAL, PATIENCE, ipc_use, only_on_the_stand_in, run, set_stand_in
from gpu_weights import Channel
from sharded_model import Side, allocate, shards, synchronize
from transport_suite import MIXED

import shoal
from shoal import weights
from shoal._serde import allocations
from shoal.weights._plan import shards as planned_shards
from shoal.weights._transport import cuda_ipc, samples

ROWS = Side(axis=0)
STORAGES = 4  # the model has a tie and an empty tensor besides


@pytest.fixture
def pair(meshes):
    return [mesh[0] for mesh in meshes]


@pytest.fixture
def settled(pair):
    """A channel whose target keeps its handles open."""
    with closing(Channel(pair[0], Side(), pair[1], MIXED)) as channel:
        for version in range(2):
            channel.step(version)
        assert run(channel.target, open_handles) == [STORAGES]
        yield channel


def open_handles(actor):
    return len(actor.open_storages)


def wait_until_all_are_closed(actor):
    deadline = time.monotonic() + PATIENCE / 10
    while open_handles(actor):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def counts_of(channel):
    return run(channel.source, lambda actor: actor.exported), run(channel.target, lambda actor: actor.opened)


def free(actor):
    synchronize(actor)
    actor.copy_slowly([], [])
    actor.shards = {}
    torch.cuda.empty_cache()


def reallocate(actor):
    free(actor)
    allocate(actor, actor.side)


def offload_and_load(actor):
    """As FSDP does: the tensors and their storages stay the same objects."""
    synchronize(actor)
    for shard in actor.shards.values():
        storage = shard.tensor.untyped_storage()
        size = storage.nbytes()
        storage.resize_(0)
        torch.cuda.empty_cache()
        storage.resize_(size)


def test_emptying_the_cache_exports_and_opens_nothing_again(settled):
    def free_something_else(actor):
        torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        return torch.cuda.memory_stats(0)["num_device_free"]

    _, opened = counts_of(settled)
    frees = []
    for version in range(2, 5):
        frees += run(settled.source, free_something_else)
        settled.step(version)
    assert frees[0] < frees[1] < frees[2]
    assert counts_of(settled) == ([STORAGES], opened)


@pytest.mark.parametrize("move", [reallocate, offload_and_load])
@pytest.mark.parametrize("side", ["source", "target"])
def test_a_reused_address_is_not_taken_for_the_old_allocation(settled, side, move):
    def address(actor):
        return actor.shards["embed"].tensor.data_ptr()

    mesh = getattr(settled, side)
    before = run(mesh, address)
    run(mesh, move)
    assert IS_REAL or move is reallocate or run(mesh, address) == before
    for version in range(2, 4):
        settled.step(version)
    assert list(settled.report.transports) == ["cuda_ipc"]


@only_on_the_stand_in
def test_only_allocations_that_last_are_kept_open(pair):
    def with_a_new_copy(actor):
        synchronize(actor)
        return shards(actor) | {"proj": actor.shards["proj"].tensor.clone()}

    with closing(Channel(pair[0], Side(), pair[1], MIXED, gives=with_a_new_copy)) as channel:
        channel.step(0)
        assert run(channel.target, open_handles) == [0]
        channel.step(1)
        (exported,), (opened,) = counts_of(channel)
        channel.step(2)
        assert counts_of(channel) == ([exported + 1], [opened + 1])
        assert run(channel.target, open_handles) == [STORAGES - 1]


def test_no_handle_is_kept_if_the_driver_cannot_tell_allocations_apart(spawn):
    source, target = spawn(), spawn()
    run(source, lambda actor: setattr(allocations, "_driver", lambda: None))
    with closing(Channel(source, Side(), target, MIXED)) as channel:
        for version in range(3):
            run(source, offload_and_load)
            channel.step(version)
            assert (run(target, open_handles), list(channel.report.transports)) == ([0], ["cuda_ipc"])


def test_handles_close_when_the_source_frees_its_weights(settled):
    run(settled.source, free)
    run(settled.target, wait_until_all_are_closed)


def test_handles_close_with_their_channel(settled):
    settled.close()
    run(settled.target, wait_until_all_are_closed)


def test_handles_close_when_the_source_dies(pair, spawn):
    source, target = spawn(), pair[1]
    with closing(Channel(source, Side(), target, MIXED)) as channel:
        for version in range(2):
            channel.step(version)
        os.kill(source.status()[0].pid, signal.SIGKILL)
        with pytest.raises(shoal.WorkerDied):
            ipc_use(source)
        run(target, wait_until_all_are_closed)


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_channel_keeps_neither_sides_tensors_alive(settled, side):
    def frees_its_largest(actor):
        actor.copy_slowly([], [])  # which lets go of its last arguments
        before, size = torch.cuda.memory_allocated(), actor.shards["embed"].tensor.nbytes
        free(actor)
        return before - torch.cuda.memory_allocated() >= size

    assert run(getattr(settled, side), frees_its_largest) == [True]


def test_tensors_that_have_not_moved_are_not_planned_again(meshes):
    """Both sides are replicas, whose samples are taken at every push."""

    def hold(actor, value):
        actor.many = {str(name): torch.full([3], value, device="cuda") for name in range(50)}

    def spy(actor):
        places = [(planned_shards, "local_tensor"), (samples, "local_tensor")]
        places += (cuda_ipc, "box_of"), (cuda_ipc.cuda.View, "of")
        actor.patches = [mock.patch.object(*place, wraps=getattr(*place)) for place in places]
        actor.spies = [patch.start() for patch in actor.patches]

    def calls(actor):
        for patch in actor.patches:
            patch.stop()
        return sum(spy.call_count for spy in actor.spies)

    def calls_in_a_push():
        for mesh in meshes:
            run(mesh, spy)
        channel.push().result(PATIENCE)
        return [count for mesh in meshes for count in run(mesh, calls)]

    for value, mesh in enumerate(meshes):
        run(mesh, hold, float(value))
    many = lambda actor: actor.many  # noqa: E731
    with closing(weights.connect(meshes[0], many, meshes[1], many)) as channel:
        first, _, third = (calls_in_a_push() for _ in range(3))
        channel.verify().result(PATIENCE)
    assert (min(first) >= 50, third) == (True, [0] * 4)


def test_a_receiver_in_the_senders_process_uses_the_tensors_themselves(spawn):
    source = spawn()
    with closing(Channel(source, Side(), spawn(inside=source), MIXED)) as channel:
        for version in range(3):
            channel.step(version)
            assert list(channel.report.transports) == ["cuda_ipc"]
            run(source, reallocate if version else offload_and_load)
        assert counts_of(channel) == ([0], [0])


def test_colocated_ranks_open_only_each_others_handles(spawn):
    source = spawn(2)
    with closing(Channel(source, ROWS, spawn(2, inside=source), MIXED)) as channel:
        for version in range(3):
            channel.step(version)
        assert list(channel.report.transports) == ["cuda_ipc"]


@only_on_the_stand_in
def test_handles_are_opened_on_the_targets_gpu_and_never_the_sources(spawn):
    source, target = spawn(arguments=["abc", 0]), spawn(arguments=["abc", 1])
    with closing(Channel(source, Side(), target, MIXED)) as channel:
        run(target, partial(set_stand_in, current=2))
        for has_peer_access, transport in (False, "shared_memory"), (True, "cuda_ipc"):
            run(target, partial(set_stand_in, has_peer_access=has_peer_access))
            channel.step(transport)
            assert list(channel.report.transports) == [transport]
    assert run(target, lambda actor: actor.stand_in.contexts) == [{1}]
    assert ipc_use(target)[0][1] == ["CUDA error: peer access is not supported between these two devices"]


def test_memory_from_expandable_segments(pair, spawn):
    source = spawn(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    with closing(Channel(source, Side(), pair[1], MIXED)) as channel:
        for version in range(3):
            channel.step(version)
    ((transport, why),) = channel.report.transports.items()
    assert transport == "cuda_ipc" or (IS_REAL and "pidfd" in why)


@only_on_the_stand_in
def test_a_receiver_that_cannot_open_handles_leaves_the_others_on_ipc(meshes):
    source, target = meshes
    run(source, partial(set_stand_in, is_expandable=True))
    run(target[1], partial(set_stand_in, has_pidfd_getfd=False))
    with closing(Channel(source, ROWS, target, MIXED)) as channel:
        for version in range(3):
            channel.step(version)
    able, unable = ipc_use(target)
    assert (able[0] > 0, able[1], unable[0]) == (True, [], 0)
    assert channel.report.transports.keys() == {"cuda_ipc", "shared_memory"}
    assert channel.report.transports["shared_memory"].endswith("since pidfd_getfd: Operation not permitted")
