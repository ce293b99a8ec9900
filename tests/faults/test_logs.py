"""Workers' output: on the console, in files, and at a breakpoint."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from prelude import Actor, spawn

import shoal

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _folded(monkeypatch):
    monkeypatch.setenv("SHOAL_CONSOLE", "folded")


def test_a_flood_into_a_terminal_that_nobody_reads_blocks_no_worker(drive, terminal, runs):
    @drive
    def driver():
        def flood():
            rank = shoal.context().rank
            for number in range(100_000):
                print(f"rank {rank} line {number} " + "x" * 100)
                if number % 100 == 0:
                    os.write(2, b"\r\x1b[32m%d%%\x1b[0m" % (number // 1000))
            os.write(2, b"\ninvalid \xff\xfe\n")

        def crash():
            print("last words", file=sys.stderr)
            os.abort()

        mesh = spawn(8)
        mesh.all(Actor.run)(flood).result()
        try:
            mesh[5].one(Actor.run)(crash).result()
        except shoal.WorkerDied as died:
            Path("death").write_text(str(died))

    assert driver.process.wait() == 0
    assert re.search(r"99%\n +invalid \\xff\\xfe\n +last words", (driver.folder / "death").read_text())
    sizes = [file.stat().st_size for file in runs.glob("*/worker-*.log*")]
    assert len(sizes) == 16
    assert max(sizes) < 5 * MIB
    assert terminal("logs", "--rank", "5", "--stderr", "--tail", "2").splitlines() == [
        r"actor[5] | invalid \xff\xfe",
        "actor[5] | last words",
    ]
    assert "rank 3 line 99999" in terminal("logs", "--rank", "3", "--tail", "5")


def test_the_console_names_ranks_and_folds_repeats_but_the_files_keep_them(drive, terminal):
    @drive
    def driver():
        spawn(4).all(Actor.run)(lambda: [print("same") for _ in range(10)]).result()
        spawn(name="other").one(Actor.run)(os.write, 2, b"no newline").result()

    shown = driver.finish().splitlines()
    counts = [re.fullmatch(r"actor\[[-,\d]+\] \| same(?:  \((\d+) repeats\))?", line)[1] for line in shown]
    assert sum(int(count or 1) for count in counts) == 40 > 4 * len(shown)
    assert "other[0] | no newline\n" in driver.stderr
    assert terminal("logs", "--mesh", "actor").count("| same\n") == 40
    (entry,) = map(json.loads, terminal("logs", "--stderr", "--json").splitlines())
    assert (entry["mesh"], entry["rank"], entry["text"]) == ("other", 0, "no newline")
    assert "only actor[0-3] and other[0]" in terminal("logs", "--rank", "9", code=2)


def test_following_prints_new_lines_until_the_run_ends(drive, terminal):
    @drive
    def driver():
        spawn().one(Actor.run)(print, "first").result()
        spawn().one(Actor.run)(print, input())

    driver.expect("first")
    with terminal.start("logs", "--follow") as follow:
        assert follow.stdout.readline() == "actor[0] | first\n"
        driver.send("second\n")
        assert follow.stdout.read() == "actor-2[0] | second\n"


def test_a_closed_terminal_does_not_end_the_run(drive):
    @drive
    def driver():
        mesh = spawn()
        input()
        for number in range(100):
            mesh.one(Actor.run)(print, number).result()

    driver.process.stdout.close()
    driver.send()
    assert (driver.process.wait(), driver.stderr) == (0, "")


@pytest.mark.parametrize("leave", ["continue\n", "quit\n", "", "next\n" * 5])
def test_a_breakpoint_is_attached_to_from_another_terminal(drive, terminal, leave):
    @drive
    def driver():
        def step():
            losses = [shoal.context().rank]
            if losses == [1]:
                breakpoint()
            return losses

        print(spawn(2).with_deadline(1000).all(Actor.run)(step).result())

    driver.wait_for_stderr("shoal attach")
    assert "actor[1] is at a breakpoint" in terminal("doctor")
    assert "actor[1] is paused" in terminal("attach", "--rank", "0", code=2)
    assert "(Pdb actor[1]) [1, 7]" in terminal("attach", typed=f"losses.append(7)\np losses\n{leave}")
    assert driver.finish() == "[[0], [1, 7]]\n"
