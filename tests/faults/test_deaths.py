"""Each death is named as itself, on one screen."""

import ctypes
import mmap
import os
import re
import resource
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
from prelude import Actor, forever, raised, spawn

import shoal


@pytest.fixture
def death(cgroup, drive):  # in this order, so that drivers end before their cgroup is removed
    """Runs a function on rank 1. Returns the error's fields and its text."""

    def death(die, **options):
        def program():
            mesh = spawn(2, name="reward")
            died = raised(
                shoal.WorkerDied, mesh.all(Actor.run)(lambda: shoal.context().rank == 1 and die()).result
            )
            Path("death").write_text(f"{died.rank} {died.signal} {died.exit_code}\n{died}\n")

        driver = drive(program, **options)
        driver.finish()
        fields, _, text = (driver.folder / "death").read_text().partition("\n")
        assert text.startswith(f"reward[1] on {socket.gethostname()} (pid ")
        assert len(text.splitlines()) <= 15
        return fields, text

    return death


@pytest.mark.parametrize(
    ("fields", "how", "has_line"),
    [
        ("1 11 None", "was killed by SIGSEGV", True),
        ("1 6 None", "was killed by SIGABRT", True),
        ("1 9 None", "was killed by SIGKILL", False),
        ("1 None 3", "exited with code 3", False),
        ("1 15 None", "was killed by SIGTERM", False),
    ],
)
def test_a_death_has_its_cause_its_call_and_the_end_of_stderr(death, fields, how, has_line):
    def die():
        for number in range(100):
            print("line", number, file=sys.stderr)
        match how.split()[-1]:
            case "SIGSEGV":
                ctypes.string_at(0)
            case "SIGABRT":
                os.abort()
            case "SIGKILL" | "SIGTERM" as name:
                os.kill(os.getpid(), signal.Signals[name])
                forever()
            case code:
                os._exit(int(code))

    found, text = death(die)
    assert found == fields
    assert f"{how} during run(), call 2." in text
    assert re.search(r"line 98\n +line 99\n", text)
    assert "out of memory" not in text
    assert "_worker" not in text
    assert not has_line or re.search(r"last at  main\.py:\d+ in die", text)


def test_a_crash_on_another_thread_names_that_threads_line(death):
    def crash():
        os.abort()

    def die():
        threading.Thread(target=crash).start()
        forever()

    _, text = death(die)
    assert re.search(r"last at  main\.py:\d+ in crash", text)


def test_a_bus_error_points_at_mapped_files(death):
    def die():
        with open("mapped", "w+b") as file:
            file.truncate(8192)
            view = mmap.mmap(file.fileno(), 8192)
            file.truncate(0)
            return view[4096]

    _, text = death(die)
    assert "SIGBUS" in text
    assert "/dev/shm" in text


def test_an_alarm_that_fires_while_idle_names_the_last_call(drive, terminal):
    @drive
    def driver(cluster):
        class Grader:
            def check(self):
                if shoal.context().rank == 1:
                    signal.alarm(1000)
                return os.getpid()

        mesh = cluster.spawn(Grader, 2)()
        os.kill(mesh.all(Grader.check)().result()[1], signal.SIGALRM)  # as the timer would
        sys.stdin.read()
        mesh.all(Grader.check)().result()

    driver.wait_for_stderr("SIGALRM")
    driver.finish(1)
    message = driver.stderr.partition("shoal.WorkerDied: ")[2]
    assert re.match(r"grader\[1\] .* killed by SIGALRM while idle, .* after check\(\), call 2", message)
    assert "signal.alarm()" in message
    assert re.match(r"Verdict: grader\[1\] .* killed by SIGALRM", terminal("doctor"))


def test_a_cgroups_memory_limit_is_named_with_the_size(death, cgroup):
    def die():
        hoard = []
        for _ in range(100):
            hoard.append(b"x" * (8 << 20))

    fields, text = death(die, prepare=cgroup("memory", ("memory.limit_in_bytes", "memory.max"), 256 << 20))
    assert fields == "1 9 None"
    assert ") ran out of memory" in text
    assert re.search(r"grown to (1|2)\d\d\.\d MiB, .* cgroup is 256\.0 MiB", text)


def exhaust():
    for _ in range(100):
        threading.Thread(target=forever, daemon=True).start()


def test_a_thread_that_a_cgroup_refuses_names_the_limit_and_the_use(cgroup, drive):
    limit = cgroup("pids", ("pids.max", "pids.max"), 40)

    def program():
        spawn().one(Actor.run)(exhaust).result()

    driver = drive(program, prepare=limit)
    driver.finish(1)
    assert "RuntimeError: can't start new thread" in driver.stderr
    assert re.search(r"pids\.max\) is 40, and (39|40) are in use", driver.stderr)


def test_a_native_library_that_aborts_for_want_of_a_thread_names_the_limit(death, cgroup):
    def die():
        try:
            exhaust()
        finally:
            os.write(2, b"libgomp: Thread creation failed: Resource temporarily unavailable\n")
            os._exit(1)

    _, text = death(die, prepare=cgroup("pids", ("pids.max", "pids.max"), 40))
    assert "pids.max) is 40" in text


def test_a_thread_that_ulimit_refuses_names_the_limit(drive):
    @drive
    def driver():
        def exhaust_under_ulimit():
            resource.setrlimit(resource.RLIMIT_NPROC, (5, 5))
            if os.getuid() != 0:
                return exhaust()
            os.setresuid(54321, 54321, 0)  # root has no such limit
            try:
                exhaust()
            finally:
                os.seteuid(0)

        spawn().one(Actor.run)(exhaust_under_ulimit).result()

    driver.finish(1)
    assert re.search(r"\(`ulimit -u`\) is 5, and \d+ are in use", driver.stderr)


def test_running_out_of_descriptors_names_the_limit(drive):
    @drive
    def driver():
        def leak():
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            while True:
                os.open(os.devnull, os.O_RDONLY)

        spawn().one(Actor.run)(leak).result()

    driver.finish(1)
    assert "Too many open files" in driver.stderr
    assert "limit on open files for a process is 64" in driver.stderr


def test_sigterm_to_one_worker_names_the_sender(check):
    @check
    def program():
        mesh = spawn()
        pid = mesh.one(Actor.run)(os.getpid).result()
        stuck = mesh.one(Actor.run)(forever)
        os.kill(pid, signal.SIGTERM)
        died = raised(shoal.WorkerDied, stuck.result)
        assert died.signal == signal.SIGTERM, died
        assert f"Process {os.getpid()} " in str(died), died


def test_an_interpreter_that_cannot_start_shows_why(drive):
    @drive
    def driver():
        spawn(env={"PYTHONHOME": "/nowhere"}).ready()

    driver.finish(1)
    assert re.search(r"(?s)WorkerDied: .*while starting.*No module named 'encodings'", driver.stderr)


def test_a_dying_workers_stderr_cannot_drive_the_terminal(death):
    def die():
        os.write(2, b"\x1b]0;title\x07 \xff " + b"x" * 100_000 + b" unfinished")
        os._exit(1)

    _, text = death(die)
    assert r"\x1b]0;title\x07 \xff" in text
    assert len(text) < 2000


def test_identical_errors_are_shown_once_with_their_ranks_and_without_shoals_frames(drive):
    @drive
    def driver():
        def fail():
            if shoal.context().rank != 2:
                raise ValueError("bad " + "batch")

        mesh = spawn(5)
        future = mesh.all(Actor.run)(fail)
        mesh.all(Actor.run)(int).result()
        future.result()

    driver.finish(1)
    assert "actor[0-1,3-4] on " in driver.stderr
    assert driver.stderr.count('"bad " + "batch"') == 1
    assert set(re.findall(r'File ".*/(.*)"', driver.stderr)) == {"main.py"}
