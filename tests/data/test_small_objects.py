"""The core's pickler for plain values, and the pause in garbage collection while many objects are made."""

import gc
import os
import pickle
import random
import threading

import numpy as np
import pytest
from data_actors import Episode, Runner
from scripting import script_of

from shoal import _core, after, each, rows

NUMBERS = [0, 255, 256, 65535, 65536, -1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1, -(2**63)]
LEAVES = [*NUMBERS, None, True, False, 1.5, -0.0, float("inf"), "", "é漢😀", "x" * 256, b"", b"\0" * 256]


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 2)()


@pytest.fixture
def dump(mesh):
    return lambda value: _core.dump_plain(mesh._runtime.node, value)


def tangle(rng, made, depth):
    """Lists and dicts are used again, even inside themselves."""
    kind = rng.choice(["leaf", "again", list, dict, tuple] if depth else ["leaf", "again"])
    if kind == "again" and made:
        return rng.choice(made)
    if isinstance(kind, str):
        return rng.choice(LEAVES)
    if rng.random() < 0.5 and kind is not tuple:
        made.append(value := kind())
    else:
        value = [] if kind is tuple else kind()
    items = [tangle(rng, made, depth - 1) for _ in range(rng.randrange(5))]
    value.update(enumerate(items)) if kind is dict else value.extend(items)
    return tuple(value) if kind is tuple else value


def outline(value, seen):
    """Equal only if types, values and shared references all are."""
    if isinstance(value, list | dict):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, dict):
        return {key: outline(item, seen) for key, item in value.items()}
    return (
        type(value)(outline(item, seen) for item in value) if isinstance(value, list | tuple) else repr(value)
    )


def test_plain_values_keep_their_types_values_and_shared_references(dump):
    for seed in range(300):
        value = [tangle(random.Random(seed), [], 5)]
        assert outline(dump(value).load(), {}) == outline(value, {}), seed
    many = [[row] for row in range(1000)] * 2
    assert outline(dump(many).load(), {}) == outline(many, {})


def test_small_results_keep_their_types_values_and_shared_references(mesh):
    for seed in range(300):
        values = [tangle(random.Random(seed + rank), [], seed % 4) for rank in range(2)]
        results = mesh.all(Runner.echo)(each(values)).result()
        assert [outline(one, {}) for one in results] == [outline(one, {}) for one in values], seed


def test_what_the_core_leaves_to_python_arrives_all_the_same(mesh, dump):
    deep, ring = [], ([],)
    for _ in range(100):
        deep = [deep]
    ring[0].append(ring)
    for value in (2**63, -(2**63) - 1, "\ud800", deep, {1}, np.array(["a"]), np.ones(1, "M8[s]")):
        assert dump([value]) is None
        assert repr(mesh[0].one(Runner.echo)(value).result()) == repr(value)
    back = mesh[0].one(Runner.echo)(ring).result()
    assert back[0][0] is back


@pytest.mark.parametrize("wrap", [list, Episode], ids=["plain", "in a dataclass"])
def test_ragged_arrays_arrive_equal_writable_and_tied(mesh, dump, wrap):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [grid.astype(dtype) for dtype in ("?", "u1", ">i4", "f2", "c16", "g")]
    arrays += [grid.T, grid[::-1, 1], grid[:0], np.array(1.5), np.broadcast_to(7, 3), np.arange(20_000)]
    arrays += [pickle.loads(pickle.dumps(grid)), grid, grid]
    assert dump(arrays) is not None
    back = mesh[0].one(Runner.echo)(wrap(arrays)).result()
    back = getattr(back, "steps", back)
    for got, sent in zip(back, arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
        assert (got.flags.writeable, got.flags.aligned, got.flags.c_contiguous) == (True, True, True)
    assert back[-1] is back[-2]


def test_arrays_of_any_type_order_and_strides_load_as_from_pythons_pickle(dump):
    rng = random.Random(0)
    for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]:
        for order in "<>" * 5:
            shape = [rng.randrange(5) for _ in range(rng.randrange(4))]
            whole = np.arange(np.prod(shape)).reshape(shape).astype(np.dtype(code).newbyteorder(order))
            cut = whole[*(slice(None, None, rng.choice([1, 2, -1])) for _ in shape), ...]
            array = cut.transpose(rng.sample(range(len(shape)), len(shape)))
            got = dump(array).load()
            np.testing.assert_array_equal(got, pickle.loads(pickle.dumps(array, 5)))
            assert (got.dtype, got.shape) == (array.dtype, array.shape)


def test_a_value_that_another_thread_changes_is_dumped_as_it_was_at_one_moment(dump):
    value, is_over = [np.zeros(1 << 18), 0], threading.Event()

    def change():
        while not is_over.wait(0.0001):
            number = value[1] + 1
            value[:] = np.full(1 << 18, number), number

    (thread := threading.Thread(target=change)).start()
    try:
        for _ in range(50):
            array, number = dump(value).load()
            assert (array == number).all()
    finally:
        is_over.set()
        thread.join()


def test_a_dtypes_metadata_is_kept(mesh):
    array = np.ones(2, np.dtype(float, metadata={"unit": "m"}))
    assert mesh[0].one(Runner.echo)([np.ones(2), array]).result()[1].dtype.metadata == {"unit": "m"}


def collections_during(work):
    starts = []
    gc.callbacks.append(note := lambda phase, _: starts.append(phase == "start"))
    try:
        work()
    finally:
        gc.callbacks.remove(note)
    return sum(starts)


@pytest.mark.parametrize("make", [lambda row: [{"turn": [row]}], Episode], ids=["plain", "dataclasses"])
def test_many_objects_cost_few_collections(mesh, make):
    items = [make(row) for row in range(20_000)]
    assert collections_during(lambda: pickle.loads(pickle.dumps(items))) > 8
    assert collections_during(lambda: mesh[0].one(Runner.echo)(items).result()) < 4
    assert collections_during(lambda: mesh.map(Runner.echo)(items).result()) < 8
    made = mesh.map(Runner.echo)(items)
    settings = mesh.all(Runner.apply)(
        [rows(made), after(made)], lambda _: (gc.isenabled(), gc.get_threshold())
    )
    assert settings.result() == [(True, gc.get_threshold())] * 2


def large_module():
    def collections_for_many_lists():
        before = gc.get_stats()[0]["collections"]
        return [[] for _ in range(20_000)] and gc.get_stats()[0]["collections"] - before

    at_import = collections_for_many_lists()

    class Large:
        def __init__(self):
            self.in_constructor = collections_for_many_lists()

        def collections(self):
            return at_import, self.in_constructor > 0


def test_an_actors_imports_cost_no_collections_and_its_constructor_has_the_usual_ones(cluster, tmp_path):
    (tmp_path / "large.py").write_text(script_of(large_module))
    mesh = cluster.spawn("large:Large", env={"PYTHONPATH": str(tmp_path)})()
    assert mesh.one("collections")().result() == (0, True)
    mesh.stop()


@pytest.fixture
def own_settings():
    before = gc.get_threshold()
    gc.set_threshold(1234, 5, 6)
    yield
    gc.set_threshold(*before)
    gc.enable()


def test_the_users_settings_survive_an_error(own_settings):
    gc.disable()
    with pytest.raises(ZeroDivisionError):
        _core.without_collecting(lambda: 1 / 0)
    assert (gc.isenabled(), gc.get_threshold()) == (False, (1234, 5, 6))


def test_settings_that_are_changed_during_a_pause_are_kept(own_settings):
    _core.without_collecting(lambda: (gc.disable(), gc.set_threshold(99)))
    assert (gc.isenabled(), gc.get_threshold()) == (False, (99, 5, 6))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_threads_pause_outlasts_neither_that_thread_nor_a_fork(own_settings):
    began, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=_core.without_collecting, args=[lambda: began.set() or may_end.wait()])
    thread.start()
    began.wait()
    if (child := os.fork()) == 0:
        os._exit(gc.get_threshold() != (1234, 5, 6))
    _core.without_collecting(lambda: may_end.set() or thread.join())
    assert gc.get_threshold() == (1234, 5, 6)
    assert os.waitpid(child, 0)[1] == 0
