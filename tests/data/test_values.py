"""Values, not aliases. Small arrays are copied and large ones mapped, so each case runs with both."""

import os

import numpy as np
import pytest
from data_actors import Runner

from shoal import after, context, each, rows


@pytest.fixture(scope="module")
def grid(cluster):
    return cluster.spawn(Runner, {"dp": 2, "tp": 2})()


@pytest.fixture(params=[4, 100_000], ids=["small", "large"])
def ones(request):
    return np.ones((2, request.param))


WAYS = {
    "plain": lambda mesh, array: array,
    "each": lambda mesh, array: each([array] * 4),
    "each its own": lambda mesh, array: each([array[:] for _ in range(4)]),
    "rows": lambda mesh, array: rows(array, "dp"),
    "after": lambda mesh, array: after(mesh[0].one(Runner.echo)(array)),
    "rows of a result": lambda mesh, array: rows(mesh.map(Runner.echo, "dp")(array), "dp"),
}


@pytest.mark.parametrize("way", WAYS)
def test_nobody_sees_anothers_changes(grid, ones, way):
    def add_rank(actor, array):
        array += context().rank
        actor.held = array

    changed = grid.all(Runner.run)(add_rank, WAYS[way](grid, ones))
    ones += 100
    changed.result()
    held = grid.all(Runner.run)(lambda actor: np.unique(actor.held).tolist())
    assert held.result() == [[1], [2], [3], [4]]
    assert (ones == 101).all()


def test_the_caller_may_change_an_argument_of_a_call_that_is_still_queued(grid, ones, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    grid[0].one(Runner.run)(lambda _: gate.read_text())
    batch = {"x": ones, "tags": [["a"], ["b"]]}
    queued = grid[0].map(Runner.echo)(batch)
    ones[:] = 0
    batch["tags"][0].clear()
    gate.write_text("")
    assert queued.result()["x"].all()
    assert queued.result()["tags"] == [["a"], ["b"]]


def test_a_result_is_a_snapshot(grid, ones):
    actor = grid[0].one(Runner.run)
    made = actor(lambda actor, array: vars(actor).update(state=array) or array, ones)
    actor(lambda actor: actor.state.fill(0)).result()
    assert made.result().all()


def test_a_streams_items_are_snapshots(grid, ones):
    def count(array):
        for _ in range(3):
            array += 1
            yield array

    assert [item.mean() for item in list(grid[0].stream(Runner.items)(ones, count))] == [2, 3, 4]


@pytest.mark.parametrize("verb", ["one", "map"])
def test_a_result_that_was_changed_feeds_on_as_it_was_made(grid, ones, verb):
    made = getattr(grid[0], verb)(Runner.echo)(ones)
    made.result()[:] = 0
    assert grid[1].one(Runner.apply)(after(made), np.min).result() == 1
    assert grid[1].one(Runner.apply)(made.result(), np.max).result() == 0


@pytest.mark.parametrize("marker", [after, rows])
def test_a_consumer_cannot_change_a_result(grid, ones, marker):
    made = grid[0].one(Runner.echo)(ones)
    zeroed = grid[1].all(Runner.apply)(marker(made), lambda array: array.fill(0))
    zeroed.result()
    assert grid[1].one(Runner.apply)(after(made), np.min).result() == 1
    assert made.result().all()


def test_held_arrays_stay_valid_and_writable_while_memory_is_reused(grid, ones):
    def keep(actor, array):
        vars(actor).setdefault("replay", []).append(array[0, 1:3])
        return array

    call = grid[2].one(Runner.run)
    call(lambda actor: vars(actor).pop("replay", None) and None)
    results = [call(keep, ones * step).result() for step in range(40)]
    for result in results:
        result += 1
    assert [np.unique(result).tolist() for result in results] == [[step + 1] for step in range(40)]
    replay = call(lambda actor: [np.negative(view, out=view).tolist() for view in actor.replay]).result()
    assert replay == [[-step, -step] for step in range(40)]


@pytest.mark.parametrize("ranks", [1, 2], ids=["sole reader", "shared"])
def test_a_fork_keeps_the_arrays_that_its_parent_received(grid, ones, ranks):
    def fork(actor, array, written):
        actor.wake = os.pipe()
        done = os.pipe()
        if (child := os.fork()) == 0:
            written[:] = 5
            os.write(done[1], b".")
            os.read(actor.wake[0], 1)
            os._exit(0 if (array == 1).all() and (written == 5).all() else 1)
        actor.child = child
        os.read(done[0], 1)
        return written.max()

    def reap(actor):
        os.write(actor.wake[1], b".")
        return os.waitpid(actor.child, 0)[1]

    call = grid[:ranks].all(Runner.run)
    assert call(fork, ones, ones.copy()).result() == [1] * ranks
    for _ in range(5):
        call(lambda *_: None, ones * 7, ones * 7).result()
    assert call(reap).result() == [0] * ranks
