"""A spawn, restart or stop happens wholly or not at all, and touches only what it names."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import shoal

QUICK = "builtins:dict"  # an actor whose worker imports nothing


class Actor:
    def __init__(self, gate=None):
        while gate and not gate.exists():
            time.sleep(0.002)

    def pid(self):
        return os.getpid()

    def start_servers(self):
        """Each slips away in another manner: a session, no parent, no variables, and a child of its own."""
        session = subprocess.Popen(["sleep", "1000"], start_new_session=True, env={}).pid
        script = "setsid sh -c 'sleep 1000 >&- & echo $$ $!; exec >&-; wait' &"
        daemons = subprocess.run(script, shell=True, stdout=subprocess.PIPE, check=True, env={}).stdout
        return [session, *map(int, daemons.replace(b"\n", b" ").split())]

    def living(self, pids):
        return [pid for pid in pids if psutil.pid_exists(pid)]


class Interrupted(Exception):
    pass


def interrupted_at_each_line(action, number, *more_files):
    """Runs it again and again, with the signal at a later line of Shoal's each time, until there is none."""
    package = os.path.dirname(shoal.__file__)
    watched = tuple(
        f"{package}/{name}.py" for name in ("_cluster/controller", "_cluster/worker_group", *more_files)
    )
    for due in itertools.count(1):
        lines = set()

        def trace(frame, event, _, due=due, lines=lines):
            lines.add((frame.f_code, frame.f_lineno))
            if len(lines) == due:
                sys.settrace(None)
                signal.raise_signal(number)
            return trace if frame.f_code.co_filename in watched and frame.f_code.co_name[0] != "<" else None

        try:
            sys.settrace(trace)
            action()
        except (KeyboardInterrupt, Interrupted):
            pass
        else:
            assert len(lines) < due, "the signal was lost"
            assert due > 20
            return
        finally:
            sys.settrace(None)
        yield


@pytest.fixture
def user_signal():
    def interrupt(*_):
        raise Interrupted

    before = signal.signal(signal.SIGUSR1, interrupt)
    yield signal.SIGUSR1
    signal.signal(signal.SIGUSR1, before)


@pytest.fixture(autouse=True)
def _handlers_come_back():
    yield
    signal.signal(signal.SIGINT, signal.default_int_handler)


def found(name):
    with contextlib.suppress(shoal.Error):
        return shoal.find(name)


def test_ctrl_c_at_any_line_of_a_spawn(cluster):
    for _ in interrupted_at_each_line(spawn := cluster.spawn(QUICK, name="spawned"), signal.SIGINT):
        (found("spawned") or spawn()).stop()
    shoal.find("spawned").stop()
    assert not cluster._controller._driver.workers()


def test_a_handler_that_raises_at_any_line_of_a_restart(cluster, user_signal):
    mesh = cluster.spawn(QUICK)()
    for _ in interrupted_at_each_line(mesh.restart, user_signal):
        assert mesh.ready().all("copy")().result() == [{}]
        assert mesh.status()[0].phase == "idle"
    mesh.stop()
    assert not cluster._controller._driver.workers()


def test_ctrl_c_at_any_line_of_a_stop(cluster):
    meshes = [cluster.spawn(QUICK, name="stopped")()]
    for _ in interrupted_at_each_line(lambda: meshes[-1].stop(), signal.SIGINT, "_util/signals"):
        if found("stopped"):
            meshes[-1].variables()  # it is whole
        else:
            meshes.append(cluster.spawn(QUICK, name="stopped")())


@pytest.mark.parametrize("is_guest", [False, True])
def test_restarting_one_rank_while_constructors_run_leaves_the_others(cluster, tmp_path, is_guest):
    host = cluster.spawn(Actor, 2)().ready() if is_guest else None
    mesh = cluster.spawn(Actor, 2, inside=host)(tmp_path / "gate")
    while any(status.phase != "constructing" for status in mesh.status()):
        pass
    before = [status.pid for status in mesh.status()]
    mesh[1].restart()
    while psutil.pid_exists(before[1]):
        time.sleep(0.01)
    (tmp_path / "gate").touch()
    first, second = mesh.ready().all(Actor.pid)().result()
    assert (first == before[0], second == before[1]) == (True, False)
    (host or mesh).stop()


@pytest.mark.parametrize("preload", [None, ["decimal"]])
def test_what_a_worker_started_ends_with_it_and_before_its_successor_starts(cluster, preload):
    mesh, other = (
        cluster.spawn(Actor, 2, **({"preload": preload} if preload else {}))(),
        cluster.spawn(Actor)(),
    )
    first, second = mesh.all(Actor.start_servers)().result()
    assert other.one(Actor.living)(first).result() == first
    os.kill(mesh.status()[0].pid, signal.SIGKILL)
    mesh[0].restart()
    assert mesh[0].one(Actor.living)(first + second).result() == second
    mesh.stop()
    assert not any(map(psutil.pid_exists, second))
    other.stop()
