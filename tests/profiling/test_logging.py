"""`shoal.log`, `shoal.log_episode` and the driver's kept output, as the run's folder has them."""

import json
import math
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from prelude import Actor, error_of, spawn

import shoal
from shoal._observe.records.episodes import EPISODES, episode_in
from shoal._observe.records.figures import FIGURES, FollowedCurves
from shoal._observe.records.journal import Follower
from shoal._observe.records.logs import Log
from shoal._observe.records.state import Process

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(runs):
    """Of a run that this process drives."""
    with shoal.start():
        yield next(runs.iterdir())


def curves_in(folder):
    points = FollowedCurves(str(folder)).update().points
    return {name: {point.step: point.value for point in some} for name, some in points.items()}


def episodes_in(folder):
    return list(map(episode_in, Follower(EPISODES, str(folder)).read()[1]))


def test_the_driver_and_its_workers_log_at_once_and_a_death_loses_nothing(runs, check):
    @check
    def program():
        def log_and_die():
            rank = shoal.context().rank
            for step in range(200):
                shoal.log(step, **{f"loss/{rank}": step + rank})
            shoal.log_episode(rank, [{"role": "user", "content": "x" * 20_000}], reward=rank)
            os._exit(1)

        mesh = spawn(3).ready()
        calls = [mesh[rank].one(Actor.run)(log_and_die) for rank in range(3)]
        for step in range(200):
            shoal.log(step, reward=step / 2)
        assert all(isinstance(error_of(call), shoal.WorkerDied) for call in calls)

    [folder] = runs.iterdir()
    expected = {f"loss/{rank}": {step: step + rank for step in range(200)} for rank in range(3)}
    assert curves_in(folder) == expected | {"reward": {step: step / 2 for step in range(200)}}
    assert sorted((one["step"], one["reward"]) for one in episodes_in(folder)) == [(0, 0), (1, 1), (2, 2)]


def test_numbers_of_any_kind(folder):
    shoal.log(np.int64(1), a=np.float32(0.5), b=np.array([[2]]), c=True, d=None, e=math.nan, f=10**400)
    shoal.log(2.0, a=1)
    assert curves_in(folder) == {
        "a": {1: 0.5, 2: 1},
        "b": {1: 2},
        "c": {1: 1},
        "e": {1: None},
        "f": {1: None},
    }


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: shoal.log({"loss": 1}), TypeError, "the step comes first"),
        (lambda: shoal.log(1.5, loss=1), TypeError, "a whole number, not 1.5"),
        (lambda: shoal.log(-1, loss=1), ValueError, "not -1"),
        (lambda: shoal.log(1, loss="0.5"), TypeError, "figure 'loss' is a number, not '0.5'"),
        (lambda: shoal.log(1, loss=np.zeros(3)), ValueError, r"shape \(3,\). Log its mean"),
        (lambda: shoal.log(1, loss={"policy": 1}), TypeError, "such as 'loss/policy'"),
        (lambda: shoal.log_episode(1, "Hi"), TypeError, "a list of dicts with roles"),
        (lambda: shoal.log_episode(1, [{"content": "Hi"}]), TypeError, "a list of dicts with roles"),
        (lambda: shoal.log_episode(1, HI, reward="good"), TypeError, "reward is a number"),
        (lambda: shoal.log_episode(1, HI, ending=3), TypeError, "ending is a string"),
    ],
)
def test_bad_input_is_refused_even_outside_a_run(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_step_that_goes_back_replaces_what_followed_but_a_late_evaluation_does_not(folder):
    for step in range(1, 6):
        shoal.log(step, reward=0, **{"rare": 1} if step == 4 else {})
    shoal.log(2, held_out=0)
    shoal.log(1, held_out=1)
    assert curves_in(folder)["reward"] == dict.fromkeys(range(1, 6), 0)
    shoal.log(3, reward=1)
    assert curves_in(folder) == {"reward": {1: 0, 2: 0, 3: 1}, "held_out": {1: 1}}
    assert [mark.step for mark in FollowedCurves(str(folder)).update().marks] == [1, 2, 3, 4, 5, 3]


def test_an_episode_is_cut_to_size_and_what_is_odd_becomes_text(folder):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Add"}, {"type": "image"}]},
        {"role": "assistant", "content": None, "tool_calls": [call, 7], "versions": [3, 2, 3], "tokens": 9},
        {"role": "tool", "name": "add", "content": "start" + "\udc80" * 10**6 + "end"},
    ]
    shoal.log_episode(4, messages, reward=math.nan, error=KeyError("x"), parts={"exact": np.float64(1)})
    shoal.log_episode(4, HI * 1000)
    odd, long = episodes_in(folder)
    asked, reply, result = odd["messages"]
    assert asked["content"] == "Add\n[image]"
    assert reply["tool_calls"] == [{"name": "add", "arguments": '{"a": 1}'}, {"name": "", "arguments": "7"}]
    assert (reply["versions"], reply["tokens"]) == ([2, 3], 9)
    assert (result["content"][:5], result["content"][-3:]) == ("start", "end")
    assert "characters left out" in result["content"]
    assert len(result["content"]) < 50_000
    assert odd["reward"] is None
    assert odd["details"] == {"reward": "nan", "error": "KeyError: 'x'", "parts": {"exact": 1}}
    assert long["messages"][100]["content"] == "800 messages were left out"


def test_full_figures_are_thinned_over_the_whole_run_under_a_reader(tmp_path):
    journal, followed = replace(FIGURES, most_bytes=20_000), FollowedCurves(str(tmp_path))
    for step in [*range(1000), *range(900, 2000)]:
        rare = {"held_out": step} if step % 250 == 0 else {}
        journal.add(str(tmp_path), {"step": step, "by": "", "figures": {"loss": -step} | rare})
        assert followed.update().points["loss"][-1].step == step
    assert (tmp_path / "figures.journal").stat().st_size <= 20_000
    curves = curves_in(tmp_path)
    assert followed.curves.points == FollowedCurves(str(tmp_path)).update().points
    assert curves["held_out"] == {step: step for step in range(0, 2000, 250)}
    assert all(value == -step for step, value in curves["loss"].items())
    assert np.diff([-1, *curves["loss"], 2000]).max() <= 64
    assert [rollback.step for rollback in followed.curves.rollbacks] == [900]


def test_full_episodes_keep_the_latest_and_some_from_all_along(tmp_path):
    journal = replace(EPISODES, most_bytes=100_000)
    for step in range(500):
        for _ in range(4):
            record = {"step": step, "reward": 1, "ending": None, "details": {}, "messages": HI * 5}
            journal.add(str(tmp_path), record)
    steps = [episode["step"] for episode in episodes_in(tmp_path)]
    assert (tmp_path / "episodes.journal").stat().st_size <= 100_000
    assert steps[-40:] == [step for step in range(490, 500) for _ in range(4)]
    assert np.diff([-1, *steps]).max() <= 64


def test_half_a_line_costs_only_itself(folder):
    shoal.log(1, loss=1)
    shoal.log(2, loss=2)
    os.truncate(path := folder / "figures.journal", path.stat().st_size - 9)
    assert curves_in(folder) == {"loss": {1: 1}}
    shoal.log(3, loss=3)
    assert curves_in(folder) == {"loss": {1: 1, 3: 3}}
    header, first = path.read_text().splitlines()[:2]
    assert (header, list(json.loads(first))) == ("shoal-figures 1", ["step", "by", "figures", "monotonic_ns"])


def test_too_many_names_and_a_file_that_cannot_be_written_are_each_told_once(runs, drive):
    @drive
    def driver():
        [folder] = os.scandir(os.environ["SHOAL_RUNS_DIR"])
        os.mkdir(f"{folder.path}/episodes.journal")
        for step in range(510):
            shoal.log(step, **{f"row {step}": 1})
            shoal.log_episode(step, [])

    driver.finish()
    unwritten, too_many = driver.stderr.splitlines()
    assert "could not record this run's episodes: Is a directory" in unwritten
    assert "500 names" in too_many
    assert len(curves_in(next(runs.iterdir()))) == 500


def test_the_drivers_output_is_kept_as_a_terminal_shows_it(runs, drive):
    def program(cluster):
        print("one", 2)
        sys.stderr.write("\r 10%\r 50%\r")
        print("three", flush=True)
        sys.stderr.writelines(["done", "\r\n"])
        spawn().all(Actor.run)(print, "a worker's").result()
        print("unfinished", end="")
        assert (sys.stdout.fileno(), sys.stdout.isatty()) == (1, False)
        cluster.stop()
        assert (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__)
        print(" and after")

    output = drive(program, keep_output=True).finish()
    assert output == "one 2\nthree\nactor[0] | a worker's\nunfinished and after\n"
    assert [(line.stream, line.text) for line in Log(str(next(runs.iterdir())), Process(0)).read()] == [
        ("stdout", b"one 2"),
        ("stdout", b"three"),
        ("stderr", b"done"),
        ("stdout", b"unfinished"),
    ]
