"""One timeline from hosts whose clocks differ."""

import json
import subprocess
import time

import pytest
from prelude import Actor, spawn

import shoal
from shoal._observe.records.runs import find_run
from shoal._observe.records.timeline import bars_of
from shoal._observe.records.usage import usage_of

AHEAD = ["unshare", "--time", "--monotonic", "86400", "--fork", "--kill-child"]


def test_a_host_whose_clock_is_a_day_ahead_is_aligned(bed, across, terminal, monkeypatch):
    if subprocess.run([*AHEAD, "true"], capture_output=True).returncode:
        pytest.skip("this kernel has no time namespaces")
    ahead = bed.nodes[0]
    monkeypatch.setattr(ahead, "prefix", [*ahead.prefix, *AHEAD])

    def program():
        mesh = spawn(2, hosts=2)
        assert mesh.all(Actor.run)(time.monotonic).result()[0] - time.monotonic() > 86000
        with shoal.span("around"):
            time.sleep(0.5)
            mesh.all(Actor.run)(time.sleep, 2).result()
            time.sleep(0.5)

    across(bed, program, nodes=bed.nodes[:2]).finish()
    run = find_run(None)
    state = run.status()
    (around,) = (bar for bar in bars_of(run, state, state.driver) if bar.kind == "span")
    for worker in state.latest:
        *earlier, nap = bars_of(run, state, worker)
        assert around.start < nap.start < nap.start + 2 <= nap.end < around.end
        assert all(0 < bar.start - bar.queued < bar.end < nap.start for bar in earlier)
    samples = usage_of(run, hosts=run.saved_state().hosts)
    assert {sample.host for sample in samples} == {"", *(node.name for node in bed.nodes[:2])}
    assert all(0 < sample.time < run.age(state) for sample in samples)
    trace = json.loads(terminal("trace", "-o", "-"))["traceEvents"]
    assert all(0 < record["ts"] < run.age(state) * 1e6 for record in trace if "ts" in record)
