"""What the recipes share: config files, the output folder, checkpoints and metrics."""

import json
import os
import re

import pytest

from shoal.recipes import BadInput
from shoal.recipes._config import read_config
from shoal.recipes._metrics import StepLog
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
    assert not (tmp_path / "out/checkpoints/step-8").exists()
    assert Options(**read_config(tmp_path / "out/options.json", Options), out="out", resume=True) == options


@pytest.mark.usefixtures("at_step_9")
@pytest.mark.parametrize(
    ("changes", "data", "cause"),
    [
        ({"resume": False}, "data", "holds a run. Add --resume"),
        ({"group": 3}, "data", "--group was 8 and is 3"),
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


def test_a_finished_run_with_no_checkpoint_is_not_begun_again():
    with Output("grpo", Options(out="out")) as output, output.publishing("model"):
        output.begin("data")
    with (
        pytest.raises(BadInput, match="finished run"),
        Output("grpo", Options(out="out", resume=True)) as output,
    ):
        output.latest("data")


def test_a_log_forgets_the_steps_to_be_redone_and_a_line_cut_short(tmp_path):
    log = StepLog(path := tmp_path / "log.jsonl", 0)
    for step in range(4):
        log.add(step, {"value": "a\nb"})
    path.write_text(path.read_text() + '{"version": 1, "st')
    assert len(list(StepLog(path, 9))) == 4
    assert list(StepLog(path, 1)) == [{"version": 1, "step": step, "value": "a\nb"} for step in (0, 1)]
    assert json.loads(path.read_text().splitlines()[-1])["step"] == 1
