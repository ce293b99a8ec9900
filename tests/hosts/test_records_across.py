"""Records in a deep tree of hosts, where they stay on their hosts until they are asked for."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import pytest
from prelude import forever, raised, spawn, step
from test_tree import hosts_below, node_named

import shoal
from shoal._apps.dashboard.query import Query
from shoal._apps.dashboard.viewer import Viewer
from shoal._observe.records.figures import FIGURES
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
    next(one for one in map(psutil.Process, top.processes()) if one.name() == "shoal-agent").suspend()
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
        assert counts_in(terminal("logs"), host) == list(range(2 * CALLS))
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
    assert "out of luck" in terminal("logs", "--stderr")
    assert counts_in(terminal("logs"), name)[-20:] == list(range(CALLS - 20, CALLS))
    assert CALLS + 20 < calls_in_trace(terminal) < 2 * CALLS
