"""Records in a deep tree of hosts, where they stay on their hosts until they are asked for."""

import ctypes
import functools
import json
import os
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
from prelude import forever, raised, spawn, step
from test_tree import hosts_below, node_named

import shoal
from shoal._apps.dashboard.query import Query
from shoal._apps.dashboard.rank import Tails
from shoal._apps.dashboard.viewer import Viewer
from shoal._observe.records.figures import FIGURES
from shoal._observe.records.logs import Log
from shoal._observe.records.runs import find_run

CALLS = 300  # whose lines and events are many times a tail


def count_aloud(mesh, first):
    def say(number):
        print(f"{shoal.context().host} counts {number:040}", flush=True)
        shoal.log(number, **{shoal.context().host: number})

    for number in range(first, first + CALLS):
        mesh.all("run")(say, number).result()


def counts_in(text, host):
    return [int(line.split()[-1]) for line in text.splitlines() if f"{host} counts" in line]


def figures_of(run, host):
    lines = Path(FIGURES.path(run.folder)).read_text().splitlines()[1:]
    return [record["step"] for record in map(json.loads, lines) if host in record["figures"]]


def calls_in_trace(terminal):
    trace = json.loads(terminal("trace", "-o", "-"))["traceEvents"]
    return sum(record.get("name") == "run()" for record in trace)


def agent_on(node):
    return next(one for one in map(psutil.Process, node.processes()) if one.name() == "shoal-agent")


def lacking(host, terminal, *arguments):
    """The output of a command that must say that this host's records are incomplete."""
    command = terminal.start(*arguments)
    output, errors = command.communicate()
    assert command.returncode == 0
    assert f"the records from {host} are incomplete" in errors
    return output


def end_tcp_connection_of(process):
    pidfd_getfd, handle = 438, os.pidfd_open(process.pid)
    try:
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            if link.is_socket():
                if (copy := ctypes.CDLL(None).syscall(pidfd_getfd, handle, int(link.name), 0)) < 0:
                    pytest.skip("another process's socket cannot be had here")
                with socket.socket(fileno=copy) as connection:
                    if connection.family != socket.AF_UNIX:
                        return connection.shutdown(socket.SHUT_RDWR)
    finally:
        os.close(handle)
    raise AssertionError("it has none")


def count_twice():
    mesh = spawn(2, hosts=2)
    for turn in range(2):
        count_aloud(mesh, turn * CALLS)
        step(f"last is {hosts_below(0)[-1]}")


def last_host(bed, driver):
    while not (line := driver.read_line()).startswith("last is "):
        assert line, driver.stderr
    return node_named(bed, line.split()[-1])


def read_until(driver, word):
    while (line := driver.read_line()) != word:
        assert line, driver.stderr


def test_each_reader_gets_what_is_still_on_other_hosts(bed, across, terminal):
    def program():
        mesh = spawn(2, hosts=2)
        for turn in range(3):
            count_aloud(mesh, turn * CALLS)
            step("counted")

    driver = across(bed, program, nodes=bed.nodes[:2], fanout=1)
    read_until(driver, "counted")
    run = find_run(None)
    run.status()
    kept = [path.stat().st_size for path in Path(run.folder).glob("worker-*.events")]
    assert max(kept, default=0) < CALLS * 96 / 2
    for host in "n1", "n2":
        assert counts_in(terminal("logs"), host) == list(range(CALLS))
    assert calls_in_trace(terminal) == 2 * CALLS

    driver.send()
    read_until(driver, "counted")
    answer = Viewer(run).answer(Query(rank=2, rows=(2,)))
    assert counts_in("\n".join(text for *_, text in answer["rank"]["log"]), "n2") == [
        *range(CALLS, 2 * CALLS)
    ]
    bars = [bar for lane in answer["timeline"]["rows"][2]["lanes"] for bar in lane]
    assert sum(bar.get("count", 1) for bar in bars) >= 2 * CALLS

    driver.send()
    read_until(driver, "counted")
    driver.send()
    driver.finish()
    for host in "n1", "n2":
        assert counts_in(terminal("logs"), host) == figures_of(run, host) == list(range(3 * CALLS))
    assert calls_in_trace(terminal) == 6 * CALLS
    assert driver.stderr == ""


def test_followers_of_a_host_that_was_frozen_skip_and_repeat_nothing(bed, across, terminal):
    driver = across(bed, count_twice, nodes=bed.nodes[:2], fanout=1)
    last = last_host(bed, driver)
    run = find_run(None)
    [worker] = (one for one in run.status().latest if one.host == last.name)
    while not any(line.text.endswith(b"%d" % (CALLS - 1)) for line in Log(run.folder, worker).read()):
        time.sleep(0.02)
    agent_on(last).suspend()
    follower, tails = terminal.start("logs", "--follow"), Tails(run)
    assert f"the records from {last.name} are incomplete" in follower.stderr.readline()
    assert 0 < len(tails.of([worker])) < CALLS
    lacking(last.name, terminal, "trace", "-o", "-")

    agent_on(last).resume()
    while any(one.is_silent for one in run.status().latest):
        pass
    assert counts_in("\n".join(text for *_, text in tails.of([worker])), last.name) == list(range(CALLS))
    driver.send()
    last_host(bed, driver)
    driver.send()
    driver.finish()
    output, errors = follower.communicate()
    assert (counts_in(output, last.name), errors) == (list(range(2 * CALLS)), "")


@pytest.mark.slow
def test_an_agent_whose_own_connection_ends_gets_another(bed, across, terminal):
    driver = across(bed, count_twice, nodes=bed.nodes[:2], fanout=1)
    last = last_host(bed, driver)
    end_tcp_connection_of(agent_on(last))
    driver.send()
    last_host(bed, driver)
    driver.send()
    driver.finish()
    assert counts_in(terminal("logs"), last.name) == list(range(2 * CALLS))
    assert driver.stderr == ""


@pytest.mark.slow
def test_a_frozen_host_in_the_middle_is_named_and_its_loss_costs_the_others_nothing(bed, across, terminal):
    def program():
        mesh = spawn(3, hosts=3).ready()
        top = hosts_below(0)[0]
        below = mesh[[one.rank for one in mesh.status() if one.host != top]]
        step(top)
        count_aloud(below, 0)
        blocked = mesh.all("run")(lambda: shoal.context().host == top and forever())
        step("counted")
        raised(shoal.HostLost, blocked.result)
        count_aloud(below, CALLS)
        step("counted")

    driver = across(bed, program, fanout=1)
    top = node_named(bed, driver.read_line())
    below = [node.name for node in bed.nodes if node is not top]
    agent_on(top).suspend()
    driver.send()
    read_until(driver, "counted")
    table = terminal("status")
    assert f"{top.name} (silent)" in table
    assert all(f"{host} (behind {top.name})" in table for host in below)
    assert f"on {top.name}, where Shoal does not answer" in terminal.verdict("silent-host")

    top.kill_all()
    driver.send()
    read_until(driver, "counted")
    run = find_run(None)
    assert not any(worker.is_silent for worker in run.status().workers.values())
    for host in below:
        assert counts_in(terminal("logs", "--host", host), host) == list(range(2 * CALLS))
    driver.send()
    driver.finish()
    for host in below:
        assert figures_of(run, host) == list(range(2 * CALLS))


@pytest.mark.slow
def test_a_death_is_explained_after_its_host_has_gone_too(bed, across, terminal):
    def program():
        mesh = spawn(2, hosts=2)
        count_aloud(mesh, 0)
        last = hosts_below(0)[-1]
        [rank] = (one.rank for one in mesh.status() if one.host == last)
        dying = mesh[rank].one("run")(lambda: (print("out of luck", file=sys.stderr, flush=True), os.abort()))
        raised(shoal.WorkerDied, dying.result)
        print("died", flush=True)
        step(last)

    driver = across(bed, program, nodes=bed.nodes[:2], fanout=1)
    read_until(driver, "died")
    while " | " in (name := driver.read_line()):
        pass
    run = find_run(None)
    while not run.saved_state().lasting_deaths:  # which asks no host
        time.sleep(0.02)
    node_named(bed, name).kill_all()
    assert "killed by SIGABRT" in terminal("doctor")
    assert "out of luck" in lacking(name, terminal, "logs", "--stderr")
    assert counts_in(lacking(name, terminal, "logs"), name)[-20:] == list(range(CALLS - 20, CALLS))
    assert CALLS + 20 < calls_in_trace(functools.partial(lacking, name, terminal)) < 2 * CALLS
    run.stop(at_once=False)
    lacking(name, terminal, "logs")
