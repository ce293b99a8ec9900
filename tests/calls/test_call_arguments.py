import enum
import functools
import signal
import sys
import threading
from typing import NamedTuple

import pytest
from call_actors import Plain

import shoal


def unwrapped(method):
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


class Base:
    def inherited(self, a, b=0):
        return "base", a, b

    def overridden(self):
        return "base"


class Derived(Base):
    def overridden(self):
        return "derived"

    @unwrapped
    def first(self, a, b=0):
        return "first", a, b

    @unwrapped
    def second(self, a, b=0):
        return "second", a, b

    @staticmethod
    def static(a, b=0):
        return "static", a, b

    @classmethod
    def of_class(cls, a, b=0):
        return cls.__name__, a, b

    def _labelled(self, label, a, b=0):
        return label, a, b

    def oddly(this, a, b=0):
        pass

    @staticmethod
    def misleading(self, b=0):
        pass

    partial = functools.partialmethod(_labelled, "partial")


@pytest.fixture(scope="module")
def derived(cluster):
    return cluster.spawn(Derived)()


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("inherited", "base"),
        ("first", "first"),
        ("second", "second"),
        ("static", "static"),
        ("of_class", "Derived"),
        ("partial", "partial"),
    ],
)
def test_any_kind_of_method_takes_positional_and_keyword_arguments(derived, name, label):
    for method in (name, getattr(Derived, name)):
        assert derived.one(method)(1, 2).result() == (label, 1, 2)
        assert derived.one(method)(1, b=2).result() == (label, 1, 2)
        assert derived.all(method)(b=2, a=1).result() == [(label, 1, 2)]


@pytest.mark.parametrize(
    ("method", "name"), [("oddly", "a"), ("of_class", "a"), ("static", "a"), ("misleading", "self")]
)
def test_a_bad_argument_has_its_own_name_whatever_the_first_parameter_is_called(derived, method, name):
    with pytest.raises(TypeError, match=rf"argument 1 \('{name}'\) of {method}"):
        derived.one(method)(threading.Lock(), 2)


def test_a_base_method_runs_its_override(derived):
    assert derived.one(Base.overridden)().result() == "derived"


def test_the_driver_never_imports_a_class_named_by_a_string(spawn, tmp_path):
    (tmp_path / "only_in_workers.py").write_text(
        "class Outer:\n"
        "    class Inner:\n"
        "        def __init__(self, a, b): self.base = a + b\n"
        "        def add(self, c, d=0): return self.base + c + d\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        mesh = spawn("only_in_workers:Outer.Inner", 2)(1, b=2)
    assert mesh.name == "inner"
    assert mesh.all("add")(3, d=4).result() == [10, 10]
    with pytest.raises(AttributeError, match="subtract"):
        mesh.all("subtract")().result()
    assert mesh.one("add")(c=0).result() == 3
    assert "only_in_workers" not in sys.modules


def test_pythonpath_in_env_reaches_the_workers(spawn, tmp_path):
    (tmp_path / "on_their_path.py").write_text("class Found:\n    def hello(self): return 'hello'\n")
    mesh = spawn("on_their_path:Found", env={"PYTHONPATH": str(tmp_path)})()
    assert mesh.one("hello")().result() == "hello"


def test_no_argument_name_collides(cluster, four):
    names = ["self", "method", "timeout", "along", "name", "shape", "env", "actor", "args", "kwargs", "mesh"]
    kwargs = {name: index for index, name in enumerate(names)}
    assert four.one(Plain.echo)(**kwargs).result() == ((), kwargs)
    assert four.all(Plain.echo)({1}, **kwargs).result() == [(({1},), kwargs)] * 4
    mesh = cluster.spawn(Plain)(1, **kwargs)
    assert mesh.one(Plain.constructed_with)().result() == ((1,), kwargs)
    mesh.stop()


def test_an_argument_is_a_value_from_the_moment_of_the_call(four, gate):
    four.all(Plain.hold)(gate)
    values = [1]
    future = four.all(Plain.note)(values)
    values.append(2)
    gate.open()
    assert future.result() == [[1]] * 4


def test_an_argument_that_holds_a_lock_is_named_and_nothing_is_sent(four):
    with pytest.raises(TypeError, match=r"argument 1 \('entry'\) of note\(\).*lock"):
        four.all(Plain.note)({"guard": threading.Lock()})
    assert four.all(Plain.take_log)().result() == [[]] * 4


def test_a_factory_function_can_stand_for_a_class(spawn):
    mesh = spawn(lambda value: Plain(value), name="made")(7)
    assert mesh.one(Plain.constructed_with)().result() == ((7,), {})


def test_a_name_and_axes_may_be_members_of_a_string_enum(spawn):
    word = enum.StrEnum("Word", ["critic", "dp"])
    mesh = spawn(Plain, {word.dp: 1}, name=word.critic)()
    context = mesh.one(Plain.context)().result()
    assert (context.mesh, context.shape) == ("critic", {"dp": 1})


def test_a_method_can_use_an_alarm(four):
    def grade():
        def too_slow(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, too_slow)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            while True:
                pass
        except TimeoutError:
            return threading.current_thread() is threading.main_thread()

    assert four.all(Plain.run)(grade).result() == [True] * 4


def test_context_describes_the_whole_mesh_when_a_slice_is_called(grid):
    context = grid.slice(dp=1, tp=0).one(Plain.context)().result()
    assert (context.mesh, context.rank, context.size, context.padding) == ("grid", 2, 4, 0)
    assert context.coords == {"dp": 1, "tp": 0}
    assert context.shape == {"dp": 2, "tp": 2}


def test_context_is_an_error_outside_a_worker():
    with pytest.raises(shoal.Error, match="not one"):
        shoal.context()


def test_a_class_with_slots_that_is_sent_by_value_comes_back(cluster):
    class Tagged(list):
        __slots__ = ("__hidden", "tag")

    class Echo:
        def echo(self, value):
            return value

    value = Tagged([1])
    value.tag = "kept"
    mesh = cluster.spawn(Echo)()
    back = mesh.one(Echo.echo)(value).result()
    assert (type(back), back, back.tag) == (Tagged, [1], "kept")
    mesh.stop()


def test_a_typed_named_tuple_that_is_sent_by_value_comes_back(cluster):
    class Turn(NamedTuple):
        reply: int
        version: int = 1

    class Player:
        def play(self):
            return Turn(7)

    mesh = cluster.spawn(Player)()
    back = mesh.one(Player.play)().result()
    assert (type(back), back) == (Turn, (7, 1))
    mesh.stop()
