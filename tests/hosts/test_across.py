"""Calls, data and diagnosis between test hosts."""

import asyncio
import dataclasses
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from prelude import cluster, forever, spawn, wait_for
from testbed import Testbed, need

import shoal

MIB = 2**20
SUITE = [
    "-m",
    "pytest",
    "-x",
    "-p",
    "no:cacheprovider",
    "--basetemp=t",
    str(Path(__file__).with_name("mesh_suite.py")),
]


def test_the_mesh_suite_on_this_machine(python, monkeypatch):
    monkeypatch.setenv("SHOAL_EXPECTED_ENGINE", "local")
    run = python(*SUITE)
    output = run.process.stdout.read()
    assert run.process.wait() == 0, output


def test_the_mesh_suite_on_two_other_hosts(bed, on_hosts, monkeypatch):
    monkeypatch.setenv("SHOAL_EXPECTED_ENGINE", "plain")
    run = on_hosts(bed, *SUITE, nodes=bed.nodes[:2])
    output = run.process.stdout.read()
    assert run.process.wait() == 0, output
    assert all(node.traffic()[0] > 8 * MIB for node in bed.nodes[:2])


def received():
    line = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if "eth0:" in line)
    return int(line.partition(":")[2].split()[0])


def mib_received(meshes, work):
    """By the driver's host, and by that of each mesh's rank 0."""

    def look():
        return np.array([received(), *(mesh[0].all("run")(received).result()[0] for mesh in meshes)])

    before = look()
    work()
    return list((look() - before) // 2**20)


def check(driver):
    driver.finish()
    assert driver.stderr == ""


def test_bytes_reach_a_host_once_and_only_where_they_are_read(bed, across):
    def program():
        mesh = spawn(6, hosts="all")
        hosts, data = [mesh[0], mesh[2], mesh[4]], np.ones((24, 2**20), np.uint8)
        assert mib_received(hosts, lambda: mesh.all("run")(np.sum, data).result()) == [0, 24, 24, 24]
        assert mib_received(hosts, lambda: mesh.all("run")(np.sum, shoal.rows(data)).result()) == [0, 8, 8, 8]

        def feed(marker):
            made = mesh[0].one("run")(lambda: {"x": np.ones((24, 2**20), np.uint8), "cost": np.arange(24)})
            sums = mesh[2:].all("run")(lambda batch: batch["x"].sum(), marker(made)).result()
            assert sum(sums) in (24 * 2**20, 4 * 24 * 2**20)

        assert mib_received(hosts, lambda: feed(shoal.after)) == [0, 0, 24, 24]
        assert mib_received(hosts, lambda: feed(shoal.rows)) == [0, 0, 12, 12]
        assert sum(mib_received(hosts, lambda: feed(lambda made: shoal.rows(made, cost="cost")))) < 28

    check(across(bed, program))


def test_a_rank_fetches_only_its_own_items_of_a_take(bed, across):
    def program():
        @dataclasses.dataclass
        class Item:
            tokens: object
            cost: int

        def fill(queue, kind):
            for row in range(24):
                queue.put(kind(tokens=np.full(2**20, row, np.uint8), cost=1)).result()

        def total(items):
            return sum(int((item if type(item) is dict else vars(item))["tokens"].sum()) for item in items)

        mesh, queue = spawn(6, hosts="all"), cluster.queue("items")

        def feed(kind, **options):
            totals = mesh[2:].all("run")(total, shoal.rows(queue.take(24), **options))
            mesh[0].one("run")(fill, queue, kind).result()
            assert sum(totals.result()) == sum(range(24)) * 2**20

        hosts = [mesh[0], mesh[2], mesh[4]]
        assert mib_received(hosts, lambda: feed(dict)) == [0, 0, 12, 12]
        assert mib_received(hosts, lambda: feed(dict, cost="cost")) == [0, 0, 12, 12]
        assert mib_received(hosts, lambda: feed(Item, cost="cost")) == [0, 0, 12, 12]

        class Echo:
            def echo(self, value):
                return value

        # Results from every host: in frames, of one block, and of many.
        echoes = spawn(6, Echo, inside=mesh)
        for length in 10, 3000, 100_000:
            batch = np.arange(12 * length).reshape(12, length)
            made = echoes.map(Echo.echo)(batch)
            assert (echoes[1:5].map(Echo.echo)(made).result() == batch).all()
            assert (echoes[3].one(Echo.echo)(shoal.after(made)).result() == batch).all()

    check(across(bed, program))


def test_rows_from_another_host_are_exact_whatever_holds_them(bed, across):
    def program():
        class Summed:
            def __init__(self, array):
                self.total = array.sum()

            def __reduce__(self):
                return Summed, (np.full(2**17, self.total // 2**17),)

        @dataclasses.dataclass
        class Batch:
            x: object

        def make(seed):
            random = np.random.default_rng(seed)
            x = random.integers(1, 9, (10, 40_001))
            return [
                {"x": x, "tied": x, "cost": random.integers(1, 9, 10), "flipped": x[::-1]},
                {"x": x, "whole": [x] * 10, "own": [row + 1 for row in x]},
                {"x": x, "deep": [{"a": (row + 1,)} for row in x]},
                {"x": x, "summed": [Summed(np.ones(2**17, int))] * 10},
                Batch(x),
            ][seed % 5]

        def digest(value):
            if isinstance(value, np.ndarray):
                return hash(value.tobytes())
            value = list(value.values()) if isinstance(value, dict) else value
            if isinstance(value, list | tuple):
                return list(map(digest, value))
            return digest(vars(value)) if hasattr(value, "__dict__") else value

        maker, readers = spawn(1), spawn(6, hosts="all", env={"PYTHONHASHSEED": "0"})[2:]
        for seed in range(10):
            cut = {"cost": "cost"} if seed == 0 else {"uneven": "pad"} if seed > 4 else {}
            fetched = readers.all("run")(digest, shoal.rows(maker.one("run")(make, seed), **cut))
            sent = readers.all("run")(digest, shoal.rows(make(seed), **cut))
            assert fetched.result() == sent.result(), seed

    check(across(bed, program))


def test_a_large_value_holds_up_nothing_else(bed, across, terminal):
    for machine in bed.login, bed.nodes[0]:
        machine.throttle("8mbit")

    def program():
        mesh, size = spawn(2, hosts=1).ready(), 200 * 2**20  # minutes
        going = mesh[0].with_deadline(0.1).one("run")(len, bytes(size))
        assert [mesh[1].one("run")(abs, -n).result() for n in range(10)] == list(range(10))
        coming = mesh[1].one("run")(bytes, size)
        next(shoal.as_completed([coming]))
        try:
            coming.result(0.2)
        except shoal.WaitTimeout as error:
            print(error, flush=True)
        input()

        async def main():
            task = asyncio.ensure_future(coming)
            await asyncio.sleep(0.2)
            os._exit(task.done() or going.done())

        asyncio.run(main())

    driver = across(bed, program, nodes=bed.nodes[:1])
    driver.expect("no result after 0.2 s: it is still on its way from another host")
    assert "actor[0] is waiting for a value from another host" in terminal.verdict("fetching")
    driver.send()
    driver.finish()


def test_the_drivers_host_can_hold_workers_too(bed, across):
    def program():
        mesh = spawn(2, hosts=2)
        assert [worker.host for worker in mesh.ready().status()] == ["login", "n1"]
        for maker, reader in (0, 1), (1, 0):
            made = mesh[maker].one("run")(np.arange, 10**6)
            assert mesh[reader].one("run")(np.sum, shoal.after(made)).result() == 499999500000

    check(across(bed, program, nodes=bed.nodes[:1], with_driver=True))


def test_a_result_outlives_its_worker_and_is_freed_with_its_future(bed, across):
    def program():
        maker, other = spawn(name="maker"), spawn(name="other")
        for _ in range(20):  # four times what a process may hold
            assert len(maker.one("run")(np.ones, 2**20).result()) == 2**20
        made = maker.one("run")(np.arange, 10**6)
        while not made.done():
            time.sleep(0.01)
        maker.stop()
        assert other.one("run")(np.sum, shoal.after(made)).result() == made.result().sum() == 499999500000

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_SHARED_MEMORY_MIB", "40")
        check(across(bed, program, nodes=bed.nodes[:1]))


def test_a_result_that_is_read_after_the_run(bed, across):
    def program(cluster):
        with cluster:
            mesh = spawn()
            read, unread = (mesh.one("run")(bytes, 10**6) for _ in range(2))
            read.result()
            mesh.one("run")(int).result()
        assert len(read.result()) == 10**6
        try:
            unread.result()
        except shoal.Error as error:
            print(error)

    assert "left on another host" in across(bed, program, nodes=bed.nodes[:1]).finish()


def test_variables(bed, across, monkeypatch):
    for name in "http_proxy", "https_proxy", "ALL_PROXY":
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    monkeypatch.setenv("OWN", "login")
    monkeypatch.setenv("CHANGED", "login")

    def program():
        os.environ.update(TMPDIR_2="late", CHANGED="late", CUDA_VISIBLE_DEVICES="7")
        names = "OWN", "TMPDIR_2", "CHANGED", "CUDA_VISIBLE_DEVICES", "https_proxy", "GLOO_SOCKET_IFNAME"
        print(*spawn().one("run")(lambda: list(map(os.environ.get, names))).result())

    own = {"n1": {"OWN": "n1", "CHANGED": "n1", "CUDA_VISIBLE_DEVICES": "0,1"}}
    output = across(bed, program, nodes=bed.nodes[:1], variables=own).finish()
    assert output == "n1 late late 0,1 http://127.0.0.1:9 eth0\n"


def test_an_environment_is_built_on_the_host_that_uses_it(bed, across, tmp_path):
    def program():
        mesh = spawn(2, hosts=2, python=shoal.Environment())
        print(*mesh.all("run")(lambda: sys.prefix).result())

    stores = {name: {"SHOAL_ENVIRONMENTS_DIR": tmp_path / name} for name in ("n1", "n2")}
    prefixes = across(bed, program, nodes=bed.nodes[:2], variables=stores).finish().split()
    assert [Path(prefix).relative_to(tmp_path).parts[0] for prefix in prefixes] == ["n1", "n2"]


def test_status_attach_and_stop_from_another_terminal(bed, across, terminal):
    def program():
        def pause(answer):
            breakpoint()

        mesh = spawn(2, hosts=2)
        mesh[1].one("run")(pause, 42).result()
        mesh.all("run")(forever, "running").result()

    driver = across(bed, program, nodes=bed.nodes[:2], name="job")
    terminal.prefix = bed.login.prefix
    driver.wait_for_stderr("shoal attach")
    assert re.search(r"actor\[1\] +n2 +\d+ +running", terminal("status"))
    assert "42" in terminal("attach", typed="p answer\nc\n")
    driver.expect("running", "running")
    terminal("stop", "job")
    driver.finish(128 + signal.SIGTERM)
    driver.wait_until_nothing_is_left()
    assert "running" in terminal("logs", "--rank", "1")
    assert [worker["phase"] for worker in terminal.json("status")["workers"]] == ["stopped"] * 2


def test_a_stall_on_another_host_is_reported(bed, across):
    def program():
        spawn().one("run")(forever).result()

    driver = across(bed, program, nodes=bed.nodes[:1], stall_after=1)
    driver.wait_for_stderr("in forever")
    assert re.search(r"actor\[0\] \(pid \d+ on n1\): running run", driver.stderr)


def test_a_slow_start_is_told_once_for_all_hosts(bed, across):
    def program(cluster):
        class Slow:
            def __init__(self):
                if shoal.context().rank:
                    wait_for("go")

        cluster.spawn(Slow, 3, hosts=3)()
        input()

    driver = across(bed, program)
    driver.wait_for_stderr("[1-2] constructing; [0] ready")
    (driver.folder / "go").touch()
    driver.wait_for_stderr(": ready")
    driver.send()
    driver.finish()
    assert driver.raw_stderr.count(": ready") == 1


def test_a_killed_daemon_leaves_no_secret_behind(bed, across, tmp_path):
    def program(cluster):
        spawn().ready()
        cluster._controller.engine.daemons["n1"].kill()

    (folder := tmp_path / "n1").mkdir()
    driver = across(bed, program, nodes=bed.nodes[:1], variables={"n1": {"TMPDIR": folder}})
    driver.finish()
    driver.wait_until_nothing_is_left()
    assert list(folder.iterdir()) == []


def test_a_killed_driver_leaves_nothing(bed, across):
    def program():
        def leave_a_child():
            subprocess.Popen(["sleep", "1000"], start_new_session=True)
            forever("ready")

        spawn(3, hosts="all").all("run")(leave_a_child).result()

    driver = across(bed, program)
    driver.expect(*["ready"] * 3)
    driver.process.kill()
    driver.wait_until_nothing_is_left()


def test_256_workers_on_32_hosts(across):
    need()

    def program():
        for hosts in 4, 32:
            mesh = spawn(8 * hosts, hosts=hosts, name="many", preload=["cloudpickle"])
            places = mesh.all("run")(lambda: (shoal.context().host, os.environ["LOCAL_RANK"])).result()
            assert places == [(host, str(rank)) for host in names[:hosts] for rank in range(8)]
            mesh.stop()

    with Testbed(32) as bed:
        names = sorted(node.name for node in bed.nodes)
        driver = across(bed, program)
        driver.finish()
        driver.wait_until_nothing_is_left()
        assert all(node.traffic()[0] > 10_000 for node in bed.nodes)
