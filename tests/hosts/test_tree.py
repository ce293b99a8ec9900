"""Hosts that reach the driver by way of other hosts. With a fan-out of 1, three hosts make a chain."""

import itertools
import os
import signal
import threading
import time
import zlib

import numpy as np
import plain_engine
import psutil
import pytest
from prelude import Actor, cluster, raised, spawn, start, step
from scripting import script_of
from testbed import Testbed, need

import shoal
from shoal._net import handshake


@pytest.fixture
def six():
    need("nft")
    with Testbed(6) as bed:
        yield bed


def hosts_below(number):
    """By name, each after its parent."""
    tree = cluster._controller.engine.registry._tree
    return [tree[one].name for one in tree._driver.subtree_of(number)[1:]]


def node_named(bed, name):
    return next(node for node in bed.nodes if node.name == name)


def signal_all(node, number):
    for pid in node.processes():
        os.kill(pid, number)


def kill_at_once(*nodes):
    for node in nodes:
        signal_all(node, signal.SIGSTOP)
    for node in nodes:
        node.kill_all()


class Recorder(Actor):
    def __init__(self):
        self.seen = []

    def note(self, caller, number, padding=b""):
        self.seen.append((caller, number))
        return len(self.seen)

    def call(self, mesh, caller, count):
        return [mesh.all("note")(caller, number).result() for number in range(count)]

    def history(self):
        return self.seen


def test_calls_of_every_kind_pass_through_a_tree(six, across):
    def program():
        mesh = spawn(18, hosts=6, actor=Recorder)
        assert mesh.all("run")(int).result() == [0] * 18
        pids = mesh.all("run")(os.getpid).result()

        assert pids == [one.pid for one in mesh.status()]
        assert len({one.raddr.ip for one in psutil.Process().net_connections() if one.raddr}) == 2
        assert mesh[[16, 3, 4, 9]].all("run")(os.getpid).result() == [pids[rank] for rank in (16, 3, 4, 9)]
        assert mesh.all("run")(abs, shoal.each(range(0, -18, -1))).result() == list(range(18))
        assert mesh.all("run")(len, bytes(10**6)).result() == [10**6] * 18
        large = mesh.all("run")(lambda size: bytes([size % 7]) * size, shoal.each([9, 10**5] * 9))
        assert large.result() == [b"\2" * 9, b"\5" * 10**5] * 9
        assert mesh.all("run")(len, shoal.after(large)).result() == [18] * 18
        for size in 5, 10**5:  # inputs that follow their call
            unfinished = mesh.all("run")(lambda size: time.sleep(0.05) or bytes(size), size)
            assert (
                mesh.all("run")(lambda got: sum(map(len, got)), shoal.after(unfinished)).result()
                == [18 * size] * 18
            )
        raised(ZeroDivisionError, mesh.all("run")(divmod, 1, shoal.each([1] * 17 + [0])).result)
        step("done")

    driver = across(six, program, fanout=2)
    driver.expect("done")
    driver.send()
    driver.finish()
    assert "did not answer" not in driver.stderr
    driver.wait_until_nothing_is_left()


def outlast_a_fault():
    """The hosts below the first go on with calls from two threads and a worker, and keep their results."""
    mesh = spawn(6, hosts=3, actor=Recorder).ready()
    top, *_ = chain = hosts_below(0)
    lower = mesh[[rank for rank, one in enumerate(mesh.all("run")(os.uname).result()) if one.nodename != top]]
    caller = spawn(3, hosts=3, actor=Recorder, name="caller").ready()
    caller = caller[[one.nodename for one in caller.all("run")(os.uname).result()].index(chain[-1])]
    kept = lower.all("run")(bytes, 10**6)
    lower.all("run")(int).result()
    is_over, counts = threading.Event(), {}

    def keep_calling(name, padding):
        calls = []
        while not is_over.is_set():
            calls += [lower.all("note")(name, len(calls) + offset, padding) for offset in range(5)]
            assert len(set(calls[-5].result())) == 1  # every rank has had the same number before it
        counts[name] = len([call.result() for call in calls])

    threads = [threading.Thread(target=keep_calling, args=one) for one in (("a", b""), ("b", bytes(40000)))]
    for thread in threads:
        thread.start()
    from_a_worker = caller.one("call")(lower, "c", 300)
    step(" ".join(chain))
    from_a_worker.result()
    lower.all("run")(int).result()
    is_over.set()
    for thread in threads:
        thread.join()
    first, *others = lower.all("history")().result()
    assert others == [first] * 3
    for name, count in (counts | {"c": 300}).items():
        assert [number for who, number in first if who == name] == list(range(count))
    assert len(counts) == 2
    assert kept.result() == [bytes(10**6)] * 4
    step("survived")
    try:
        print(mesh.all("run")(int).result())
    except shoal.HostLost as error:
        print(str(error).splitlines()[0].partition(" on ")[2])


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (lambda bed, top: kill_at_once(top), "Shoal's process there has ended"),
        (lambda bed, top: top.drop(bed.login, *bed.nodes), "it has not answered for 3 s"),
    ],
    ids=["killed", "cut off"],
)
def test_a_host_in_the_middle_takes_only_its_own_ranks_along(bed, across, fault, why):
    driver = across(bed, outlast_a_fault, fanout=1, lost_after=3)
    top = node_named(bed, driver.read_line().split()[0])
    fault(bed, top)
    driver.send()
    driver.expect("survived")
    driver.send()
    assert driver.finish() == f"{top.name} was lost with its host: {why}.\n"
    assert driver.stderr.count("was lost") == 1


def test_hosts_move_away_from_a_frozen_parent_and_nobody_is_lost(bed, across):
    driver = across(bed, outlast_a_fault, fanout=1, lost_after=3)
    top = node_named(bed, driver.read_line().split()[0])
    signal_all(top, signal.SIGSTOP)
    driver.send()
    driver.expect("survived")
    signal_all(top, signal.SIGCONT)
    driver.send()
    assert driver.finish() == f"{[0] * 6}\n"


@pytest.mark.slow
def test_a_cut_between_a_host_and_its_parent_loses_neither(bed, across):
    driver = across(bed, outlast_a_fault, fanout=1, lost_after=8)
    top, middle, _ = (node_named(bed, name) for name in driver.read_line().split())
    top.drop(middle)
    driver.send()
    driver.expect("survived")
    time.sleep(8)
    driver.send()
    assert driver.finish() == f"{[0] * 6}\n"


def chain_of_three():
    mesh = spawn(3, hosts=3).ready()
    step(" ".join(hosts_below(0)))
    for rank in range(3):
        try:
            print(mesh[rank].one("run")(os.uname).result().nodename)
        except shoal.HostLost as error:
            print(str(error).splitlines()[0].rpartition(": ")[2])


def test_a_host_that_dies_with_its_parent_is_found_lost_too(bed, across):
    driver = across(bed, chain_of_three, fanout=1)
    top, middle, last = (node_named(bed, name) for name in driver.read_line().split())
    kill_at_once(top, middle)
    driver.send()
    ended = "Shoal's process there has ended."
    assert sorted(driver.finish().splitlines()) == [ended, ended, last.name]


def test_equal_results_that_travel_as_one_are_still_separate_objects(bed, across):
    def program():
        mesh = spawn(6, hosts=3)
        for value in {"losses": [0.5]}, ([],), {1, 2}:
            results = mesh.all("run")(lambda same: same, value).result()
            print(results == [value] * 6, len(set(map(id, results))))
        print(mesh.all("run")(lambda: ["a", "a", None, "a", 2.5, "b"][shoal.context().rank]).result())

    lines = across(bed, program, fanout=1).finish().splitlines()
    assert lines == ["True 6"] * 3 + ["['a', 'a', None, 'a', 2.5, 'b']"]


def test_hosts_that_cannot_reach_each_other_join_the_driver_itself(bed, across):
    def program():
        print(sorted(hosts_below(0)), [hosts_below(number) for number in (1, 2)])

    bed.nodes[0].drop(bed.nodes[1])
    assert across(bed, program, nodes=bed.nodes[:2], fanout=1).finish() == "['n1', 'n2'] [[], []]\n"


def test_the_end_of_the_driver_reaches_every_host(bed, across):
    driver = across(bed, chain_of_three, fanout=1)
    driver.read_line()
    driver.process.kill()
    driver.wait_until_nothing_is_left()


@pytest.mark.slow
def test_only_the_frozen_host_is_named_at_the_end_however_deep_it_is(bed, across):
    def program():
        spawn(3, hosts=3).ready()
        step(" ".join(hosts_below(0)))

    driver = across(bed, program, fanout=1, grace=1)
    last = node_named(bed, driver.read_line().split()[-1])
    signal_all(last, signal.SIGSTOP)
    driver.send()
    assert driver.process.wait() == 0
    assert f"shoal: {last.name} did not answer at the end" in driver.stderr
    signal_all(last, signal.SIGCONT)
    driver.wait_until_nothing_is_left()


@pytest.mark.slow
def test_a_large_argument_leaves_the_driver_once_for_each_child(six, across):
    def program():
        mesh = spawn(6, hosts=6).ready()
        data = np.random.default_rng(0).integers(0, 256, (6, 2**21), np.uint8)
        step("ready")
        assert mesh.all("run")(zlib.crc32, data).result() == [zlib.crc32(data)] * 6
        step("whole")
        assert mesh.all("run")(zlib.crc32, shoal.rows(data)).result() == list(map(zlib.crc32, data))
        step("rows")

    def mib_during(stage):
        """What the driver sends, and each host receives."""
        before = [machine.traffic() for machine in (six.login, *six.nodes)]
        driver.send()
        driver.expect(stage)
        moved = (np.array([machine.traffic() for machine in (six.login, *six.nodes)]) - before) // 2**20
        return moved[0, 1], sorted(moved[1:, 0])

    driver = across(six, program, fanout=2)
    driver.expect("ready")
    assert mib_during("whole") == (24, [12] * 6)
    assert mib_during("rows") == (12, [2, 2, 2, 2, 6, 6])
    driver.send()
    driver.finish()


@pytest.mark.parametrize(
    "fault",
    [kill_at_once, pytest.param(lambda node: signal_all(node, signal.SIGSTOP), marks=pytest.mark.slow)],
    ids=["killed", "frozen"],
)
def test_a_large_argument_arrives_though_a_host_fails_while_passing_it_on(bed, across, fault):
    def program():
        mesh = spawn(3, hosts=3).ready()
        top, *_ = chain = hosts_below(0)
        names = [one.nodename for one in mesh.all("run")(os.uname).result()]
        lower = mesh[[rank for rank, name in enumerate(names) if name != top]]
        data = np.random.default_rng(0).integers(0, 256, 2**24, np.uint8)
        step(" ".join(chain))
        assert lower.all("run")(zlib.crc32, data).result() == [zlib.crc32(data)] * 2
        step("arrived")

    driver = across(bed, program, fanout=1, lost_after=3)
    top, _, last = (node_named(bed, name) for name in driver.read_line().split())
    bed.login.throttle("20mbit")
    driver.send()
    while last.traffic()[0] < 2 * 2**20:
        time.sleep(0.005)
    fault(top)
    assert last.traffic()[0] < 2**24
    bed.login.hurry()
    driver.expect("arrived")
    top.kill_all()
    driver.send()
    driver.finish()


def test_hosts_that_a_crowded_listener_turns_away_call_again(bed, on_hosts):
    def program():
        hear, count = handshake._Handshake.hear, itertools.count()
        turned_away = []

        def hear_some(self, *args):
            if not self._heard and next(count) % 3 == 0:
                turned_away.append(self)
                raise ValueError
            return hear(self, *args)

        handshake._Handshake.hear = hear_some
        start(plain_engine.start, fanout=1)
        print(len(hosts_below(0)), len(turned_away) >= 3)

    assert on_hosts(bed, "main.py", files={"main.py": script_of(program)}).finish() == "3 True\n"
