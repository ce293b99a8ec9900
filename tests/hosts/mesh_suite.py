"""What a program can count on under every engine. Each engine's tests run this file, on two hosts or on one.

SHOAL_EXPECTED_ENGINE is what `shoal.start()` must choose by itself, or "plain" for the tests' own.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import shoal
from shoal._engines import choice

ENGINE = os.environ["SHOAL_EXPECTED_ENGINE"]
HOSTS = 1 if ENGINE == "local" else 2
MIB = 2**20


class Actor:
    def __init__(self):
        self.seen = []
        self.weights = {"w": torch.zeros(512, 1024)}

    def run(self, function, *args):
        return function(*args)

    def note(self, value):
        self.seen.append(value)
        return self.seen

    def double(self, batch):
        return {"x": batch["x"] * 2, "rank": [shoal.context().rank] * len(batch["x"])}

    def count(self, stop):
        yield from (np.full(MIB, item) for item in range(stop))

    async def ask(self, other, value):
        await asyncio.sleep(0)
        return await other.all("run")(lambda: value + shoal.context().rank)

    def fill(self, value):
        self.weights["w"].fill_(value)

    def state(self):
        return self.weights

    def extremes(self):
        return self.weights["w"].min().item(), self.weights["w"].max().item()


@pytest.fixture(scope="module")
def cluster(runs_folder):
    if ENGINE == "plain":
        from plain_engine import start
    else:
        assert choice.noticed() == ENGINE
        start = shoal.start
    with start() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def mesh(cluster):
    return cluster.spawn(Actor, {"dp": 2, "tp": 2}, name="grid", hosts=HOSTS, preload=["torch"])().ready()


@pytest.fixture(scope="module")
def other(cluster):
    return cluster.spawn(Actor, 2, name="other", hosts=HOSTS, preload=["torch"])().ready()


def everywhere(mesh, function, *args):
    return mesh.all("run")(function, *args).result()


def command(cluster, *arguments):
    words = [sys.executable, "-m", "shoal", arguments[0], cluster.name, *arguments[1:]]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def test_ranks_are_contiguous_by_host(mesh):
    hosts = everywhere(mesh, lambda: shoal.context().host)
    networks = everywhere(mesh, lambda: os.stat("/proc/self/ns/net").st_ino)
    assert len(set(hosts)) == len(set(networks)) == HOSTS
    assert hosts[0] == hosts[1]
    assert hosts[2] == hosts[3]
    assert [worker.host for worker in mesh.status()] == hosts
    each = 4 // HOSTS
    places = everywhere(mesh, lambda: (int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])))
    assert places == [(rank % each, each) for rank in range(4)]


def test_calls_keep_one_order(mesh):
    calls = [mesh[[[0, 1, 2, 3], [1, 2], [3, 0]][number % 3]].all("note")(number) for number in range(300)]
    seen = mesh.all("note")(-1).result()
    assert all(call.done() for call in calls)
    assert seen[0] == seen[3] == [*(number for number in range(300) if number % 3 != 1), -1]
    assert seen[1] == seen[2] == [*(number for number in range(300) if number % 3 != 2), -1]


def test_arguments_are_values(mesh):
    def spoil(array):
        total = array.sum()
        array[:] = 0
        return total

    array = np.arange(MIB)
    assert everywhere(mesh, spoil, array) == [array.sum()] * 4


def test_rows_go_from_mesh_to_mesh(mesh, other):
    rows = np.arange(2 * MIB).reshape(-1, 64)
    doubled = mesh.map("double", "dp")({"x": rows})
    again = other[::-1].map("double")(doubled).result()
    assert (again["x"] == rows * 4).all()
    assert again["rank"] == [1] * (len(rows) // 2) + [0] * (len(rows) // 2)
    assert everywhere(other, lambda batch: batch["x"].sum(), shoal.after(doubled)) == [rows.sum() * 2] * 2


def test_streams(other):
    assert [item[-1] for item in other[1].stream("count")(5)] == [0, 1, 2, 3, 4]


def test_workers_call_each_other(mesh, other):
    assert other.all("ask")(mesh, 10).result() == [[10, 11, 12, 13]] * 2
    assert everywhere(other, lambda: len(shoal.find("grid"))) == [4, 4]


def test_collectives_need_no_setting_up(mesh):
    def total():
        torch.distributed.init_process_group("gloo")
        value = torch.tensor(shoal.context().rank)
        torch.distributed.all_reduce(value)
        torch.distributed.destroy_process_group()
        return value.item()

    assert everywhere(mesh, total) == [6] * 4


def test_an_error_names_its_host(other):
    host = other.status()[1].host
    with pytest.raises(ZeroDivisionError) as caught:
        everywhere(other, lambda: 1 / (1 - shoal.context().rank))
    assert "other[1]" in caught.value.__notes__[0]
    assert host in caught.value.__notes__[0]


def test_weights_survive_a_death_and_a_restart(mesh, other):
    channel = shoal.weights.connect(mesh, Actor.state, other, Actor.state)
    mesh.all("fill")(3)
    channel.push().result()
    assert other.all("extremes")().result() == [(3, 3)] * 2
    with pytest.raises(shoal.WorkerDied, match=r"other\[1\].*SIGSEGV") as caught:
        everywhere(other[1], signal.raise_signal, signal.SIGSEGV)
    assert type(caught.value) is shoal.WorkerDied
    other.restart()
    assert other.all("extremes")().result() == [(3, 3)] * 2
    channel.close()


def test_logs_and_the_doctor_see_every_host(cluster, mesh, tmp_path):
    def dawdle(file):
        print("hello from", shoal.context().rank)
        while shoal.context().rank == 3 and not file.exists():
            time.sleep(0.01)

    call = mesh.all("run")(dawdle, tmp_path / "go")
    while (verdict := json.loads(command(cluster, "doctor", "--json"))["verdict"])["kind"] != "straggler":
        pass
    assert "grid[3]" in verdict["text"]
    assert "dawdle" in verdict["text"]
    while "hello from 3" not in command(cluster, "logs"):
        pass
    (tmp_path / "go").touch()
    call.result()


def test_a_pool_replaces_and_resizes_and_fills_a_queue(cluster):
    class Tool:
        def run(self, function, *args):
            return function(*args)

    tools, queue = cluster.spawn(Tool, 2, hosts=HOSTS)(), cluster.queue("ranks")
    pool = tools.pool()
    with pytest.raises(shoal.WorkerDied):
        pool.call("run")(os._exit, 1).result()
    for size in 4, 1, 3:
        pool.resize(size).result()
        while len(pool.all("run")(int).result()) < size:
            time.sleep(0.01)
        pool.all("run")(lambda: queue.put(bytes([shoal.context().rank]) * MIB).result())
        assert len({item[0] for item in queue.take(size).result()}) == size
    tools.stop()
