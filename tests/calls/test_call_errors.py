import asyncio
import dataclasses
import os
import signal
import socket
import sys
import threading

import pytest
from call_actors import Async, Plain, rank

import shoal


class NeedsTwoError(Exception):
    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at step {step}")
        self.step = step


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class HoldsLockError(Exception):
    def __init__(self):
        super().__init__("with a lock")
        self.lock = threading.Lock()


def throw(make):
    raise make()


def notes_of(error):
    return "\n".join(error.__notes__)


def test_an_exception_arrives_as_itself_and_says_where_it_was_raised(four):
    def fail_on_two():
        if rank() == 2:
            raise ValueError("bad batch") from KeyError("the cause")

    future = four.all(Plain.run)(fail_on_two)
    for _ in range(2):
        with pytest.raises(ValueError, match="bad batch") as caught:
            future.result()
        assert len(caught.value.__notes__) == 1
    notes = notes_of(caught.value)
    assert f"four[2] on {socket.gethostname()} failed in run()" in notes
    assert 'raise ValueError("bad batch")' in notes
    assert "the cause" in notes
    assert os.path.dirname(shoal.__file__) not in notes
    assert four.all(Plain.rank)().result() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: NeedsTwoError(3, 0.5),
        lambda: FrozenError(7),
        lambda: FileNotFoundError(2, "missing", "model.bin"),
        lambda: TimeoutError("the method's own"),
        lambda: ExceptionGroup("two", [KeyError(1), NeedsTwoError(1, 2)]),
        lambda: ValueError("\udcff" + "x" * 1_000_000),
    ],
)
def test_unusual_exceptions_keep_their_type_and_fields(four, make):
    expected = make()
    with pytest.raises(type(expected)) as caught:
        four.one(Plain.run)(throw, make).result()
    assert type(caught.value) is type(expected)
    assert str(caught.value) == str(expected)
    assert vars(expected).items() <= vars(caught.value).items()


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (HoldsLockError, "HoldsLockError"),
        (lambda: SystemExit(3), "SystemExit"),
        (KeyboardInterrupt, "KeyboardInterrupt"),
        (asyncio.CancelledError, "CancelledError"),
        (StopIteration, "StopIteration"),
        (lambda: BaseExceptionGroup("mixed", [SystemExit()]), "BaseExceptionGroup"),
        (lambda: shoal.WaitTimeout("of a wait inside the method"), "WaitTimeout"),
    ],
)
def test_what_cannot_or_must_not_be_raised_here_is_a_remote_error(four, make, name):
    with pytest.raises(shoal.RemoteError, match=name) as caught:
        four[3].one(Plain.run)(throw, make).result()
    assert caught.value.rank == 3
    assert caught.value.type_name.endswith(name)
    assert str(make()) in str(caught.value)
    assert "in throw" in notes_of(caught.value)
    assert four[3].one(Plain.rank)().result() == 3


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_an_async_method_cannot_end_its_loop(concurrent, kind):
    async def leave(actor):
        await asyncio.sleep(0)
        raise kind

    with pytest.raises(shoal.RemoteError, match=kind.__name__):
        concurrent.one(Async.run_async)(leave).result()
    assert concurrent.one(Async.note_async)(1).result() == 1


def test_an_exception_that_only_the_worker_can_import(four, tmp_path):
    (tmp_path / "private_errors.py").write_text("class PrivateError(Exception): pass\n")

    def fail(folder):
        sys.path.append(folder)
        raise __import__("private_errors").PrivateError("only here")

    with pytest.raises(shoal.RemoteError, match=r"private_errors\.PrivateError: only here"):
        four.one(Plain.run)(fail, str(tmp_path)).result()


def test_a_result_that_cannot_be_sent_fails_its_call(four):
    with pytest.raises(TypeError, match="lock") as caught:
        four.one(Plain.run)(lambda: threading.Lock()).result()
    assert "The result of run() could not be sent" in notes_of(caught.value)


def test_an_error_does_not_wait_for_the_other_ranks(four, gate):
    with pytest.raises(ZeroDivisionError):
        four.all(Plain.run)(lambda: 1 / 0 if rank() == 2 else gate.hold()).result()


def test_an_error_passes_through_dependents_and_calling_workers(four, grid):
    failed = four[1].one(Plain.run)(throw, KeyError)
    with pytest.raises(KeyError, match=r"four\[1\]"):
        grid.all(Plain.note)(shoal.after(failed)).result()
    assert grid.all(Plain.take_log)().result() == [[]] * 4
    with pytest.raises(KeyError, match=r"(?s)four\[1\].*grid\[3\]"):
        grid[3].one(Plain.run)(lambda mesh: mesh.one(Plain.run)(throw, KeyError).result(), four[1]).result()


def test_a_failed_constructor_fails_every_call_and_frees_the_name(spawn):
    class Fragile(Plain):
        def __init__(self, fail):
            if fail and rank() == 0:
                raise NeedsTwoError(0, 1)

    broken = spawn(Fragile, 2, name="fragile")(fail=True)
    queued = broken.all(Plain.rank)()
    for wait in (broken.ready, queued.result, lambda: broken[1].one(Plain.rank)().result()):
        with pytest.raises(NeedsTwoError, match=r"fragile\[0\].*__init__"):
            wait()
    fresh = spawn(Fragile, 2, name="fragile")(fail=False)
    broken.stop()
    assert fresh.all(Plain.rank)().result() == [0, 1]
    assert shoal.find("fragile").all(Plain.rank)().result() == [0, 1]


def test_calls_fail_if_the_constructors_input_failed(spawn, four):
    mesh = spawn(Plain)(shoal.after(four.one(Plain.run)(throw, KeyError)))
    with pytest.raises(shoal.Error, match=r"constructor of mesh .* never ran"):
        mesh.one(Plain.rank)().result()
    with pytest.raises(KeyError):
        mesh.ready()


def test_calls_fail_if_the_constructor_raised_after_a_peer_died(spawn, gate):
    class Unlucky(Plain):
        def __init__(self):
            if rank() == 1:
                os._exit(1)
            gate.hold()
            raise KeyError("second")

    mesh = spawn(Unlucky, 2)()
    with pytest.raises(shoal.WorkerDied):
        mesh.ready()
    gate.open()
    for _ in range(2):
        with pytest.raises(shoal.WorkerDied):
            mesh[0].one(Plain.rank)().result()


def test_a_class_that_fails_to_import_shows_the_import_error(spawn, tmp_path, monkeypatch):
    (tmp_path / "needs_more.py").write_text(
        "import not_installed\nclass Actor:\n    async def f(self): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        spawn("needs_more:Actor")().one("f")().result()


@pytest.mark.parametrize(
    ("die", "number", "code", "text"),
    [
        (lambda: os._exit(3), None, 3, "exited with code 3"),
        (lambda: os._exit(0), None, 0, "exited with code 0"),
        (lambda: signal.raise_signal(signal.SIGKILL), signal.SIGKILL, None, "SIGKILL"),
        (lambda: signal.raise_signal(signal.SIGALRM), signal.SIGALRM, None, "SIGALRM"),
    ],
)
def test_a_death_is_named_and_fails_only_the_calls_that_need_that_rank(spawn, gate, die, number, code, text):
    mesh = spawn(Plain, 2, name="mortal")()
    fatal = mesh.all(Plain.run)(lambda: die() if rank() == 1 else gate.hold())
    queued = mesh.all(Plain.rank)()
    for wait in (fatal.result, queued.result, lambda: mesh.all(Plain.rank)().result()):
        with pytest.raises(shoal.WorkerDied, match=rf"mortal\[1\].*{text} during run\(\)") as caught:
            wait()
        assert (caught.value.rank, caught.value.signal, caught.value.exit_code) == (1, number, code)
    gate.open()
    assert mesh[0].one(Plain.rank)().result() == 0


def test_a_death_reaches_a_stream_and_a_calling_worker(spawn, four):
    def dies():
        yield 1
        os._exit(5)

    mesh = spawn(Plain)()
    items = iter(mesh.stream(Plain.generate)(dies))
    assert next(items) == 1
    with pytest.raises(shoal.WorkerDied):
        next(items)
    with pytest.raises(shoal.WorkerDied) as caught:
        four.one(Plain.run)(lambda dead: dead.one(Plain.rank)().result(), mesh).result()
    assert caught.value.exit_code == 5


def test_a_dead_caller_does_not_block_the_mesh_that_it_was_calling(spawn, four, gate):
    def call_and_die(mesh):
        mesh.all(Plain.note)(shoal.after(mesh[0].one(Plain.hold)(gate)))
        os._exit(1)

    with pytest.raises(shoal.WorkerDied):
        spawn(Plain)().one(Plain.run)(call_and_die, four).result()
    assert four[1:].all(Plain.rank)().result() == [1, 2, 3]


def test_a_signal_handler_between_calls_may_raise_or_exit(spawn, gate):
    def install():
        def complain(*_):
            gate.mark("complained")
            raise TimeoutError

        def leave(*_):
            gate.mark("leaving")
            sys.exit(9)

        signal.signal(signal.SIGUSR1, complain)
        signal.signal(signal.SIGTERM, leave)
        return os.getpid()

    mesh = spawn(Plain)()
    pid = mesh.one(Plain.run)(install).result()
    os.kill(pid, signal.SIGUSR1)
    gate.wait_for("complained")
    assert mesh.one(Plain.rank)().result() == 0
    os.kill(pid, signal.SIGTERM)
    gate.wait_for("leaving")
    with pytest.raises(shoal.WorkerDied, match="exited with code 9"):
        mesh.one(Plain.rank)().result()
