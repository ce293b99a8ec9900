"""`shoal watch`, over stock Ray on test hosts. This process never loads Ray: see ray_cluster.py."""

import asyncio
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import state_schema
import testbed
from drivers import become
from host_programs import checkpoint_at_sigterm, command
from prelude import Actor, raised
from ray_cluster import RayCluster
from scripting import script_of

from shoal._apps.watch import stopping
from shoal._observe.records.runs import find_run
from shoal._util import timeouts

WATCH = ("-m", "shoal", "watch", "--", sys.executable)


def on(host, kind=Actor, **options):
    import ray

    return ray.remote(num_cpus=0)(kind).options(resources={host: 0.01}, **options).remote()


def get(actor, function):
    import ray

    return ray.get(actor.run.remote(function))


def fails(call):
    import ray

    raised(ray.exceptions.RayError, ray.get, call)


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def is_watched():
    with open(f"/proc/{os.getppid()}/cmdline") as words:
        return "shoal.integrations.watch" in words.read()


@pytest.fixture(scope="module")
def shared():
    testbed.need()
    with RayCluster(2) as ray:
        for node in ray.nodes:
            ray.start(node, resources={node.name: 1}, SHOAL_RUNS_DIR=ray.home / f"runs-{node.name}")
        yield ray


@pytest.fixture
def job(shared, python):
    """Starts a script, by default on n1 and under `shoal watch`."""

    def job(program, machine=shared.nodes[0], under=WATCH, files=(), **variables):
        words = [str(word) for word in [*shared.on(machine, **variables), sys.executable, *under, "main.py"]]
        files = {"main.py": script_of(program), **dict(files)}
        return python("-c", script_of(become), *words, files=files)

    return job


@pytest.fixture
def terminal(terminal, shared):
    terminal.prefix = shared.nodes[0].prefix
    return terminal


def reports(driver):
    return re.findall(r"^shoal: .*(?:\n  .*)*", driver.stderr, re.M)


def wait_until_gone(*pids):
    while any(map(psutil.pid_exists, pids)):
        time.sleep(0.02)


@pytest.mark.timeout(180)
def test_deaths_on_two_hosts_are_named_and_rays_own_endings_are_not(job, terminal):
    @job
    def driver():
        import ray

        ray.init(log_to_driver=False)

        def grade():
            print("parsing the answer", file=sys.stderr)
            ctypes.string_at(0)

        def kind(name):
            return type(name, (), {"run": lambda self, function: function()})

        deaths = {
            on("n1", kind("Alarm")): lambda: (signal.alarm(1), time.sleep(100)),
            on("n2", kind("Crash")): grade,
            on("n2", kind("Kill")): lambda: os.kill(os.getpid(), signal.SIGKILL),
            on("n1", kind("Exit")): lambda: os._exit(1),
        }
        killed, dropped, left = on("n2"), on("n1"), on("n2")
        ray.get([actor.run.remote(int) for actor in (killed, dropped, left)])
        killed.run.remote(lambda: time.sleep(100))
        ray.kill(killed)
        del dropped
        calls = [actor.run.remote(death) for actor, death in deaths.items()]
        for call in calls:
            fails(call)
        ray.get(calls[1])

    driver.finish(code=1)
    alarm, crash, exited, killed = sorted(reports(driver))
    assert re.match(
        r"shoal: Alarm\[0\] on n1 \(pid \d+\) was killed by SIGALRM during run\(\), call 1", alarm
    )
    assert re.match(r"shoal: Crash\[0\] on n2 .* by SIGSEGV during run", crash)
    assert re.search(r"last at  .*main.py:\d+ in grade, inside ctypes", crash)
    assert "stderr   parsing the answer\n" in crash
    assert re.match(r"shoal: Exit\[0\] on n1 .* exited with code 1 during run", exited)
    assert re.match(r"shoal: Kill\[0\] on n2 .* by SIGKILL during run", killed)
    assert "ActorDiedError" in driver.stderr

    report = terminal.json("doctor")
    assert (report["condition"], report["verdict"]["kind"]) == ("ended", "died")
    assert "ActorDiedError" in report["verdict"]["text"]
    assert [w["phase"] for w in report["workers"] if w["mesh"] == "Actor"] == ["stopped"] * 3
    assert "7, 4 dead" in terminal("ps")
    last = json.loads(Path(find_run(None).folder, "state.json").read_text())
    state_schema.check(last, state_schema.unwritten_by_watch)


def test_a_skipped_all_reduce_is_traced_to_its_rank_and_stop_spares_a_shared_ray(job, terminal, shared):
    @job
    def driver():
        import ray

        ray.init()

        class Trainer:
            def join(self, rank):
                import torch.distributed as dist

                os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
                dist.init_process_group("gloo", "tcp://10.77.0.1:29511", rank=rank, world_size=3)

            def step(self, rows):
                import torch

                if rows:
                    torch.distributed.all_reduce(torch.ones(1))

        ranks = [on(host, Trainer) for host in ("n1", "n2", "n2")]
        ray.get([trainer.join.remote(rank) for rank, trainer in enumerate(ranks)])
        ray.get([trainer.step.remote(1) for trainer in ranks])
        calls = [trainer.step.remote(rank != 1) for rank, trainer in enumerate(ranks)]
        say("hanging")
        ray.get(calls)

    driver.expect("hanging")
    wanted = "Trainer[1] finished step(), call 2, and skipped the all_reduce() that Trainer[0,2] wait in at "
    terminal.until(lambda report: report["verdict"]["text"].startswith(wanted), "doctor")
    # A rank that has only just arrived still computes, and so is a group of its own.
    while "\n  Trainer[0,2]: " not in (report := terminal("doctor")):
        pass
    assert re.search(r"^> Trainer\[1\] \(pid \d+ on n2\): idle", report, re.M)
    assert re.search(r"^  Trainer\[0,2\]: running step\(\), call 2.*\n.*in step: torch.dist", report, re.M)
    assert "in <module>: ray.get(calls)" in report

    for question in "status", "examine":
        places = state_schema.check(find_run(None)._ask(question), state_schema.unwritten_by_watch, question)
    assert places == {"", "driver", "workers", "calls", "threads"}

    status = terminal("status")
    assert re.search(r"^Trainer\[2\] +n2 +\d+ +running", status, re.M)
    assert re.search(r"^Threads on n2: \d+ in 2 workers", status, re.M)
    assert "RAY_worker_num_grpc_internal_threads" in status
    [listed] = terminal.json("ps")
    assert (listed["condition"], listed["workers"], listed["command"][1:]) == ("running", 3, ["main.py"])

    secret = json.loads(Path(listed["folder"], "network.json").read_text())[0].encode()
    workers = [worker["pid"] for worker in terminal.json("status")["workers"]]
    for pid in (driver.process.pid, *workers, *(psutil.Process(pid).ppid() for pid in workers)):
        assert not any(secret in Path(f"/proc/{pid}/{file}").read_bytes() for file in ("cmdline", "environ"))

    terminal("stop", listed["run"])
    assert driver.process.poll() is not None
    wait_until_gone(*workers)
    assert reports(driver) == []
    assert "was stopped by `shoal stop`" in terminal("status")
    for node in shared.nodes:
        assert any(
            p.info["name"] == "raylet" and p.pid in node.processes() for p in psutil.process_iter(["name"])
        )


def test_the_jobs_own_environment_and_signals_are_kept(job, terminal):
    def program():
        import ray
        import sitecustomize

        assert sitecustomize.IS_THE_JOBS

        def hook():
            os.environ["HOOKED"] = "hook"

        ray.init(
            runtime_env={
                "env_vars": {"OWN": "variable"},
                "py_executable": f"env WRAPPED=job {sys.executable}",
                "worker_process_setup_hook": hook,
            }
        )

        def facts():
            return is_watched(), *map(os.environ.get, ["OWN", "HOOKED", "WRAPPED"])

        def surroundings():
            masks = re.findall(r"(?m)^Sig(?:Blk|Ign).*", Path("/proc/self/status").read_text())
            return os.getpgrp() == os.getpid(), masks, sys.executable, sys.argv[0], sys.path

        class Server:
            async def serve(self):
                await asyncio.sleep(1000)

        plain, server = on("n1"), on("n2", Server)
        special = on("n2", runtime_env={"py_executable": f"env WRAPPED=actor {sys.executable}"})
        assert get(plain, facts) == (True, "variable", "hook", "job")
        assert get(special, facts) == (True, "variable", "hook", "actor")
        # This passes for a command that has its parent already, and so gets none.
        stock = on("n1", runtime_env={"py_executable": f"env A=shoal.integrations.watch {sys.executable}"})
        assert not get(stock, is_watched)
        seen = [get(actor, surroundings) for actor in (plain, stock)]
        assert seen[0] == seen[1], seen
        error = raised(ZeroDivisionError, get, plain, lambda: 1 / 0)
        assert "_apps/watch" not in str(error)

        _serving = server.serve.remote()
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        say(os.getpid())
        time.sleep(1000)

    driver = job(program, files={"sitecustomize.py": "IS_THE_JOBS = True"}, PYTHONPATH=".")
    driver.expect(str(driver.process.pid))
    terminal.until(
        lambda report: re.match(r"Server.*main.py:\d+ in serve", report["verdict"]["text"]), "doctor"
    )
    driver.process.send_signal(signal.SIGUSR1)
    driver.finish(code=7)
    assert reports(driver) == []


def test_one_line_of_runtime_environment_is_enough(job, terminal, shared, monkeypatch):
    monkeypatch.setenv("SHOAL_RUNS_DIR", str(shared.home / "runs-n1"))

    def program():
        import ray

        ray.init(runtime_env={"py_executable": f"{sys.executable} -m shoal.integrations.watch"})
        first = on("n1")
        get(first, int)
        fails(on("n2").run.remote(lambda: os._exit(3)))
        say("ready")
        time.sleep(1000)

    driver = job(program, under=())
    driver.expect("ready")
    driver.wait_for_stderr("exited with code 3 during run(), call 1.")
    status = terminal.until(lambda status: "dead" in [w["phase"] for w in status["workers"]], "status")
    assert [(w["host"], w["phase"]) for w in status["workers"]] == [("n1", "idle"), ("n2", "dead")]
    terminal("stop", status["run"], "--force")
    assert driver.process.wait() == -signal.SIGKILL


def test_stop_ends_the_ray_that_the_job_started(job, terminal, shared):
    terminal.prefix = shared.login.prefix

    def program():
        import ray

        ray.init(
            address="local",
            num_cpus=1,
            include_dashboard=False,
            object_store_memory=80 * 2**20,
            _node_ip_address="10.77.0.200",
            _system_config={"enable_worker_prestart": False},
        )
        subprocess.run("setsid sleep 1000 > /dev/null 2>&1 &", shell=True)
        actor = ray.remote(num_cpus=0)(Actor).remote()
        assert get(actor, is_watched)
        say("ready")
        time.sleep(1000)

    driver = job(program, machine=shared.login, RAY_ADDRESS=None)
    driver.expect("ready")
    with subprocess.Popen([*shared.login.prefix, "cat"], stdin=subprocess.PIPE) as stranger:
        terminal("stop", terminal.json("status")["run"])
        while set(shared.login.processes()) - {stranger.pid}:  # the hub closes its socket as it exits
            time.sleep(0.02)
        assert stranger.poll() is None
    assert reports(driver) == []


def test_stop_leaves_a_run_of_shoals_its_own_grace(python, tmp_path, monkeypatch):
    monkeypatch.setattr(timeouts, "WATCH_GRACE", 0.1)
    monkeypatch.setattr(timeouts, "WATCH_LEFTOVERS", 0.5)
    words = ["sh", "-c", '"$@"; true', "sh", *command(checkpoint_at_sigterm, 1.5, {})]
    driver = python("-c", script_of(become), *words)
    driver.expect('shown "training"')
    stop = stopping.Stop([driver.process.pid], str(tmp_path))
    stop.begin()
    while not stop.advance():
        time.sleep(0.02)
    assert "saved" in driver.finish(-signal.SIGTERM)


def test_an_unfit_ray_gets_one_error(job, runs):
    def program():
        import ray

        del ray.runtime_env.RuntimeEnv.py_executable
        ray.init()

    driver = job(program)
    driver.finish(code=1)
    driver.wait_until_nothing_is_left()
    assert "Traceback" not in driver.stderr
    assert driver.stderr.count("shoal watch: Shoal's adapter does not fit the Ray that is installed") == 1
    assert "it has no ray.runtime_env:RuntimeEnv.py_executable" in driver.stderr


def test_a_command_without_ray_keeps_its_status_and_is_told(terminal):
    assert "nothing was watched" in terminal("watch", "--", "sh", "-c", "exit 5", code=5)
    assert "give a command" in terminal("watch", code=2)
    assert "no program 'no-such-program'" in terminal("watch", "--", "no-such-program", code=2)


@pytest.mark.slow
def test_reaping_cancelling_and_forced_kills_are_no_faults(job, terminal):
    @job
    def driver():
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        ray.init()

        def until_gone(pid):
            while os.path.exists(f"/proc/{pid}"):
                time.sleep(0.02)

        # More than the node has CPUs, so that Ray reaps the spare ones.
        @ray.remote(num_cpus=0, resources={"n2": 0.01})
        def meet(count):
            open(f"{folder}/met-{os.getpid()}", "w").close()
            while sum(name.startswith("met-") for name in os.listdir(folder)) < count:
                time.sleep(0.02)
            return os.getpid()

        folder = os.getcwd()
        pids = ray.get([meet.remote(5) for _ in range(5)])
        while all(os.path.exists(f"/proc/{pid}") for pid in pids):
            time.sleep(0.02)

        endless = meet.remote(100)
        ray.wait([endless], timeout=1)
        ray.cancel(endless, force=True)
        fails(endless)

        group = ray.util.placement_group([{"CPU": 1}])
        stuck = (
            ray.remote(Actor)
            .options(num_cpus=0, scheduling_strategy=PlacementGroupSchedulingStrategy(group))
            .remote()
        )
        pid = get(stuck, os.getpid)
        os.kill(pid, signal.SIGSTOP)
        ray.util.remove_placement_group(group)
        until_gone(pid)

        fails(on("n1").run.remote(ray.actor.exit_actor))

    driver.finish()
    assert reports(driver) == []
    assert terminal.json("doctor")["verdict"]["kind"] == "ended"


@pytest.mark.slow
def test_restarts_wrappers_sigterm_and_a_held_gil(job, terminal):
    @job
    def driver():
        import ray

        ray.init()
        again = on("n2", max_restarts=1, max_task_retries=0)
        pid = get(again, os.getpid)
        os.kill(pid, signal.SIGTERM)
        while os.path.exists(f"/proc/{pid}"):
            time.sleep(0.02)
        while True:
            try:
                if get(again, os.getpid) != pid:
                    break
            except ray.exceptions.RayError:
                time.sleep(0.1)

        wrapped = on("n1", runtime_env={"py_executable": f"sh -c '{sys.executable} \"$@\"; exit $?' sh"})
        fails(wrapped.run.remote(lambda: os.kill(os.getpid(), signal.SIGALRM)))
        _call = again.run.remote(lambda: sum(range(10**15)))
        say("ready")
        sys.stdin.read()

    driver.expect("ready")
    assert "Verdict: Actor[0] is holding the GIL" in terminal.verdict("gil")
    driver.finish()
    first, second = reports(driver)
    assert re.match(r"shoal: Actor\[0\] on n2 .* was ended by SIGTERM", first)
    assert re.match(r"shoal: Actor\[1\] on n1 .* was killed by SIGALRM", second)
