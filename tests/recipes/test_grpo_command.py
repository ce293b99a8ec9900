import io
import os
import re
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import transformers

import shoal
from shoal._cli import main
from shoal.recipes import grpo
from shoal.recipes._console import say
from shoal.recipes.grpo import _pretrained
from shoal.recipes.grpo._options import DEFAULT_MODEL, FALLBACK_MODEL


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
    assert "shoal._cli" in imported
    assert {"torch", "numpy", "transformers"}.isdisjoint(imported)


def test_text_is_printed_harmlessly_on_any_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    say("Perú\x1b[2J")
    assert sys.stdout.buffer.getvalue() == rb"Per\xfa\x1b[2J" + b"\n"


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
    assert _pretrained.find(None).name == FALLBACK_MODEL
    assert f"Falling back to {FALLBACK_MODEL}: {DEFAULT_MODEL}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "cannot load"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: transformers.BertConfig().save_pretrained(folder), "not a causal language model"),
        (lambda folder: transformers.MambaConfig().save_pretrained(folder), "no attention cache"),
    ],
)
def test_unusable_models(refused, tiny_model, tmp_path, damage, cause):
    damage(shutil.copytree(tiny_model, tmp_path / "model"))
    assert cause in refused("--model", "model")


def test_unusable_output_folders(refused, prompt_file, tmp_path):
    assert "already holds something" in refused("--out", tmp_path)
    assert "already holds something" in refused("--out", prompt_file)
    assert "cannot write to" in refused("--out", prompt_file / "below")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--resume"], "--resume needs --out"),
        (["--reward=maths"], "--reward must be exact, math or FILE.py:FUNCTION, not 'maths'"),
        (["--reward=absent.py:score"], "there is no file absent.py"),
        (["--prompt-key=text"], "name columns of --data"),
        (["--colocate", "--samplers=2"], "Lower --samplers"),
        (["--lora=4", "--sampler=vllm"], "--lora needs --sampler transformers"),
    ],
)
def test_options_that_do_not_fit(refused, arguments, cause):
    assert cause in refused(*arguments)


def test_a_misspelt_option_in_a_config_file(refused, tmp_path):
    (tmp_path / "run.toml").write_text("steps = 3\ntemprature = 0.5\n")
    line = refused("--config=run.toml")
    assert line == "shoal grpo: run.toml, line 2: 'temprature' is not an option. Did you mean 'temperature'?"


def test_messages_need_a_chat_template(refused, tiny_model, prompt_file):
    row = '{"prompt": [{"role": "user", "content": "say"}], "answer": 2}'
    prompt_file.write_text(prompt_file.read_text() + row)
    line = refused("--model", tiny_model, "--data", prompt_file, "--max-new-tokens=2")
    assert re.search("line 17: .* has no chat template", line)


def test_messages_go_through_the_chat_template(tiny_model):
    tokenizer = _pretrained.load_tokenizer(tiny_model)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '0' if m.role == 'user' else '1' }} {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}1{% endif %}"
    )

    def encoded(prompt, chat):
        return tokenizer.decode(_pretrained.encode(tokenizer, prompt, chat=chat))

    asked = [{"role": "user", "content": "say"}]
    assert encoded("say", chat=False) == "say"
    assert encoded("say", chat=True) == encoded(asked, chat=False) == "0 say 1"
    assert encoded([*asked, {"role": "assistant", "content": "now"}], chat=True) == "0 say 1 now"
