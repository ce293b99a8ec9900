"""Where the time went. A sleep is a lower bound on any machine, so no test here is timed from above."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest
from prelude import Actor, error_of, forever, spawn, touch, wait_for

import shoal
from shoal._observe.monitor.health import HealthMonitor
from shoal._observe.records.runs import find_run
from shoal._observe.records.timeline import bars_of
from shoal._observe.records.usage import usage_of


def methods_in(summary):
    return {(method["mesh"], method["kind"], method["name"]): method for method in summary["methods"]}


def look_until(condition):
    monitor = HealthMonitor(find_run(None))
    while not condition(seen := monitor.look()):
        time.sleep(0.05)
    return seen


def test_time_is_split_into_queued_moving_and_running(check, terminal):
    @check
    def program(cluster):
        def slowly(value):
            time.sleep(0.2)
            return value

        class Heavy:
            def __reduce__(self):
                return slowly, (slowly(1),)

        class Worker:
            def nap(self):
                time.sleep(0.3)

            def behind(self):
                pass

            def echo(self, value):
                return Heavy()

            def fail(self):
                raise ValueError

        mesh = cluster.spawn(Worker)()
        mesh.ready()
        gate = spawn(name="gate")
        opened = gate.one(Actor.run)(wait_for, "go")
        mesh.one(Worker.echo)(shoal.after(opened))
        mesh.one(Worker.nap)()
        behind = mesh.one(Worker.behind)()
        touch("go")
        behind.result()
        mesh.one(Worker.echo)(Heavy()).result()
        assert error_of(mesh.one(Worker.fail)())

    methods = methods_in(terminal.json("summary"))
    nap, behind, echo, fail = (methods["worker", "call", name] for name in ("nap", "behind", "echo", "fail"))
    assert nap["running"] == pytest.approx(nap["longest"], abs=1e-5)
    assert nap["running"] >= 0.3
    assert behind["queued"] >= nap["running"]
    assert (nap["moving"], behind["moving"]) == (0, 0)
    assert echo["moving"] >= 0.6 > echo["running"]
    assert methods["", "send", "echo"]["moving"] >= 0.2
    assert [(method["calls"], method["raised"]) for method in (echo, fail)] == [(2, 0), (1, 1)]


def test_totals_are_exact_when_the_timeline_cannot_keep_every_call(check, terminal):
    @check
    def program():
        call = spawn(2).all("__sizeof__")
        for _ in range(100):
            [call() for _ in range(1000)][-1].result()

    assert methods_in(terminal.json("summary"))["actor", "call", "__sizeof__"]["calls"] == 200_000
    run = find_run(None)
    state = run.status()
    bars = bars_of(run, state, state.latest[0])
    assert {bar.outcome for bar in bars} == {"returned"}
    assert sum(bar.id if bar.kind == "gap" else 1 for bar in bars) == 100_001


def test_overlapping_calls_a_guest_and_a_paused_stream_are_not_counted_twice(check, terminal):
    @check
    def program(cluster):
        class Talker:
            async def wait(self):
                await asyncio.sleep(0.5)

            def talk(self):
                yield from range(100)

        talker = cluster.spawn(Talker)()
        guest = cluster.spawn(Actor, name="guest", inside=talker)()
        [talker.one(Talker.wait)() for _ in range(50)][-1].result()
        guest.one(Actor.run)(time.sleep, 0.5).result()
        stream = iter(talker.stream(Talker.talk)())
        next(stream)
        time.sleep(1)
        assert len(list(stream)) == 99

    summary = terminal.json("summary")
    methods, roles = methods_in(summary), {role["name"]: role for role in summary["roles"]}
    assert methods["talker", "call", "wait"]["running"] >= 25
    assert methods["guest", "call", "run"]["running"] >= 0.5
    assert methods["talker", "stream", "talk"]["calls"] == 1
    assert methods["talker", "stream", "talk"]["running"] < 1
    assert roles["guest"]["inside"] == "talker"
    least = 0.5 / summary["seconds"]
    assert min(roles["talker"]["busy"], roles["guest"]["busy"]) >= least
    assert roles["talker"]["busy"] + roles["guest"]["busy"] < 1 - least
    assert 2 * least <= roles[""]["busy"] < 1 - least


def test_the_summary_names_the_straggler_and_keeps_names_as_text(drive, terminal):
    def program():
        def step():
            with shoal.span("\x1b]0;title\x07load\nfake \udcff\u202e"):
                time.sleep(1 if shoal.context().rank == 2 else 0.01)

        spawn(4, name="trainer").all(Actor.run)(step).result()

    driver = drive(program, summary=True)
    driver.finish()
    assert driver.stderr == "shoal: " + terminal("summary")
    rows = [line for line in driver.stderr.splitlines() if "rank 2: " in line]
    assert [row.split()[1] for row in rows] == ["run()", "span"]
    assert "fake" in rows[1]
    assert not set(driver.stderr) & set("\x1b\x07\u202e")


def test_spans_nest_in_threads_and_tasks_and_are_harmless_outside_a_run(check, runs, quiet_forks):
    @check
    def program(cluster):
        class Worker:
            async def serve(self, name):
                with shoal.span(name):
                    await asyncio.sleep(0.01)
                    with shoal.span(name + " inside"):
                        await asyncio.sleep(0.01)

            def fail(self):
                def in_thread():
                    with shoal.span("thread"):
                        pass

                (thread := threading.Thread(target=in_thread)).start()
                thread.join()
                with shoal.span("forks"):
                    if not (child := os.fork()):
                        with shoal.span("child"):
                            os._exit(0)
                assert os.waitpid(child, 0)[1] == 0
                with shoal.span("fails"):
                    raise KeyError

        mesh = cluster.spawn(Worker)()
        for future in [mesh.one(Worker.serve)(name) for name in "ab"]:
            future.result()
        assert isinstance(error_of(mesh.one(Worker.fail)()), KeyError)
        with shoal.span("outlasts the run"):
            cluster.stop()
        with shoal.span("after it"):
            pass

    run = find_run(None)
    state = run.status()
    bars = bars_of(run, state, state.latest[0])
    names = {bar.id: bar.name for bar in bars}
    spans = {bar.name: (names.get(bar.parent), bar.outcome) for bar in bars if bar.kind == "span"}
    assert spans == {
        **dict.fromkeys("ab", ("serve", "returned")),
        "a inside": ("a", "returned"),
        "b inside": ("b", "returned"),
        "thread": (None, "returned"),
        "forks": ("fail", "returned"),
        "fails": ("fail", "raised"),
    }
    last = bars_of(run, state, state.driver)[-1]
    assert (last.name, last.outcome) == ("outlasts the run", "cut off")


def test_a_window_has_the_calls_that_overlap_it_even_one_that_began_before(drive, runs):
    @drive
    def driver():
        def hang():
            with shoal.span("epoch"):
                for _ in range(10_000):
                    with shoal.span("batch"):
                        pass
                forever("in")

        mesh = spawn()
        for _ in range(20):
            mesh.one(Actor.run)(time.sleep, 0.01).result()
        print("sent", flush=True)
        input()
        mesh.one(Actor.run)(hang).result()

    driver.expect("sent")
    look_until(bool)  # which drains the ring
    driver.send()
    driver.expect("in")
    seen = look_until(lambda seen: min(total["since_last"] for total in seen.state.latest[0].totals) > 0.2)
    run, state, worker = seen.run, seen.state, seen.state.latest[0]
    every = [bar for bar in bars_of(run, state, worker) if bar.kind == "call"]
    assert [bar.outcome for bar in every] == ["returned"] * 20 + ["open"]
    assert bars_of(run, state, worker, every[4].end - 0.001, every[9].start + 0.001) == every[4:10]
    for process, kind in (worker, "call"), (state.driver, "wait"):
        bar, *inside = bars_of(run, state, process, run.age(state) - 0.1)
        assert [span.name for span in inside] == ["epoch"] * (process is worker)
        assert (bar.kind, bar.name, bar.outcome, bar.id) == (kind, "run", "open", every[-1].id)


def test_a_healthy_run_of_uneven_work_has_no_findings(drive, runs):
    @drive
    def driver(cluster):
        class Server:
            async def serve(self):
                await asyncio.Event().wait()

            async def answer(self):
                pass

            def talk(self):
                with shoal.span("talking"):
                    while True:
                        yield time.sleep(0.01)

            def other(self):
                with shoal.span("other"):
                    pass

        def spin():
            while True:
                pass

        earlier = spawn(2, name="again")
        earlier[0].one(Actor.run)(time.sleep, 1).result()
        earlier.stop()
        for mesh in spawn(name="again"), (trainer := spawn(name="trainer")):
            mesh.one(Actor.run)(int).result()
        env, server = spawn(name="env"), cluster.spawn(Server)()
        guest = cluster.spawn(Actor, name="guest", inside=spawn(name="home"))()
        trainer.one(Actor.run)(spin), guest.one(Actor.run)(spin), server.one(Server.serve)()
        stream = iter(server.stream(Server.talk)())
        next(stream)
        print("going", flush=True)
        while True:
            env.one(Actor.run)(time.sleep, 0.1).result()
            list(shoal.as_completed([server.one(Server.answer)(), server.one(Server.other)()]))

    driver.expect("going")
    seen = look_until(lambda seen: sum(worker.call_seconds > 11 for worker in seen.state.latest) == 3)
    assert seen.findings == [], driver.stderr
    busy = {role.name: role.busy for role in seen.roles}
    assert busy["guest"] > 0.5 > busy["home"]
    (server,) = (worker for worker in seen.state.latest if worker.mesh == "server")
    bars = bars_of(seen.run, seen.state, server)
    calls = {bar.id for bar in bars if (bar.kind, bar.name) == ("call", "other")}
    assert next(bar.parent for bar in bars if (bar.kind, bar.name) == ("span", "other")) in calls
    assert ("wait", "") in {(bar.kind, bar.name) for bar in bars_of(seen.run, seen.state, seen.state.driver)}


def test_a_span_that_is_misused_says_how_to_use_it(runs):
    with pytest.raises(TypeError, match="no decorator"):
        shoal.span("load")(print)
    with shoal.start(), (once := shoal.span("load")), pytest.raises(RuntimeError, match="open already"), once:
        pass


def test_a_deadlock_is_found_without_a_signal_to_any_worker(drive, runs):
    @drive
    def driver():
        def ask(other):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN + 13])
            touch(shoal.context().mesh)
            wait_for(other)
            shoal.find(other).one(Actor.run)(int).result()

        meshes = spawn(name="a"), spawn(name="b")
        futures = [mesh.one(Actor.run)(ask, other) for mesh, other in zip(meshes, "ba", strict=True)]
        print("sent", flush=True)
        futures[0].result()

    driver.expect("sent")
    seen = look_until(lambda seen: seen.verdict.kind == "deadlock")
    assert [(finding.level, len(finding.workers)) for finding in seen.findings] == [("fault", 2)]
    for worker in seen.state.latest:
        with open(f"/proc/{worker.pid}/status") as status:
            assert "SigPnd:\t0000000000000000" in status.read()


def test_a_stall_report_lends_its_stacks_to_the_findings(drive, runs):
    def program():
        spawn(2)[1].one(Actor.run)(forever, "in").result()

    driver = drive(program, stall_after=1)
    driver.expect("in")
    seen = look_until(lambda seen: any(" in forever" in finding.text for finding in seen.findings))
    assert [(finding.kind, finding.workers) for finding in seen.findings] == [
        ("stall", [seen.state.latest[1].id])
    ]


def test_use_of_cpus_memory_threads_and_gpus(drive, terminal, tmp_path, monkeypatch):
    source = """
        #include <cstdio>
        extern "C" {
        int nvmlInit_v2() { return 0; }
        int nvmlDeviceGetCount_v2(unsigned* count) { *count = 2; return 0; }
        int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* out) { *out = index; return index == 0; }
        int nvmlDeviceGetName(long, char* text, unsigned size) { return snprintf(text, size, "Fake") < 0; }
        int nvmlDeviceGetUtilizationRates(long, unsigned* out) { out[0] = 75; out[1] = 5; return 0; }
        int nvmlDeviceGetMemoryInfo(long, long* out) { out[0] = 80; out[1] = 50; out[2] = 30; return 0; }
        }
    """
    compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))

    @drive
    def driver():
        def hog():
            _held = b"x" * 2**28
            for _ in range(10):
                threading.Thread(target=forever, daemon=True).start()
            print("ready")
            while True:
                pass

        spawn(name="idle")
        spawn(name="hog").one(Actor.run)(hog).result()

    driver.expect("ready")
    seen = look_until(lambda seen: seen.state.latest[0].seconds > 0)
    since = seen.run.age(seen.state) + 2.1
    look_until(lambda seen: (latest := usage_of(seen.run, 1)) and latest[0].time > since and latest[0].gpus)
    *_, sample = usage_of(seen.run)
    hog, idle = sample.meshes["hog"], sample.meshes["idle"]
    assert hog.cores > 0.02 > idle.cores
    assert hog.resident_bytes > 2**28 > idle.resident_bytes
    assert hog.threads == idle.threads + 10
    assert sample.gpus == [(1, "Fake", 0.75, 30, 80)]
    assert 'shoal_gpu_busy_ratio{gpu="1"' in terminal("metrics")


def test_records_open_wherever_they_were_cut(drive, terminal, runs):
    @drive
    def driver():
        mesh = spawn(2)
        mesh.all(Actor.run)(time.sleep, 0.01).result()
        mesh.all(Actor.run)(forever, "in").result()

    driver.expect("in", "in")
    run = find_run(None)
    (folder,) = runs.iterdir()
    look_until(lambda _: usage_of(run) and (folder / "state.json").read_text().count('"open_calls":1') == 2)
    saved = folder / "state.json"
    look_until(lambda _: json.loads(saved.read_text())["workers"][0]["call_seconds"] > 4)
    for sent in signal.SIGSTOP, signal.SIGKILL:
        for process in driver.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(sent)
    driver.wait_until_nothing_is_left()

    state = run.status()
    assert state.condition == "lost"
    worker = state.latest[0]
    calls = [bar.outcome for bar in bars_of(run, state, worker) if bar.kind == "call"]
    assert calls == ["returned", "cut off"]
    assert worker.busy_seconds > 4
    for file in folder / f"worker-{worker.id}.events", folder / "host-0.usage":
        whole = file.read_bytes()
        for size in range(len(whole) + 1):
            for tail in b"", bytes(200), b"\xff" * 200:
                file.write_bytes(whole[:size] + tail * (size >= 16))
                assert any(bar.outcome == "cut off" for bar in bars_of(run, state, worker))
                if file.suffix == ".usage":
                    assert len(usage_of(run)) == max(0, whole[:size].count(b"\n") - 1)
    assert json.loads(terminal("trace", "-o", "-"))["traceEvents"]
    assert "run()" in terminal("summary", "--all")


def test_a_record_of_another_format_is_refused_by_name(check, terminal, runs):
    @check
    def program():
        spawn().ready()

    (file,) = runs.glob("*/driver.events")
    file.write_bytes(b"SHOALREC\x09" + file.read_bytes()[9:])
    output = runs / "trace.json"
    output.write_text("earlier")
    assert "driver.events has format 9" in terminal("trace", "-o", str(output), code=2)
    assert [path.read_text() for path in runs.glob("trace*")] == ["earlier"]
