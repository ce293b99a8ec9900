"""`shoal trace` and `shoal metrics`."""

import asyncio
import gzip
import json
import os
import signal
import socket
import time
import urllib.parse
import urllib.request

import pytest
from prelude import Actor, error_of, spawn
from prometheus_client.parser import text_string_to_metric_families

import shoal

NAME = 'a "b"\\{c}\né'


def threads_in(trace):
    """Each one's slices as (depth, name), which fails unless they nest as Perfetto needs."""
    records = trace["traceEvents"]
    names = {record["tid"]: record["args"]["name"] for record in records if record["name"] == "thread_name"}
    threads = {name: [] for name in names.values()}
    ends = {tid: [] for tid in names}
    slices = (record for record in records if record["ph"] == "X")
    for record in sorted(slices, key=lambda record: (record["ts"], -record["dur"])):
        start, open_until = round(record["ts"] * 1000), ends[record["tid"]]
        end = start + round(record["dur"] * 1000)
        while open_until and open_until[-1] <= start:
            open_until.pop()
        assert all(end <= outer for outer in open_until), record
        threads[names[record["tid"]]].append((len(open_until), record["name"]))
        open_until.append(end)
    return threads


def test_a_trace_nests_spans_parts_overlapping_calls_and_marks_a_death(check, terminal, tmp_path):
    @check
    def program(cluster):
        import numpy

        class Trainer:
            def step(self, batch):
                with shoal.span("forward"), shoal.span(NAME):
                    time.sleep(0.01)
                return batch + 1

        class Sampler:
            def __init__(self):
                self.both = asyncio.Barrier(2)

            async def sample(self):
                with shoal.span("decode"):
                    await self.both.wait()

        trainer, sampler = cluster.spawn(Trainer, 2)(), cluster.spawn(Sampler)()
        with shoal.span("iteration"):
            trainer.map(Trainer.step)(numpy.zeros((2, 2**20))).result()
        samples = [sampler.one(Sampler.sample)() for _ in range(2)]
        samples[0].result()
        assert error_of(spawn().one(Actor.run)(os._exit, 7))

    assert "to " + str(tmp_path / "t.json.gz") in terminal("trace", "-o", str(tmp_path / "t.json.gz"))
    trace = json.loads(gzip.decompress((tmp_path / "t.json.gz").read_bytes()))
    threads = threads_in(trace)
    step = [(0, "step()"), (1, "arguments"), (1, "result"), (1, "forward"), (2, NAME)]
    assert set(threads["trainer[1]"]) == {(0, "__init__()"), *step}
    for name in "sampler[0]", "sampler[0] (2)":
        assert {(0, "sample()"), (1, "decode")} <= set(threads[name])
    assert {(0, "iteration"), (1, "send step()"), (1, "wait for step()")} <= set(threads["driver"])
    (death,) = (record for record in trace["traceEvents"] if record["ph"] == "i")
    assert "code 7" in death["args"]["cause"]

    since = str(death["ts"] / 1e6 - 1e-4)
    late = threads_in(json.loads(terminal("trace", "-o", "-", "--since", since)))
    assert (late["trainer[1]"], late["actor[0]"]) == ([], [(0, "run()")])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["trace", "--since", "nan"], "--since comes first"),
        (["trace", "-o", "/absent/t.json"], "could not write /absent/t.json: No such file"),
        (["metrics", "--bind", "::1"], "--bind needs --port"),
        (["metrics", "--port", "70000"], "expected a port from 0 to 65535"),
    ],
)
def test_bad_options_are_named(check, terminal, arguments, complaint):
    @check
    def program():
        pass

    assert complaint in terminal(*arguments, code=2)


def test_metrics_follow_a_run_to_its_end(drive, terminal):
    @drive
    def driver():
        mesh = spawn(2, name="trainer")
        for _ in range(3):
            with shoal.span(NAME):
                mesh.all(Actor.run)(time.sleep, 0.1).result()
        assert error_of(mesh[1].one(Actor.run)(os._exit, 1))
        print("ready", flush=True)
        input()

    driver.expect("ready")
    with terminal.start("metrics", "--port", "0") as server:
        try:
            url = server.stdout.readline().split()[-1]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def scrape(name, **labels):
                families = text_string_to_metric_families(opener.open(url).read().decode())
                samples = (sample for family in families for sample in family.samples)
                (value,) = (s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
                return value

            assert scrape("shoal_running") == 1
            assert scrape("shoal_calls_total", mesh="trainer", method="run") == 6
            assert scrape("shoal_calls_total", method=NAME, kind="span") == 3
            assert scrape("shoal_call_seconds_total", mesh="trainer", method="run", stage="running") >= 0.6
            assert scrape("shoal_workers", phase="dead") == scrape("shoal_finding", kind="died") == 1
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.2", urllib.parse.urlsplit(url).port))
            driver.send()
            driver.finish()
            assert scrape("shoal_running") == 0
            assert scrape("shoal_calls_total", mesh="trainer", method="run") == 6
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
