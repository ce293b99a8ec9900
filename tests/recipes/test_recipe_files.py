"""What the recipes share: config files, the output folder, checkpoints and metrics."""

import argparse
import json
import os
import re

import pytest

from shoal._cli._options import add_options, read_options
from shoal.recipes import BadInput
from shoal.recipes._config import read_config
from shoal.recipes._metrics import StepLog, set_aside
from shoal.recipes._output import Output
from shoal.recipes.grpo import Options


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'version = 1\r\nlr = 1e-5\r\n\r\nMax-New-Tokens = 1e3\r\nalgo = "dapo"\r\nfsdp = true'),
        ("a.YML", "# mine\r\nlr: 1e-5\r\nmax_new_tokens: 1000\r\nALGO: dapo\r\nfsdp: yes\r\n"),
        ("a.json", '{"lr": 0.00001,\n\t"max-new-tokens": 1000, "algo": "dapo", "fsdp": true}'),
    ],
)
def test_config_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    expected = {"lr": 1e-5, "max_new_tokens": 1000, "algo": "dapo", "fsdp": True}
    assert read_config(tmp_path / name, Options) == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "steps: 2\nlr: .nan", "line 2: 'lr' must be a finite number, above 0, not nan"),
        ("a.yaml", "steps: 2\nsteps: 3", "line 2: 'steps' is set twice"),
        ("a.yaml", "steps: 2\n lr: 3", "line 2"),
        ("a.yaml", "steps:", "line 1: 'steps' must be a whole number, 1 or more, not None"),
        ("a.yaml", "steps: true", "line 1: 'steps' must be a whole number"),
        ("a.yaml", "- steps", "must map options' names to their values"),
        ("a.yaml", "", "sets no options"),
        ("a.toml", "[grpo]\nsteps = 2", "line 1: 'grpo' is not an option"),
        ("a.toml", "steps = 2\nlr = 0,5", "line 2"),
        ("a.toml", "version = 2", "'version' is 2, and this Shoal reads version 1"),
        ("a.json", '{\n"algo": "ppo"}', "line 2: 'algo' must be one of grpo, dr-grpo, dapo, gspo"),
        ("a.ini", "steps = 2", "must end in .toml"),
    ],
)
def test_a_bad_config_file_is_named_with_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match=re.escape(name) + ".*" + re.escape(cause)):
        read_config(tmp_path / name, Options)


def test_runs_get_their_own_folders_and_leave_nothing_unless_they_begin(tmp_path):
    with Output("grpo", Options()) as first, Output("grpo", Options()) as second:
        assert (str(first.folder), str(second.folder)) == ("outputs/grpo-1", "outputs/grpo-2")
        with pytest.raises(BadInput, match="another run is writing"):
            Output("grpo", Options(out=first.folder, resume=True))
    assert not os.listdir(tmp_path)


@pytest.fixture
def at_step_9():
    with Output("grpo", Options(out="out", resume=True)) as output:
        assert output.begin("data") is None
        for step in 8, 9:
            with output.checkpoint(step) as folder:
                (folder / "weights").write_text(str(step))
        with pytest.raises(OSError, match="full"), output.checkpoint(10) as folder:  # noqa: PT012
            (folder / "weights").write_text("half")
            raise OSError("full")


@pytest.mark.usefixtures("at_step_9")
def test_only_a_whole_checkpoint_is_resumed_and_its_options_read_back(tmp_path):
    options = Options(out="out", resume=True, steps=50, trainers=2)
    with Output("grpo", options) as output:
        checkpoint = output.begin("data")
    assert (checkpoint.step, (checkpoint.folder / "weights").read_text()) == (9, "9")
    assert Options(**read_config(tmp_path / "out/options.json", Options), out="out", resume=True) == options


@pytest.mark.usefixtures("at_step_9")
@pytest.mark.parametrize(
    ("changes", "data", "cause"),
    [
        ({"resume": False}, "data", "holds a run. Add --resume"),
        ({"group": 3}, "data", "--group was 8 and is 3"),
        ({"resume_step": 7}, "data", "no checkpoint of step 7. It has: 8, 9"),
        ({"steps": 5}, "data", "already at step 9"),
        ({}, "other", "its data has changed"),
    ],
)
def test_a_run_that_differs_is_not_resumed(tmp_path, changes, data, cause):
    before = (tmp_path / "out/options.json").read_text()
    options = Options(**{"out": "out", "resume": True} | changes)
    with pytest.raises(BadInput, match=cause), Output("grpo", options) as output:
        output.begin(data)
    assert (tmp_path / "out/options.json").read_text() == before


@pytest.mark.usefixtures("at_step_9")
def test_lengths_kl_and_temperature_may_change_on_the_record_and_then_stay(tmp_path):
    for changes in {"max_new_tokens": 5, "kl": 0.1, "temperature": 0.5}, {}:
        with Output("grpo", options := Options(out="out", resume=True, **changes)) as output:
            output.begin("data")
        assert (options.max_new_tokens, options.kl, options.temperature) == (5, 0.1, 0.5)
    [line] = StepLog(tmp_path / "out/changes.jsonl")
    assert (line["step"], len(line["changes"])) == (9, 3)
    assert "--temperature was 1.0 and is 0.5" in line["changes"]


def test_scores_at_another_length_do_not_displace_the_best_checkpoint():
    run({1: 0.5, 2: 0.1})
    assert run({3: 0.9, 4: 0.6, 5: 0.6}, max_new_tokens=9) == [1, 2, 3, 4, 5]


def test_a_finished_run_with_no_checkpoint_is_not_begun_again():
    with Output("grpo", Options(out="out")) as output, output.publishing("model"):
        output.begin("data")
    with (
        pytest.raises(BadInput, match="finished run"),
        Output("grpo", Options(out="out", resume=True)) as output,
    ):
        output.latest("data")


def test_a_log_sets_aside_the_steps_to_be_redone_and_a_line_cut_short(tmp_path):
    log = StepLog(path := tmp_path / "log.jsonl")
    for step in range(4):
        log.add(step, {"value": "a\nb"})
    path.write_text(whole := path.read_text() + '{"version": 1, "st')
    assert set_aside(path, 1, tmp_path / "aside")
    assert list(log) == [{"version": 1, "step": step, "value": "a\nb"} for step in (0, 1)]
    assert path.read_text() + (tmp_path / "aside/log.jsonl").read_text() == whole
    assert not set_aside(path, 1, tmp_path / "aside")


def run(scores, code="first", **options):
    """Makes a checkpoint with each score, by step, and a model. Returns the steps that are kept."""
    with Output("grpo", Options(out="out", resume=True, **options)) as output:
        output.begin("data", {"mine.py": code})
        for step, score in scores.items():
            StepLog(output.folder / "metrics.jsonl").add(step, {})
            with output.checkpoint(step, score):
                pass
        with output.publishing("model") as folder:
            (folder / "weights").write_text(f"{code} {list(scores)}")
    return sorted(int(name.removeprefix("step-")) for name in os.listdir("out/checkpoints"))


def test_the_last_two_checkpoints_and_the_best_are_kept():
    assert run({1: 0.2, 2: 0.9, 3: None, 4: 0.5, 5: None}) == [2, 4, 5]
    assert run({6: 0.9, 7: 0.1, 8: 0.1}) == [6, 7, 8]
    assert not os.path.exists("out/history")


def test_an_edited_reward_is_named_and_costs_nothing_that_was_made_before(tmp_path, capsys):
    run({1: 0.9, 2: 0.1, 3: 0.5})
    assert run({4: 7, 5: 9, 6: 8, 7: 8}, "second", lr=0.5) == [1, 3, 5, 6, 7]
    assert "mine.py was edited, --lr was 2e-05 and is 0.5" in capsys.readouterr().out
    assert (tmp_path / "out/history/1/model/weights").read_text() == "first [1, 2, 3]"
    assert json.loads((tmp_path / "out/history/1/options.json").read_text())["lr"] == 2e-5


def test_going_back_to_an_earlier_checkpoint_keeps_what_came_after(tmp_path):
    run({1: 0.9, 2: 0.1, 3: 0.5})
    assert run({}, resume_step=1, steps=1) == [1]
    history = tmp_path / "out/history/1"
    assert sorted(os.listdir(history / "checkpoints")) == ["step-2", "step-3"]
    assert (history / "model/weights").read_text() == "first [1, 2, 3]"
    assert [line["step"] for line in StepLog(history / "metrics.jsonl")] == [2, 3]


def test_resuming_before_any_checkpoint_says_so_and_keeps_the_figures(tmp_path, capsys):
    with Output("grpo", Options(out="out")) as output:
        output.begin("data")
        StepLog(output.folder / "metrics.jsonl").add(0, {"held_out": 0.5})
    with Output("grpo", Options(out="out", resume=True, algo="dapo")) as output:
        assert output.begin("data") is None
    said = capsys.readouterr().out
    assert re.search(r"(?s)no checkpoint yet.*--algo was grpo and is dapo.*kept in out/history/1", said)
    assert (tmp_path / "out/metrics.jsonl").read_text() == ""
    assert [line["held_out"] for line in StepLog(tmp_path / "out/history/1/metrics.jsonl")] == [0.5]


def options_of(*flags):
    add_options(parser := argparse.ArgumentParser(), Options)
    return read_options(parser.parse_args(flags), Options)


def test_repeated_flags_are_kept_through_a_resume():
    flags = (
        "--reward=exact --reward=a.py:f --reward=b.py:f --reward-weight=1 --reward-weight=2 --reward-weight=3"
    )
    with Output("grpo", options_of("--out=out", *flags.split())) as output, output.checkpoint(1):
        output.begin("data")
    options = options_of("--out=out", "--resume")
    assert (options.reward_names, options.reward_weights) == (["exact", "f-2", "f-3"], [1, 2, 3])
    with Output("grpo", options) as output:
        assert output.latest("data").step == 1


@pytest.mark.parametrize(
    ("file", "user", "why"), [("out/a.py", 0, "is in the run's folder"), ("a.py", 1, "another user")]
)
def test_someones_folder_cannot_choose_code_to_run(tmp_path, monkeypatch, file, user, why):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/options.json").write_text(json.dumps({"reward": ["exact", f"{file}:score"]}))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + user)
    with pytest.raises(BadInput, match=f"would run {file}, which {why}"):
        options_of("--out=out", "--resume")
    assert options_of("--out=out", "--resume", f"--reward={file}:score").reward == f"{file}:score"


def test_a_resumed_run_keeps_the_defaults_that_it_began_with():
    with Output("grpo", Options(data="a.csv", out="run", prompts=2, max_new_tokens=128)) as output:
        output.begin("digest")
    options = Options(data="a.csv", out="run", resume=True, steps=9)
    assert (options.prompts, options.max_new_tokens, options.steps) == (2, 128, 9)
