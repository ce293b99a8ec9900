"""`shoal doctor`, from another terminal, on runs that are stuck in each known way."""

import asyncio
import os
import re
import shutil
import signal
import threading

import pytest
from prelude import Actor, forever, spawn, wait_for

import shoal

ONE_SCREEN = 24


def train(cluster):
    class Trainer:
        def __init__(self):
            import torch.distributed

            torch.distributed.init_process_group()

        def step(self, trouble):
            import torch
            import torch.distributed as dist

            if shoal.context().rank != 2 and trouble == "async":
                dist.all_reduce(torch.ones(1), async_op=True).wait()
            elif shoal.context().rank != 2:
                dist.all_reduce(torch.ones(1))
            elif trouble == "gil":
                sum(range(1 << 62))
            elif trouble == "stop":
                signal.raise_signal(signal.SIGSTOP)
            elif trouble == "barrier":
                dist.recv(torch.ones(1), src=0)
            elif trouble == "sleep":
                forever()
            elif trouble == "raise":
                raise ValueError("no batch")

    mesh = cluster.spawn(Trainer, 4, preload=["torch"])().ready()
    print("up", flush=True)
    try:
        mesh.all(Trainer.step)(input()).result()
    except ValueError:
        forever()


def up(driver):
    while driver.read_line().rpartition(" | ")[2] != "up":
        assert driver.process.poll() is None, driver.stderr
    return driver


@pytest.mark.parametrize(
    ("trouble", "kind", "verdict"),
    [
        ("skip", "skipped-collective", r"finished step\(\), call 2, and skipped the all_reduce\(\)"),
        ("gil", "gil", r"is holding the GIL at .*main\.py:\d+ in step, and has not reached the all_reduce"),
        ("stop", "stopped", r"is stopped, .* kill -CONT \d+"),
        ("barrier", "different-collectives", r"in recv\(\) .*trainer\[0-1,3\] in all_reduce\(\)"),
        ("sleep", "late-for-collective", r"is blocked at .* in forever, and has not reached the all_reduce"),
        ("raise", "abandoned", r"failed in step\(\), call 2, and will never join the all_reduce"),
    ],
)
def test_the_rank_that_holds_up_a_collective_is_singled_out(drive, terminal, trouble, kind, verdict):
    pytest.importorskip("torch")
    up(drive(train)).send(trouble + "\n")
    terminal.until(lambda report: str(report).count("'function': 'all_reduce'") >= 3, "doctor")
    report = terminal.verdict(kind)
    assert re.match(rf"Verdict: .*trainer\[2\] {verdict}", report), report
    assert re.findall(r"^> (\S+\])", report, re.M) == ["trainer[2]"]
    assert "trainer[0-1,3]: running step()" in report
    assert "dist.all_reduce(torch.ones(1))" in report
    assert len(report.splitlines()) <= ONE_SCREEN


def test_a_wait_for_an_asynchronous_collective_points_at_the_rank_that_finished(drive, terminal):
    pytest.importorskip("torch")
    up(drive(train)).send("async\n")
    terminal.until(lambda report: "look at trainer[2], which finished" in report["verdict"]["text"], "doctor")


def test_stopping_a_run_that_hangs_in_a_collective_blames_no_rank(drive, terminal):
    pytest.importorskip("torch")
    driver = up(drive(train, name="hung"))
    driver.send("skip\n")
    terminal.verdict("skipped-collective")
    terminal("stop", "hung")
    driver.finish(128 + signal.SIGTERM)
    assert not re.search("Traceback|failed in|killed", driver.stderr)


def test_a_driver_that_spins_while_workers_idle_shows_its_stack(drive, terminal):
    def program():
        def reward():
            print("up", flush=True)
            while True:
                pass

        spawn(2).ready()
        reward()

    up(drive(program))
    report = terminal("doctor")
    assert re.match(r"Verdict: No worker is in a call. The driver is computing at .* in reward", report)
    assert "actor[0-1]: idle" in report


def test_a_driver_that_holds_the_gil_or_is_suspended_is_still_examined(drive, terminal):
    def program():
        spawn(2).ready()
        print("up", flush=True)
        sum(range(1 << 62))

    driver = up(drive(program))
    terminal.until(lambda report: report["driver"]["condition"] == "holding the GIL", "doctor")
    driver.process.send_signal(signal.SIGSTOP)
    assert f"kill -CONT {driver.process.pid}" in terminal.verdict("stopped")


def test_actors_that_wait_on_each_other_are_a_deadlock(drive, terminal):
    def program(cluster):
        class Peer:
            def ask(self, other, back):
                return other.one(Peer.ask)(back, other).result()

        left, right = (cluster.spawn(Peer, name=name)().ready() for name in ("left", "right"))
        print("up", flush=True)
        left.one(Peer.ask)(right, left).result()

    up(drive(program))
    report = terminal.verdict("deadlock")
    assert "left[0], in ask(), waits for ask() on right[0]" in report
    assert "right[0], in ask(), waits for ask() on left[0]" in report


def test_a_wait_on_another_mesh_is_followed_to_its_cause(drive, terminal):
    def program():
        trainer, reward = spawn(2, name="trainer").ready(), spawn(name="reward").ready()
        print("up", flush=True)
        trainer.all(Actor.run)(lambda: reward.one(Actor.run)(forever).result()).result()

    up(drive(program))
    terminal.until(lambda report: len(report["calls"]) == 3, "doctor")
    assert re.match(r"Verdict: reward\[0\] is blocked at .* in forever", terminal.verdict("busy"))


def test_an_async_method_shows_what_it_awaits(drive, terminal):
    def program(cluster):
        class Server:
            async def fetch(self):
                await asyncio.Event().wait()

            async def generate(self):
                print("up")
                await self.fetch()

        cluster.spawn(Server)().one(Server.generate)().result()

    up(drive(program))
    assert re.search(r"in generate: await self.fetch\(\)\n.* in fetch: await", terminal.verdict("busy"))


def test_a_timeout_shows_its_own_call_among_an_async_actors_others(drive):
    @drive
    def driver(cluster):
        class Server:
            async def hang(self):
                await asyncio.Event().wait()

            async def generate(self):
                await asyncio.sleep(1000)

            async def touch(self):
                pass

        mesh = cluster.spawn(Server)()
        futures = [mesh.one(method)() for method in ("generate", "generate", "hang", "generate")]
        mesh.one(Server.touch)().result()
        for wait in lambda: futures[2].result(0), lambda: mesh.with_deadline(0.2).one("hang")().result():
            try:
                wait()
            except shoal.Error as error:
                print(str(error).splitlines()[1])

    verdict, last_line = driver.finish().splitlines()
    assert re.search(r"is blocked at main.py:\d+ in hang, in hang\(\)", verdict)
    assert re.search(r"last at  main.py:\d+ in hang", last_line)


def test_a_worker_that_is_stuck_outside_any_call_is_named(drive, terminal):
    @drive
    def driver(cluster):
        class Engine:
            async def start(self):
                if shoal.context().rank == 1:
                    asyncio.get_running_loop().call_soon(forever, "stuck")

        mesh = cluster.spawn(Engine, 2)()
        mesh.all(Engine.start)().result()
        input()
        mesh.all(Engine.start)().result()

    driver.expect("stuck")
    driver.send()
    assert re.match(
        r"Verdict: engine\[1\] is blocked at .* in forever, outside any", terminal.verdict("unresponsive")
    )


def test_a_thread_that_spins_is_shown_and_not_the_one_that_joins_it(drive, terminal):
    def program():
        def reward():
            print("up", flush=True)
            while True:
                pass

        (thread := threading.Thread(target=reward)).start()
        thread.join()

    up(drive(program))
    terminal.until(lambda report: re.search("computing at .* in reward", report["verdict"]["text"]), "doctor")


def test_after_a_crash_a_death_that_was_made_good_is_not_the_verdict(drive, terminal):
    def program():
        pool = spawn(name="pool")
        list(shoal.as_completed([pool.one(Actor.run)(os._exit, 1)]))
        pool.restart()
        spawn(name="trainer").one(Actor.run)(os.abort).result()

    drive(program).finish(1)
    assert re.match(r"Verdict: trainer\[0\] .* SIGABRT", terminal("doctor"))


def test_the_odd_rank_of_many_stands_out_on_one_screen(drive, terminal):
    def program():
        def spin():
            while True:
                pass

        mesh = spawn(64).ready()
        print("up", flush=True)
        mesh.all(Actor.run)(lambda: spin() if shoal.context().rank == 41 else forever()).result()

    up(drive(program))
    terminal.until(lambda report: str(report).count("'function': 'forever'") == 63, "doctor")
    report = terminal("doctor")
    assert re.match(r"Verdict: actor\[41\] is computing at .* in spin, unlike the other ranks", report)
    assert "actor[0-40,42-63]: running run()" in report
    assert len(report.splitlines()) <= ONE_SCREEN


def test_an_examination_does_not_disturb_the_program(drive, terminal):
    def program():
        def listen():
            for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM):
                signal.signal(number, lambda *_: os._exit(1))
            print("up")
            with open("pipe") as pipe:
                return pipe.read()

        os.mkfifo("pipe")
        print(spawn().one(Actor.run)(listen).result())

    driver = up(drive(program))
    assert "in listen" in terminal("doctor", "--all")
    (driver.folder / "pipe").write_text("undisturbed")
    assert (driver.finish(), driver.stderr) == ("undisturbed\n", "")


def test_a_stall_is_reported_unasked_and_nothing_is_stopped(drive):
    def program():
        def work():
            if shoal.context().rank == 2:
                wait_for("open")
            return "done"

        print(*spawn(4).all(Actor.run)(work).result())

    driver = drive(program, stall_after=2)
    driver.wait_for_stderr("finished      actor[0-1,3]\n  not finished  actor[2]")
    (driver.folder / "open").touch()
    assert driver.finish() == "done done done done\n"
    assert re.search(r"no progress for 2\.0 s.*\nVerdict: actor\[2\] is .* in wait_for", driver.stderr)
    assert "the driver (pid" in driver.stderr


@pytest.mark.parametrize("victims", ["driver", "everything"])
def test_after_a_crash_it_reads_what_the_run_left(drive, terminal, runs, victims):
    def program():
        spawn(3).all(Actor.run)(lambda: shoal.context().rank == 1 and forever("up")).result()

    driver = up(drive(program))
    (folder,) = runs.iterdir()
    while (
        not (folder / "state.json").exists() or (folder / "state.json").read_text().count("after run()") < 2
    ):
        assert driver.process.poll() is None
    doomed = driver.processes() if victims == "everything" else [driver.process]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            os.kill(process.pid, number) if os.path.exists(f"/proc/{process.pid}") else None
    driver.process.wait()
    driver.wait_until_nothing_is_left()
    report = terminal("doctor")
    assert ("lost its driver" if victims == "driver" else "was cut off with its agent") in report
    assert "finished      actor[0,2]\n  not finished  actor[1]" in report
    assert victims == "everything" or "in forever" in report


@pytest.mark.skipif(not shutil.which("py-spy") or os.getuid() != 0, reason="needs py-spy, and root to trace")
def test_py_spy_adds_the_native_stack(drive, terminal):
    def program():
        spawn().one(Actor.run)(forever, "up").result()

    up(drive(program))
    assert re.search(r"(?s)py-spy on actor\[0\].*libc", terminal("doctor", "--native"))
