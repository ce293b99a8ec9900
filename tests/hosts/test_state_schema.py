"""The agent writes state.json as its schema says. test_watch.py does the same for `shoal watch`."""

import asyncio
import json
import os
from pathlib import Path

import pytest
import state_schema
from prelude import error_of, forever, spawn, step, touch, wait_for

from shoal._observe.records.runs import find_run
from shoal._observe.records.schema import Damaged

AGENT = state_schema.unwritten_by_agent


class Server:
    async def serve(self, file):
        touch(file)
        await asyncio.sleep(1000)


def story():
    """A dead worker, an idle one, one in a call and one with a task."""
    mesh, running, serving = spawn(3).ready(), os.path.abspath("running"), os.path.abspath("serving")
    error_of(mesh[0].one("run")(os._exit, 3))
    _calls = mesh[1].one("run")(lambda: (touch(running), forever())), spawn(1, Server).one("serve")(serving)
    wait_for(running)
    wait_for(serving)
    step("ready")


def test_each_answer_and_the_last_record(drive, runs):
    drive(story).expect("ready")
    run = find_run(None)
    places = set()
    for question in "status", "glance", "examine":
        places |= state_schema.check(run._ask(question), AGENT, question)
    assert places == {"", "driver", "workers", "calls", "totals", "open", "threads", "tasks"}
    run.stop(at_once=True)
    last = json.loads(Path(run.folder, "state.json").read_text())
    assert last["ending"]
    state_schema.check(last, AGENT)


def test_another_host_before_and_after_its_loss(bed, across, runs):
    across(bed, story, nodes=bed.nodes[:1]).expect("ready")
    run = find_run(None)
    state = run._ask("examine")
    assert {"hosts", "threads"} <= state_schema.check(state, AGENT, "examine")
    assert len(state["hosts"][0]["workers"]) == 4
    bed.nodes[0].kill_all()
    while "loss" not in (state := run._ask("status"))["hosts"][0]:
        pass
    state["hosts"][0]["workers"] = []  # they are as it last told them, which may have been at any moment
    state_schema.check(state, AGENT, "status")


@pytest.mark.parametrize(
    "change",
    [
        lambda worker: worker.update(colour="blue"),
        lambda worker: worker.pop("call_seconds"),
        lambda worker: worker.update(rank="0"),
        lambda worker: worker["totals"][0].update(longes=worker["totals"][0].pop("longest")),
    ],
    ids=["added", "dropped", "of another type", "misspelt"],
)
def test_a_changed_key_is_noticed(change):
    [released] = (Path(__file__).parents[1] / "released/runs").glob("*/state.json")
    state = json.loads(released.read_text())
    state_schema.check(state, AGENT)
    change(state["workers"][0])
    with pytest.raises((AssertionError, Damaged)):
        state_schema.check(state, AGENT)
