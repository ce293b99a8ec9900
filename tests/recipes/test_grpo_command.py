import os
import re
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import transformers

import shoal
from shoal.cli import main
from shoal.recipes import BadInput, grpo
from shoal.recipes.grpo import checkpoint
from shoal.recipes.grpo.options import DEFAULT_MODEL, FALLBACK_MODEL
from shoal.recipes.grpo.output import Output


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(capsys, monkeypatch, tmp_path):
    """Runs `shoal grpo`, which must start nothing, leave nothing and print one line. Returns that line."""
    monkeypatch.setattr(shoal, "start", lambda: pytest.fail("a run was started"))

    def run(*arguments):
        capsys.readouterr()
        files = set(tmp_path.rglob("*"))
        assert main(["grpo", *map(str, arguments)]) == 2
        assert set(tmp_path.rglob("*")) == files
        [line] = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def hub_with_only_the_fallback(monkeypatch, tiny_model):
    def download(name, **_):
        if name != FALLBACK_MODEL:
            raise OSError("404 Not Found\nand a page of advice")
        return str(tiny_model)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


def test_version():
    output = subprocess.check_output([sys.executable, "-m", "shoal", "--version"], text=True)
    assert output == f"shoal {shoal.__version__}\n"


@pytest.mark.parametrize("arguments", [["grpo", "--help"], ["grpo", "--data", "absent.jsonl"]])
def test_help_and_early_errors_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "shoal", *arguments]
    imported = re.findall(
        r"\| +([\w.]+)$",
        subprocess.run(command, capture_output=True, text=True, check=False).stderr,
        re.MULTILINE,
    )
    assert "shoal.cli" in imported
    assert {"torch", "numpy", "transformers"}.isdisjoint(imported)


def test_a_missing_extra_is_named(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert refused() == "shoal grpo: missing transformers. Run: pip install 'shoal[llm]'"


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--steps", 0),
        ("--trainers", -1),
        ("--samplers", 0),
        ("--group", 1),
        ("--lr", "nan"),
        ("--temperature", 0),
    ],
)
def test_bad_numbers(refused, flag, value):
    assert f"{flag} must be" in refused(flag, value)


def test_defaults_follow_the_task_unless_given(prompt_file):
    assert (grpo.Options().max_new_tokens, grpo.Options().chat) == (2, False)
    assert (grpo.Options(data=prompt_file).max_new_tokens, grpo.Options(data=prompt_file).chat) == (128, True)
    assert grpo.Options(data=prompt_file, max_new_tokens=2).max_new_tokens == 2


def test_missing_file(refused):
    assert "cannot read absent.jsonl: No such file" in refused("--data", "absent.jsonl")


def test_a_prompt_too_long_for_the_model(refused, tiny_model, prompt_file):
    prompt_file.write_text(prompt_file.read_text() + f'{{"prompt": "{"say " * 30}", "answer": 2}}')
    line = refused("--model", tiny_model, "--data", prompt_file, "--max-new-tokens", 3)
    assert "line 17: a prompt of 30 tokens and 3 new ones exceed the 32" in line


@pytest.mark.usefixtures("hub_with_only_the_fallback")
@pytest.mark.parametrize("model", ["./absent", "someone/absent", DEFAULT_MODEL])
def test_a_named_model_never_falls_back(refused, model):
    assert model in refused("--model", model)


@pytest.mark.usefixtures("hub_with_only_the_fallback")
def test_the_default_model_falls_back_and_says_so(capsys):
    assert checkpoint.find(None).name == FALLBACK_MODEL
    assert f"Falling back to {FALLBACK_MODEL}: {DEFAULT_MODEL}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "cannot load"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: transformers.BertConfig().save_pretrained(folder), "not a causal language model"),
    ],
)
def test_unusable_models(refused, tiny_model, tmp_path, damage, cause):
    damage(shutil.copytree(tiny_model, tmp_path / "model"))
    assert cause in refused("--model", "model")


def test_unusable_output_folders(refused, prompt_file, tmp_path):
    assert "already holds something" in refused("--out", tmp_path)
    assert "already holds something" in refused("--out", prompt_file)
    assert "cannot write to" in refused("--out", prompt_file / "below")


def test_runs_get_their_own_output_folders():
    with Output(None) as first, Output(None) as second:
        assert (str(first.folder), str(second.folder)) == ("checkpoints/grpo-1", "checkpoints/grpo-2")
        with pytest.raises(BadInput):
            Output(first.folder)


def test_a_file_that_appears_during_training_is_kept(tmp_path):
    with Output(tmp_path / "out") as output:
        (output.folder / "config.json").write_text("theirs")
        (output.staging / "config.json").write_text("ours")
        saved = output.publish()
    assert (output.folder / "config.json").read_text() == "theirs"
    assert (saved / "config.json").read_text() == "ours"
