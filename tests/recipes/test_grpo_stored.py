"""Run folders that Shoal 0.1 wrote. tests/released/grpo/README.md says how they were made."""

import json
import pickle
import re
import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from recipes.conftest import lines_of
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

from shoal._cli import main
from shoal.recipes import BadInput
from shoal.recipes._output import Output
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._data.prompt_file import read_prompt_file
from shoal.recipes.grpo._data.tasks import task_of
from shoal.recipes.grpo._training import checkpoint

ARCHIVE = Path(__file__).parents[1] / "released/grpo/runs.tar.xz"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def weights_in(folder):
    [file] = Path(folder).glob("*.safetensors")
    weights = safetensors.torch.load_file(file)
    weights.pop("lm_head.weight", None)  # it is tied, but that version wrote it again under FSDP
    return weights


@pytest.mark.parametrize(
    "name", ["plain", *(pytest.param(name, marks=pytest.mark.slow) for name in ("lora", "fsdp"))]
)
@pytest.mark.timeout(180)
def test_a_run_goes_on_as_it_did_with_the_version_that_wrote_it(name, capsys):
    run = Path(name)
    options, metrics = json.loads((run / "options.json").read_text()), (run / "metrics.jsonl").read_text()
    assert main(["grpo", f"--out={run}", "--resume", "--steps=4"]) == 0
    assert "Columns left to the reward: system" in capsys.readouterr().out  # which that version did not read

    torch.testing.assert_close(weights_in(run / "model"), weights_in("expected" / run), atol=1e-5, rtol=0)
    assert json.loads((run / "options.json").read_text()).items() >= (options | {"steps": 4}).items()
    assert (run / "metrics.jsonl").read_text().startswith(metrics)
    for figure in "reward", "gradient_norm", "held_out":
        got, expected = (lines_of(one / "metrics.jsonl", figure) for one in (run, "expected" / run))
        assert [line[figure] for line in got] == pytest.approx([line[figure] for line in expected], rel=1e-4)


def test_an_older_run_does_not_take_up_what_is_new(capsys):
    assert main(["grpo", "--out=plain", "--resume", "--teacher=base"]) == 2
    assert "--teacher was None and is base" in capsys.readouterr().err
    options = Options(algo="dapo", out="plain", resume=True)
    assert (options.resample, options.updates) == (0, 1)


def test_the_program_that_began_a_run_finds_its_settings_and_data_unchanged():
    given = {"model": "base", "data": "prompts.jsonl", "reward": "reward.py:score", "max_new_tokens": 3}
    options = Options(**given, held_out=2, lr=0.01, out="plain", resume=True)
    task = task_of(read_prompt_file(options.data, options), options, lambda problem: problem)
    with Output("grpo", options) as output:
        assert output.latest(task.digest).step == 2


@pytest.mark.parametrize("name", ["plain", "lora", "fsdp"])
def test_a_checkpoint_holds_the_weights_of_its_model(name):
    def as_trained(key):
        return re.sub(r"(lora_[AB])", r"\1.default", key.removeprefix("base_model.model."))

    saved = {as_trained(key): one for key, one in weights_in(f"{name}/model").items()}
    loaded = {key: torch.zeros_like(one) for key, one in saved.items()}
    checkpoint.load({"weights": loaded}, Path(name, "checkpoints/step-2"))
    torch.testing.assert_close(loaded, saved, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("model", "advice"), [("plain", "--model plain/model"), ("plain/checkpoints/step-2", "--resume-step")]
)
def test_a_run_or_a_checkpoint_given_as_the_model_gets_advice(model, advice, capsys):
    assert main(["grpo", f"--model={model}"]) == 2
    assert advice in capsys.readouterr().err


class LeavesAMark:
    def __reduce__(self):
        return open, ("mark", "w")


def test_a_checkpoints_index_runs_no_code(capsys):
    Path("plain/checkpoints/step-2/.metadata").write_bytes(pickle.dumps(LeavesAMark()))
    assert main(["grpo", "--out=plain", "--resume", "--steps=4"]) == 2
    assert "open, which could run code" in capsys.readouterr().err
    assert not Path("mark").exists()


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_checkpoints_items_run_no_code(as_bytes):
    folder = Path("plain/checkpoints/step-2")
    index = checkpoint.read_index(folder)
    torch.save(LeavesAMark(), file := folder / "__0_0.distcp")
    for place in index.storage_data.values():
        place.offset, place.length = 0, file.stat().st_size
    if as_bytes:
        index.state_dict_metadata["weights.steps_learnt"] = BytesStorageMetadata()
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(BadInput, match="cannot resume from"):
        checkpoint.load({"weights": {"steps_learnt": torch.zeros(1, dtype=torch.int64)}}, folder)
    assert not Path("mark").exists()
