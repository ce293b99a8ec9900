"""The driver's work for a spawn or a restart, counted in lines of Python, on hosts that are only objects."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest

from shoal._cluster.launcher import RunSettings, WorkerLauncher
from shoal._engines.engine import Engine
from shoal._engines.hosts.gpus import gpus_of
from shoal._engines.hosts.host import Host, ThisHost, on_each
from shoal._engines.hosts.reach import pairs_to_try
from shoal._engines.hosts.topology import Topology
from shoal._engines.placement import claims
from shoal._engines.placement.role import role_of
from shoal._engines.placement.slots import GpuAllocator, GpuLease

GPUS = 4


class QuietHost(Host):
    def __init__(self, number):
        super().__init__(number, f"n{number}")
        self._answers = {
            ThisHost.facts: ThisHost(number, self.name, "", 0).facts(),
            ThisHost.reserve_port: 1,
            ThisHost.topology: Topology(),
            claims.held_by_others: {},
            claims.take: True,
        }

    def run(self, function, *args):
        return self._answers.get(function, "")

    def cpus(self):
        return 8

    def gpus(self):
        return gpus_of({"CUDA_VISIBLE_DEVICES": "a,b,c,d"})


def engine_of(count):
    hosts = [QuietHost(number) for number in range(1, count + 1)]
    engine = Engine(SimpleNamespace(own_host=None, folder=SimpleNamespace(run="run", name="run")))
    engine.hosts = hosts
    return engine


def lines_run_by(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def steps_on(count):
    engine, allocator, role = engine_of(count + 1), GpuAllocator(), role_of(count * GPUS, {"gpus": 1})
    slots = engine.grant("mesh", role, allocator).slots
    allocator.record(slots, GpuLease("old", range(len(slots)), lambda: True))
    launcher = WorkerLauncher(RunSettings("run", 0), "mesh", role, slots)
    return {
        "grant": lambda: engine.grant("mesh", role, allocator),
        "replace": lambda: engine.replace("mesh", role, slots, slots[0].host, allocator),
        "wait for GPUs": lambda: allocator.wait_for(slots, GpuLease("mesh", [], lambda: False)),
        "launches": lambda: launcher.launches(range(role.size), {}),
        "reach": lambda: pairs_to_try(engine.hosts),
    }


def test_four_times_the_hosts_take_four_times_the_work():
    small, large = steps_on(40), steps_on(160)
    growth = {name: lines_run_by(large[name]) / lines_run_by(small[name]) for name in small}
    assert {name: times for name, times in growth.items() if times > 4.5} == {}


def test_what_a_hosts_workers_have_in_common_is_sent_to_it_once(monkeypatch):
    monkeypatch.setitem(os.environ, "LONG", "x" * 1000)
    role = role_of(2 * GPUS, {"gpus": 1, "preload": ["json"]})
    slots = engine_of(2).grant("mesh", role, GpuAllocator()).slots
    launches = WorkerLauncher(RunSettings("run", 0), "mesh", role, slots).launches(range(role.size), {})
    assert [repr(launch).count("LONG=") for launch in launches] == [2, 0, 0, 0] * 2
    assert [launch[-1] for launch in launches] == [False, True, True, True] * 2


@pytest.mark.parametrize(("count", "each"), [(2, 1), (32, 31), (33, 3), (1280, 3)])
def test_each_host_tries_all_of_a_few_others_and_three_of_many(count, each):
    pairs = pairs_to_try(list(range(count)))
    assert {len(set(others) - {host}) for host, others in pairs.items()} == {each}
    assert {other for others in pairs.values() for other in others} == set(pairs) == set(range(count))
    assert pairs_to_try(list(pairs), pairs) == {}


def test_only_a_new_host_and_its_neighbours_try_again():
    hosts = [f"n{number}" for number in range(100)]
    reached = pairs_to_try(hosts)
    hosts[10] = "spare"
    assert pairs_to_try(hosts, reached) == {"n9": ["spare"], "spare": ["n9", "n11", "n60"], "n11": ["spare"]}


def test_many_hosts_share_some_threads():
    assert len(set(on_each(range(1000), lambda _: threading.current_thread()).values())) <= 128
