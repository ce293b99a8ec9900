"""`shoal resize`, from another terminal."""

import json
import os
import pathlib
import sys
import time

from prelude import spawn, touch, wait_for

import shoal


def test_a_pool_grows_and_shrinks_and_refusals_say_why(drive, terminal, monkeypatch, runs):
    def program():
        tools = spawn(1, name="tools", gpus=1).ready()
        print("up", flush=True)
        input()
        pool, _ = tools.pool(), spawn(1, name="other").pool()
        halves = spawn(2, name="halves")
        halves[0].pool(), halves[1].pool()
        print("pooled", flush=True)
        for _ in sys.stdin:
            print(*pool.all("run")(os.getenv, "CUDA_VISIBLE_DEVICES").result(), flush=True)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    driver = drive(program, name="mine")
    driver.expect("up")
    assert "has no pool" in terminal("resize", "tools", "2", code=2)
    driver.send()
    driver.expect("pooled")

    assert terminal("resize", "tools", "2") == "Pool 'tools' has 2 members; it had 1.\n"
    driver.wait_for_stderr("`shoal resize` took pool 'tools' from 1 to 2")
    assert "not resized to 3. PlacementError" in terminal("resize", "mine", "tools", "3", code=1)
    driver.send()
    driver.expect("0 1")
    assert "named 'tool'. Its pools are: halves, other, tools" in terminal("resize", "tool", "1", code=2)
    assert "resize them from Python" in terminal("resize", "halves", "1", code=2)
    assert "1 or more, not '0'" in terminal("resize", "tools", "0", code=2)
    answer = json.loads(terminal("resize", "tools", "1", "--json"))
    assert (answer["before"], answer["size"]) == (2, 1)
    driver.send()
    assert driver.finish() == "0\n"
    assert "has ended" in terminal("resize", "mine", "tools", "2", code=2)
    assert not list(pathlib.Path(runs).glob("*/pools.socket"))


def test_it_waits_for_a_leavers_calls_but_not_past_the_runs_end(drive, terminal):
    def program():
        pool = spawn(3, name="tools").ready().pool()
        for name in "abc":
            pool.call("run", key=name)(lambda: wait_for(f"go{shoal.context().rank}"))
        print("up", flush=True)
        for size in (2, 1):
            while len(pool) > size:
                time.sleep(0.01)
            print("leaving", flush=True)
        input()

    driver = drive(program)
    driver.expect("up")
    first = terminal.start("resize", "tools", "2")
    driver.expect("leaving")
    time.sleep(0.2)
    assert first.poll() is None
    touch(driver.folder / "go2")
    assert (first.communicate()[0], first.returncode) == ("Pool 'tools' has 2 members; it had 3.\n", 0)
    second = terminal.start("resize", "tools", "1")
    driver.expect("leaving")
    driver.process.kill()
    assert "ended before the resize was done" in second.communicate()[1]
    assert second.returncode == 1
