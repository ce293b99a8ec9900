"""The benchmark's own loops at a small size, so that they keep working. No time is judged here."""

import math
from pathlib import Path

import pytest
from scripted import chat_tokenizer


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])


def test_every_run_trains_on_each_group_once_within_the_bound(monkeypatch):
    from benchmarks.rollouts import plan, training, workloads

    for name, value in {"STEPS": 3, "STALENESS": 1, "MEDIAN": 40, "LONGEST": 300}.items():
        monkeypatch.setattr(plan, name, value)
    metrics = workloads.WORKLOADS["lognormal"]
    figures = dict(zip((one.title for one in metrics), training.measure("lognormal").values, strict=True))

    assert all(map(math.isfinite, figures.values()))
    assert figures["lognormal, synchronous: over the ideal"] > 0
    assert figures["lognormal, oldest first: the stalest token"] == 1


@pytest.mark.parametrize("way", ["tokens", "http"])
def test_every_turn_comes_out_of_the_queue_in_one_trace(way):
    from benchmarks.rollouts import turns, turns_on_shoal

    with turns_on_shoal.playing(way, chat_tokenizer(), pace=0) as play:
        assert play(2, 3) == 2 * turns.COPIES * 3
