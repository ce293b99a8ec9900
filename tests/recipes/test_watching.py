"""Weights & Biases, and the progress bar."""

import io
import json
import sys

import pytest

from shoal.recipes._console import progress_bar, say
from shoal.recipes._wandb import wandb_run


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_a_bar_and_lines_go_above_it(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    with progress_bar(2, 4) as bar:
        bar.update()
        say("a line")
        shown = screen.getvalue()
    if is_terminal:
        assert "\ra line\n" in shown
        assert "step 3/4" in shown.rpartition("\r")[2]
        assert shown.endswith(" left")
    else:
        assert screen.getvalue() == "a line\n"


@pytest.mark.slow
def test_wandb_gets_the_options_and_the_figures_of_each_start_under_one_id(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    settings |= {f"{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    def records(file):
        """A short file has a header of 7 bytes, and so has each record."""
        data = file.read_bytes()[7:]
        while data:
            end = 7 + int.from_bytes(data[4:6], "little")
            yield Record.FromString(data[7:end])
            data = data[end:]

    for steps in (1, 2), (2, 3):  # the second start makes a step again
        with wandb_run("sums", tmp_path, {"lr": 0.5}) as log:
            for step in steps:
                log(step, {"reward": step / 4})
    wandb.teardown()

    found = [one for file in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")) for one in records(file)]
    [(project, _)] = {(one.run.project, one.run.run_id) for one in found if one.HasField("run")}
    assert project == "sums"
    assert ("lr", "0.5") in {(item.key, item.value_json) for one in found for item in one.run.config.update}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in one.history.item}
        for one in found
        if one.HasField("history")
    ]
    assert [(row["step"], row["reward"]) for row in rows] == [(1, 0.25), (2, 0.5), (2, 0.5), (3, 0.75)]
