"""A run folder as release 0.1.0 wrote it: a mesh with a guest and spans, and a death that ended it."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _released_run(runs):
    shutil.copytree(Path(__file__).with_name("runs"), runs)


def test_its_workers_and_its_cause_of_death(terminal):
    workers = terminal.json("status", "released")["workers"]
    assert [(worker["mesh"], worker["rank"], worker["host"], worker["phase"]) for worker in workers] == [
        ("trainer", 0, "node-1", "stopped"),
        ("trainer", 1, "node-1", "stopped"),
        ("reward", 0, "node-1", "dead"),
    ]
    assert terminal.json("doctor", "released")["verdict"]["text"] == (
        "reward[0] (pid 20173) exited with code 3 during score(), call 8. That ended the run."
    )


def test_its_output(terminal):
    lines = [json.loads(line) for line in terminal("logs", "released", "--json").splitlines()]
    assert sorted((line["mesh"], line["stream"], line["text"]) for line in lines) == [
        ("reward", "stderr", "about to fail"),
        *(("trainer", "stdout", f"step {step} of rank {rank}") for step in (0, 1, 2, 9) for rank in (0, 1)),
    ]


def test_its_totals_and_events(terminal):
    summary = terminal.json("summary", "released")
    calls = {(method["mesh"], method["name"]): method["calls"] for method in summary["methods"]}
    assert (calls["trainer", "step"], calls["critic", "step"], calls["trainer", "forward"]) == (6, 2, 6)
    assert summary["seconds"] == pytest.approx(2.50343897)
    events = json.loads(terminal("trace", "released", "-o", "-"))["traceEvents"]
    assert Counter(event["name"] for event in events if event["ph"] == "X")["forward"] == 8
