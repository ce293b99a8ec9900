"""Functions and classes of modules that workers cannot import."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
from data_actors import Runner

import shoal
from shoal import after, rows

PLUGINS = Path(__file__).with_name("plugins")


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Runner, 2)()


@pytest.fixture(autouse=True)
def _forget_plugins():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("graders", "locked", "suite")]:
        del sys.modules[name]


@pytest.fixture
def load(monkeypatch):
    def load(name, file="graders.py"):
        spec = importlib.util.spec_from_file_location(name, PLUGINS / file)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def is_loaded(_, name):
    return name in sys.modules


@pytest.mark.parametrize("name", ["custom_module", "colorsys", "json.graders", "no_package.graders"])
def test_a_module_that_was_loaded_from_a_path_is_sent_by_value(mesh, load, name):
    graders = load(name)
    graders.BONUS = 2
    assert mesh.one(Runner.apply)(20, graders.reward).result() == 22
    assert mesh.one(Runner.apply)(20, lambda x: graders.reward(x)).result() == 22
    assert mesh.one(Runner.apply)(10, graders.fibonacci).result() == 55


def test_a_module_that_has_the_same_name_in_the_worker_is_left_alone(mesh, load):
    mesh.all(Runner.run)(lambda _: __import__("bisect").__name__).result()
    graders = load("bisect")
    assert mesh.one(Runner.apply)(1, graders.insort).result() == "the driver's"
    assert mesh.all(Runner.run)(lambda _: sys.modules["bisect"].bisect([1, 2], 1)).result() == [1, 1]


def test_functions_in_one_call_share_their_globals(mesh, load):
    graders = load("custom_module")
    both = mesh.one(Runner.run)(lambda _, change, use: change(5) or use(1), graders.set_bonus, graders.reward)
    assert (both.result(), graders.BONUS) == (6, 1)


def test_an_actor_its_results_and_its_errors_have_the_drivers_classes(cluster, mesh, load):
    graders = load("custom_module")
    actors = cluster.spawn(graders.Grader, 2)(graders.Level.HARD)
    made = actors.map(graders.Grader.grade)(rows(graders.Scores([1, 2, 3]), cost=[1, 9, 1]))
    for future in made, mesh.one(Runner.echo)(after(made)), mesh.map(Runner.echo)(made):
        assert future.result() == graders.Scores([3, 5, 7])
    with pytest.raises(graders.Unfair, match="too hard") as caught:
        actors.one(graders.Grader.refuse)().result()
    assert caught.value.level is graders.Level.HARD
    assert 'graders.py", line' in caught.value.__notes__[0]
    actors.restart()
    assert actors.map(graders.Grader.grade)(graders.Scores([1])).result() == graders.Scores([3])
    actors.stop()


def test_a_folder_that_is_added_after_a_spawn_reaches_old_workers_by_value_and_new_ones_by_name(
    cluster, mesh, monkeypatch
):
    monkeypatch.syspath_prepend(PLUGINS)
    import graders
    from suite import marking

    def is_their_own(scores):
        return type(scores) is getattr(sys.modules.get("graders"), "Scores", None)

    later = cluster.spawn(Runner)()
    for workers, by_name in (mesh, False), (later, True):
        assert workers.one(Runner.apply)(20, marking.mark).result() == 42
        assert workers.one(Runner.run)(is_loaded, "suite.marking").result() == by_name
        assert workers.one(Runner.apply)(graders.Scores([]), is_their_own).result() == by_name
        assert workers.one(Runner.echo)(graders.Scores([1])).result() == graders.Scores([1])
    later.stop()


def test_a_worker_that_has_the_same_file_elsewhere_uses_it(cluster, load, tmp_path):
    shutil.copy(PLUGINS / "locked.py", tmp_path)
    workers = cluster.spawn(Runner, env={"PYTHONPATH": str(tmp_path)})()
    assert workers.one(Runner.apply)(1, load("locked", "locked.py").guarded).result() == 1
    workers.stop()


def test_what_can_be_neither_imported_nor_copied_says_why(mesh, load):
    with pytest.raises(shoal.Error, match=r"module 'locked', and guarded could not.*lock.*before the spawn"):
        mesh.one(Runner.apply)(1, load("locked", "locked.py").guarded).result()


def test_an_importable_module_goes_by_name(mesh, monkeypatch):
    monkeypatch.setattr(Runner, "only_here", True, raising=False)
    assert mesh.one(Runner.apply)(Runner, lambda kind: hasattr(kind, "only_here")).result() is False
