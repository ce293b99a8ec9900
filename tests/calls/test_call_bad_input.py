import threading

import psutil
import pytest
from call_actors import Async, Plain

import shoal


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"shape": 0}, ValueError, "1 or more"),
        ({"shape": {"dp": 2, "tp": -1}}, ValueError, "1 or more"),
        ({"shape": {}}, ValueError, "needs an axis"),
        ({"shape": (2, 2)}, TypeError, "axis names with sizes"),
        ({"shape": 2.0}, TypeError, "a shape is"),
        ({"name": ""}, ValueError, "a name is"),
        ({"name": "a\nb"}, ValueError, "a name is"),
        ({"name": "four"}, ValueError, "'four' is already running"),
        ({"env": {"A": 1}}, TypeError, "env holds strings"),
        ({"env": {"A=B": "1"}}, ValueError, "cannot be an environment variable"),
        ({"env": ["A=1"]}, TypeError, "cannot be a list"),
        ({"actor": "module.Class"}, ValueError, "package.module:Class"),
        ({"actor": Plain()}, TypeError, "not an instance of Plain"),
    ],
)
def test_a_bad_spawn_starts_nothing(cluster, four, options, error, text):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(error, match=text):
        cluster.spawn(**{"actor": Plain, **options})()
    assert four.all(Plain.rank)().result() == [0, 1, 2, 3]
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_a_constructor_argument_that_cannot_be_sent_leaves_the_name_free(cluster):
    with pytest.raises(TypeError, match=r"argument 'guard' of __init__\(\)"):
        cluster.spawn(Plain, name="locked")(guard=threading.Lock())
    cluster.spawn(Plain, name="locked")().ready().stop()


def test_a_class_that_refers_to_the_cluster_is_refused(cluster):
    class Spawner:
        def grow(self):
            cluster.spawn(Plain)()

    with pytest.raises(TypeError, match=r"class Spawner cannot be sent.*stays in the driver"):
        cluster.spawn(Spawner)


def test_a_future_of_another_cluster_is_refused_and_leaves_the_name_free(four):
    foreign = shoal.after(four.one(Plain.rank)())
    with shoal.start() as other:
        with pytest.raises(ValueError, match="another cluster"):
            other.spawn(Plain, name="fed")(foreign)
        other.spawn(Plain, name="fed")().ready()


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda grid: grid.all("ranks"), AttributeError, "no method 'ranks'. Did you mean 'rank'"),
        (lambda grid: grid.all(Async.wait), AttributeError, "Async.wait is not a method of Plain"),
        (lambda grid: grid.all(3), TypeError, "Plain.method or by its name"),
        (lambda grid: grid.all(["rank"]), TypeError, "Plain.method or by its name"),
        (lambda grid: grid.one(Plain.rank), ValueError, "say which one"),
        (lambda grid: grid.stream(Plain.count), ValueError, "say which one"),
        (lambda grid: grid.one(Plain.rank, "pp"), ValueError, "no axis 'pp'"),
        (lambda grid: grid.one(Plain.rank, ["dp"]), TypeError, "an axis name or a Layout"),
        (lambda grid: grid.map(Plain.note, "dp")(), TypeError, "needs the batch"),
        (lambda grid: grid.slice(pp=0), ValueError, "no axis 'pp'"),
        (lambda grid: grid.slice(dp=2), IndexError, "dp=2 is outside"),
        (lambda grid: grid.slice(dp=slice(2, None)), ValueError, "no ranks"),
        (lambda grid: grid[4], IndexError, "has 4 ranks"),
        (lambda grid: grid[[1, 1]], ValueError, "only once"),
        (lambda grid: grid[0, 1], TypeError, "ranks or coordinates"),
        (lambda grid: grid["dp"], TypeError, r"use slice\(\)"),
        (lambda grid: grid[[True, False]], TypeError, "takes ranks"),
        (lambda grid: grid.slice(dp=[0]), TypeError, "a number or a slice"),
        (lambda grid: grid.all(Plain.note)(grid.stream(Plain.count, "dp")(0)), TypeError, "open the stream"),
        (lambda grid: grid[0].stop(), ValueError, "only the whole mesh"),
        (lambda grid: grid.all(Plain.note)(grid.all(Plain.rank)()), TypeError, "shoal.after"),
        (lambda grid: grid.all(Plain.note)(shoal.each([1, 2])), ValueError, "2 values.*4 ranks"),
        (lambda grid: grid.all(Plain.note)().result(), TypeError, "entry"),
        (lambda grid: grid.all(Plain.count)(1).result(), TypeError, r"mesh.stream\(\)"),
        (lambda grid: list(grid.stream(Plain.rank, "dp")()), TypeError, "needs a generator"),
        (lambda grid: shoal.as_completed([grid]), TypeError, "not a Mesh"),
        (lambda grid: shoal.find("gird"), shoal.Error, "no running mesh is named 'gird'"),
        (lambda grid: shoal.find(Plain), TypeError, "a mesh's name"),
        (lambda grid: shoal.start("cloud"), ValueError, "not 'cloud'"),
        (lambda grid: shoal.start(lost_after=2), ValueError, "at least 3 seconds, not 2"),
    ],
)
def test_a_mistake_gets_one_clear_error_and_the_mesh_stays_usable(grid, capfd, mistake, error, text):
    with pytest.raises(error, match=text):
        mistake(grid)
    assert grid.all(Plain.take_log)().result() == [[]] * 4
    assert capfd.readouterr().err == ""


def test_leaving_out_the_second_parentheses_is_explained(cluster, four):
    with pytest.raises(TypeError, match=r"second parentheses, as in cluster.spawn\(Plain\)\(\.\.\.\)"):
        cluster.spawn(Plain, 2).all(Plain.rank)
    with pytest.raises(TypeError, match="second parentheses"):
        four.all(Plain.rank).result()
