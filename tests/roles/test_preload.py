import atexit
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
from prelude import Actor, spawn
from probes import ask, variables
from scripting import script_of

import shoal


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Makes a function's body the module `heavy`."""
    monkeypatch.syspath_prepend(tmp_path)
    return lambda function: (tmp_path / "heavy.py").write_text(script_of(function))


def importers(mesh):
    return set(ask(mesh, lambda: sys.modules["heavy"].importer))


def test_one_import_serves_a_hosts_workers_their_restarts_and_meshes_like_them(spawn, module, monkeypatch):
    @module
    def heavy():
        global importer, kept
        importer = os.getpid()
        kept = open(__file__)  # noqa: SIM115
        os.environ["SET_AT_IMPORT"] = "yes"

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    mesh = spawn(2, preload=["heavy"], gpus=1)
    (server,) = importers(mesh)
    assert server not in ask(mesh, os.getpid)
    assert variables(mesh, "RANK", "CUDA_VISIBLE_DEVICES", "SET_AT_IMPORT") == [
        ("0", "4", "yes"),
        ("1", "5", "yes"),
    ]
    assert ask(mesh, lambda: sys.modules["heavy"].kept.closed) == [False] * 2
    mesh.restart()
    alike = spawn(2, preload=["heavy"])
    assert importers(mesh) == importers(alike) == {server}
    assert importers(spawn(2, preload=["heavy"], env={"OTHER": "1"})) != {server}
    process = psutil.Process(server)
    mesh.stop()
    alike.stop()
    process.wait()


def test_forked_workers_draw_their_own_numbers_and_form_a_process_group(spawn):
    def draw():
        import numpy
        import torch

        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.ones(256, 256) @ torch.ones(256, 256))
        assert total[0, 0] == 512
        return random.random(), numpy.random.rand(), float(torch.rand(1, dtype=torch.float64))

    first, second = ask(spawn(2, preload=["numpy.random", "torch"], threads=2), draw)
    assert all(one != other for one, other in zip(first, second, strict=True))


def test_a_forked_workers_death_is_explained_and_a_lost_server_is_replaced(spawn, module):
    def crash():
        print("last words", file=sys.stderr)
        os.abort()

    @module
    def heavy():
        global importer
        importer = os.getpid()

    mesh = spawn(preload=["heavy"])
    (server,) = importers(mesh)
    process = psutil.Process(server)
    process.send_signal(signal.SIGKILL)
    process.wait()
    with pytest.raises(shoal.WorkerDied, match=r"SIGABRT.*\n  last at .* in crash\n  stderr   last words"):
        ask(mesh, crash)
    mesh.restart()
    assert importers(mesh) != {server}


def import_what_is_absent():
    import absent  # noqa: F401


def start_a_thread():
    threading.Thread(target=time.sleep, args=[99]).start()


@pytest.mark.parametrize(
    ("heavy", "cause"),
    [(import_what_is_absent, "No module named 'absent'"), (start_a_thread, "starts a thread")],
)
def test_what_cannot_be_preloaded_is_said_once(drive, heavy, cause):
    source = script_of(heavy)

    @drive
    def driver():
        Path("heavy.py").write_text(source)
        spawn(4, preload=["heavy"]).ready()

    driver.finish(1)
    assert "did not start: preloading heavy failed" in driver.stderr
    assert driver.stderr.count(cause) == 1


def test_what_the_imports_print_is_shown_once(drive):
    def heavy():
        print("to stdout")
        print("to stderr", file=sys.stderr)

    source = script_of(heavy)

    @drive
    def driver():
        Path("heavy.py").write_text(source)
        mesh = spawn(3, preload=["heavy"]).ready()
        mesh.restart()
        mesh.ready()

    shown = driver.finish() + driver.stderr
    assert [shown.count(text) for text in ("while preloading heavy", "to stdout", "to stderr")] == [1] * 3


def test_a_worker_that_ends_finalizes_only_what_it_made(spawn, module, tmp_path):
    def make():
        heavy = sys.modules["heavy"]
        heavy.own = tempfile.TemporaryDirectory(dir=tmp_path)
        return heavy.shared.name, heavy.own.name

    @module
    def heavy():
        global shared
        shared = tempfile.TemporaryDirectory(dir=tmp_path)

    mesh = spawn(2, preload=["heavy"])
    (folders,) = ask(mesh[0], make)
    mesh[0].restart()
    mesh.ready()
    assert list(map(os.path.exists, folders)) == [True, False]


def by_subscript(name):
    return os.environ[name]


def by_getenv(name):
    return os.getenv(name)


def as_bytes(name):
    return os.getenvb(name.encode(), b"").decode()


@pytest.mark.parametrize("read", [by_subscript, by_getenv, as_bytes])
@pytest.mark.parametrize(("name", "values"), [("RANK", ["0", "1"]), ("CUDA_VISIBLE_DEVICES", ["4", "5"])])
def test_an_import_that_reads_a_ranks_variable_gets_each_ranks(
    spawn, module, monkeypatch, read, name, values
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")

    @module
    def heavy():
        global value
        value = read(name)

    assert ask(spawn(2, preload=["heavy"], gpus=1), lambda: sys.modules["heavy"].value) == values


def test_going_through_all_variables_still_leaves_one_import(spawn, module, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")

    @module
    def heavy():
        global importer, copies
        importer = os.getpid()
        copies = dict(os.environ), list(os.environ.items()), os.environ.copy()

    assert len(importers(spawn(2, preload=["heavy"], gpus=1))) == 1


@pytest.mark.parametrize("is_folder", [False, True])
def test_what_an_import_removes_at_exit_is_each_workers_own(spawn, module, tmp_path, is_folder):
    (folder := tmp_path / "temporary").mkdir()

    @module
    def heavy():
        global file, path
        if is_folder:
            path = tempfile.mkdtemp()
            atexit.register(shutil.rmtree, path)
        else:
            file = tempfile.NamedTemporaryFile()  # noqa: SIM115
            path = file.name

    mesh = spawn(2, preload=["heavy"], env={"TMPDIR": str(folder)}).ready()
    mesh[0].restart()
    assert ask(mesh, lambda: os.path.exists(sys.modules["heavy"].path)) == [True, True]
    mesh.stop()
    assert not os.listdir(folder)


def test_a_temporary_file_that_no_exit_removes_still_leaves_one_import(spawn, module):
    @module
    def heavy():
        global importer
        importer = os.getpid()
        tempfile.NamedTemporaryFile().close()

    assert len(importers(spawn(2, preload=["heavy"]))) == 1


def test_workers_share_no_socket(spawn, module):
    @module
    def heavy():
        global ends
        ends = socket.socketpair()

    first, second = ask(spawn(2, preload=["heavy"]), lambda: os.fstat(sys.modules["heavy"].ends[0].fileno()))
    assert first.st_ino != second.st_ino


def test_each_worker_reads_on_from_where_the_import_left_a_file(spawn, module, tmp_path):
    @module
    def heavy():
        global file
        file = open(__file__, "rb", buffering=0)  # noqa: SIM115
        file.read(1)

    expected = (tmp_path / "heavy.py").read_bytes()[1:6]
    assert ask(spawn(2, preload=["heavy"]), lambda: sys.modules["heavy"].file.read(5)) == [expected] * 2


@pytest.mark.parametrize("victim", ["driver", "agent"])
def test_nothing_is_left_after_a_kill(drive, victim):
    @drive
    def driver():
        print(*spawn(preload=["json"]).all(Actor.run)(os.getppid).result(), flush=True)
        input()

    agent = int(driver.read_line())
    os.kill(driver.process.pid if victim == "driver" else agent, signal.SIGKILL)
    driver.wait_until_nothing_is_left(but=[driver.process.pid])
