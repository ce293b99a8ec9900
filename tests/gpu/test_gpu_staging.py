"""How many bytes a push takes through host memory."""

from collections import Counter
from contextlib import closing
from functools import partial

from gpu_actors import PATIENCE, Worker, only_on_the_stand_in, run, set_stand_in
from gpu_weights import Channel
from sharded_model import Side, allocate, shards, train, verify

from shoal import weights

pytestmark = only_on_the_stand_in

ROWS, COLUMNS = Side(axis=0), Side(axis=1)
STAGED = {"transport": "shared_memory"}


def take_counts(mesh):
    """Of all its ranks. The few elements that are checked go "down", and staged ones "down to pinned"."""

    def take(actor):
        counts, actor.stand_in.counts = actor.stand_in.counts, Counter()
        return counts

    return sum(run(mesh, take), Counter())


def counts_of_a_push(channel, version):
    run(channel.source, train, version, 50)
    take_counts(channel.source), take_counts(channel.target)
    channel.push()
    counts = take_counts(channel.source), take_counts(channel.target)
    run(channel.target, verify, channel.given, version, 50)
    return counts


def size_of(mesh):
    return sum(run(mesh, lambda actor: sum(shard.tensor.nbytes for shard in actor.shards.values())))


def test_each_byte_goes_down_and_up_once_through_one_pinned_buffer(meshes):
    """Each source is a replica of the whole, and gives only some of it."""
    source, target = meshes
    with closing(Channel(source, Side(), target, Side(), **STAGED)) as channel:
        whole = size_of(target[0])
        for version, buffers in enumerate([2, 0]):
            given, taken = counts_of_a_push(channel, version)
            assert (given["pinned"], given["down to pinned"], given["up"]) == (buffers, whole, 0)
            assert (taken["pinned"], taken["down to pinned"], taken["up"]) == (buffers, 0, 2 * whole)
            assert given["down"] + taken["down"] < whole / 10


def test_a_sender_takes_only_the_boxes_that_are_wanted(meshes):
    source, target = meshes[0][0], meshes[1][0]
    run(source, allocate, Side())
    run(target, allocate, COLUMNS, (1, 3))
    with closing(weights.connect(source, shards, target, shards, **STAGED)) as channel:
        run(source, train, 0)
        channel.push().result(PATIENCE)
    run(target, verify, Side(), 0)
    assert take_counts(source)["down to pinned"] == size_of(target)


def test_a_target_is_downloaded_only_when_a_delta_may_come(meshes):
    source, target = meshes
    with closing(Channel(source, ROWS, target, COLUMNS, delta=True, **STAGED)) as channel:
        downloads = [counts_of_a_push(channel, version)[1]["down to pinned"] for version in range(2)]
    assert downloads == [0, size_of(target)]


def test_boxes_that_come_by_ipc_are_not_staged(meshes):
    source, target = meshes[0], meshes[1][0]
    source[1].all(Worker.forbid_ipc)()
    with closing(Channel(source, ROWS, target, Side(), delta=True)) as channel:
        for version in range(2):
            given, taken = counts_of_a_push(channel, version)
            assert 0 < taken["up"] == given["down to pinned"] <= size_of(source[1])
            assert taken["down to pinned"] == version * taken["up"]


def test_a_host_that_pins_no_memory_still_stages(meshes):
    source, target = meshes
    for mesh in meshes:
        run(mesh, partial(set_stand_in, may_pin=False))
    with closing(Channel(source, ROWS, target, COLUMNS, **STAGED)) as channel:
        given, _ = counts_of_a_push(channel, 0)
    assert (given["pinned"], given["down"] >= size_of(target[0])) == (0, True)
