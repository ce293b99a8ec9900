import io
import json
import os
import re
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import safetensors.torch
import transformers
from recipes.conftest import tokens_of, write_rows

import shoal
from shoal._cli import main
from shoal.recipes import grpo
from shoal.recipes._console import say
from shoal.recipes.grpo import _job
from shoal.recipes.grpo._options import DEFAULT_MODEL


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
def shown(capsys, monkeypatch, tiny_model):
    """Runs `shoal grpo` as far as the start of its workers. Returns the task, and what was printed."""

    def run(*arguments):
        tasks = []
        monkeypatch.setattr(_job, "run", lambda plan, *_: tasks.append(plan.task))
        assert main(["grpo", f"--model={tiny_model}", "--max-new-tokens=3", *map(str, arguments)]) == 0
        return tasks[0], "".join(capsys.readouterr())

    return run


def configure(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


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
    assert (grpo.Options(data=prompt_file).max_new_tokens, grpo.Options(data=prompt_file).chat) == (256, True)
    assert grpo.Options(data=prompt_file, max_new_tokens=2).max_new_tokens == 2


def test_missing_file(refused):
    assert "cannot read absent.jsonl: No such file" in refused("--data", "absent.jsonl")


def test_bad_rows_of_every_kind_are_listed_together_or_skipped(refused, shown, tiny_model, prompt_file):
    empty, long = '{"prompt": "say", "answer": ""}', json.dumps({"prompt": "say " * 30, "answer": 2})
    halved = r'{"prompt": "\ud83d", "answer": 2}'
    prompt_file.write_text(
        prompt_file.read_text() + "\n".join([empty, long, empty, empty, "{", halved, empty])
    )
    line = refused("--model", tiny_model, "--data", prompt_file, "--max-new-tokens", 3)
    task, output = shown("--data", prompt_file, "--skip-bad-rows")
    assert line.endswith("add --skip-bad-rows to go on without them")
    assert len(task.train + task.held_out) == 16
    for text in line, output:
        assert "7 of 23 rows" in text
        assert "line 17: the answer is empty (likewise lines 19-20, 23)" in text
        assert "line 18: a prompt of 30 tokens and 3 new ones exceed the 32" in text
        assert "line 21: not valid JSON" in text
        assert "line 22: the prompt has half of a" in text


def test_a_run_starts_by_showing_its_columns_and_its_first_prompt(shown, tmp_path):
    row = {"id": 1, "system": "please", "context": "0 1", "tools": [{"name": "add"}], "answer": [2, "two"]}
    path = write_rows(tmp_path / "rows.jsonl", [row | {"question": text} for text in ("say now", "say")])
    assert shown("--data", path)[1].splitlines()[1:] == [
        "Columns taken: question (prompt), answer (answer), context (context), system (system message)",
        "Columns left: tools (no chat template shows them to the model), id",
        "The first prompt, as the model sees it (5 tokens):",
        "  | please 0 1 say now",
        "Its answer: 2 or two",
    ]


def test_eval_data_is_held_out_whole_and_its_prompts_are_not_trained_on(
    shown, refused, tiny_model, prompt_file, tmp_path
):
    rows = "".join(f"say {'1 ' * count},2\n" for count in range(20))
    (tmp_path / "eval.csv").write_text("Question,Answer\n" + rows)
    task, output = shown("--data", prompt_file, "--eval-data=eval.csv")
    assert (len(task.train), len(task.held_out)) == (15, 20)
    assert "say" not in [problem.prompt for problem in task.train]
    assert "Not training on 1 of the rows" in output
    assert len(shown("--data", prompt_file, "--eval-data=eval.csv", "--held-out=3")[0].held_out) == 3
    flags = "--model", tiny_model, "--max-new-tokens=3", "--data", prompt_file
    assert "leaves none to train on" in refused(*flags, "--eval-data", prompt_file)


@pytest.fixture
def chat_model(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "chat")
    template = "{% for m in messages %}{{ m.content }} 0 {% endfor %}{% if hurries %}now{% endif %}"
    (folder / "chat_template.jinja").write_text(template)
    return f"--model={folder}"


def test_the_system_prompt_and_the_templates_arguments_reach_the_model(shown, chat_model, tmp_path):
    rows = [{"prompt": "say 1", "answer": 2}, {"prompt": "say 2", "answer": 2, "system": "1"}]
    (tmp_path / "run.json").write_text('{"chat_template_kwargs": {"hurries": true}}')
    flags = chat_model, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--system-prompt=please"
    for given in "--config=run.json", '--chat-template-kwargs={"hurries": true}':
        task, output = shown(*flags, given)
        tokens = sorted(list(problem.tokens) for problem in task.train + task.held_out)
        assert tokens == [tokens_of("please 0 say 1 0 now"), tokens_of("1 0 say 2 0 now")]
        assert "1 of the prompts keep their own system message" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('{"hurry": true}', "has no 'hurry'"),
        ('{"tokenize": true}', "cannot set 'tokenize'"),
        ("hurries=true", "must be a JSON object"),
        ('{"hurries": true}', "no prompt is put in the chat template"),
    ],
)
def test_template_arguments_that_would_do_nothing(refused, chat_model, prompt_file, arguments, cause):
    flags = "--data", prompt_file, "--max-new-tokens=3", "--no-chat"
    assert cause in refused(chat_model, *flags, "--chat-template-kwargs", arguments)


def test_a_teacher_that_cannot_read_the_students_tokens(refused, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "teacher")
    configure(folder, max_position_embeddings=4)
    flags = "--model", tiny_model, "--teacher=teacher"
    assert "exceed the 4 that the teacher" in refused(*flags)
    (folder / "tokenizer.json").write_text(
        (folder / "tokenizer.json").read_text().replace("please", "thanks")
    )
    assert re.search("another vocabulary.*1 of 8 tokens differ, and 'please' is 3", refused(*flags))


def test_a_dry_run_shows_what_would_run_and_leaves_nothing(
    tiny_model, prompt_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("SHOAL_RUNS_DIR", str(tmp_path / "runs"))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (tmp_path / "mine.py").write_text("def score(solution_str, ground_truth): return ground_truth")
    files = set(tmp_path.rglob("*"))
    flags = f"--model={tiny_model} --teacher={tiny_model} --data={prompt_file} --max-new-tokens=3 --algo=gspo"
    assert main(["grpo", *flags.split(), "--reward=mine.py:score", "--trainers=2", "--dry-run"]) == 0
    output = capsys.readouterr().out
    for expected in "  | say", "  updates = 2", "  clip_low = 0.0003", "  teacher[1] on ", "such as '1': 2":
        assert expected in output
    assert set(tmp_path.rglob("*")) == files


def test_a_second_file_is_not_dropped(capsys):
    with pytest.raises(SystemExit):
        main(["grpo", "--data=a.jsonl", "--data=b.jsonl"])
    assert "--data takes one file, and got a.jsonl and b.jsonl" in capsys.readouterr().err


def test_no_other_model_stands_in_for_one_that_cannot_be_had(refused, monkeypatch, tiny_model):
    def download(name, **_):
        if name in (DEFAULT_MODEL, "someone/absent"):
            raise OSError("404 Not Found\nand a page of advice")
        return str(tiny_model)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert re.search(f"default model: {DEFAULT_MODEL}.*404 Not Found.*give --model a folder", refused())
    for model in "./absent", "someone/absent":
        assert model in refused("--model", model)


def test_adapters_that_cannot_be_gone_on_from(refused, tiny_model, tmp_path):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained("adapters")
    assert "adapters of rank 2, not 4" in refused("--model=adapters", "--lora=4")

    tensors = safetensors.torch.load_file(file := "adapters/adapter_model.safetensors")
    missing, _ = tensors.popitem()
    safetensors.torch.save_file(tensors, file)
    assert f"would be random: {missing}" in refused("--model=adapters")

    (tmp_path / "adapters/adapter_config.json").write_text('{"base_model_name_or_path": "./gone"}')
    assert "adapters, whose base cannot be had: the model './gone'" in refused("--model=adapters")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "cannot load"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: transformers.BertConfig().save_pretrained(folder), "not a causal language model"),
        (lambda folder: transformers.MambaConfig().save_pretrained(folder), "no attention cache"),
        (lambda folder: transformers.RecurrentGemmaConfig().save_pretrained(folder), "no attention cache"),
        (lambda folder: configure(folder, tie_word_embeddings=False), "would be random: lm_head.weight"),
        (
            lambda folder: configure(folder, num_hidden_layers=3),
            "random: model.layers.2.input_layernorm.weight",
        ),
        (lambda folder: configure(folder, vocab_size=9), "other shapes than its config gives: model.embed"),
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
        (["--eval-data=a.csv"], "--eval-data needs --data"),
        (["--teacher=large", "--resample=1"], "needs --reward"),
        (["--resume"], "--resume needs --out"),
        (["--reward=maths"], "--reward must be exact, math or FILE.py:FUNCTION, not 'maths'"),
        (["--reward=absent.py:score"], "there is no file absent.py"),
        (["--reward=exact", "--reward=math", "--reward-weight=2"], "1 weights for 2 rewards"),
        (["--prompt-key=text"], "name columns of --data"),
        (["--colocate", "--samplers=2"], "Lower --samplers"),
        (["--colocate", "--tensor-parallel=2"], "Lower --samplers or --tensor-parallel"),
        (["--tensor-parallel=2", "--sampler=transformers"], "--tensor-parallel needs --sampler vllm"),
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
