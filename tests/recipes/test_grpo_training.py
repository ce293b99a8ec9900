"""Whole runs on a tiny model, which has to learn to say 2."""

import subprocess
import sys

import transformers

from shoal.recipes import grpo

SETTINGS = {"steps": 15, "lr": 0.01, "max_new_tokens": 2}


def greedy_answer(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits = model(tokenizer("please say now", return_tensors="pt").input_ids).logits
    return tokenizer.decode(logits[0, -1].argmax())


def test_the_command_trains_and_saves_a_model_that_transformers_loads(tiny_model, prompt_file, tmp_path):
    # One prompt a step, so that a sampler and a trainer are always left without rows.
    settings = SETTINGS | {
        "model": tiny_model,
        "data": prompt_file,
        "prompts": 1,
        "trainers": 2,
        "samplers": 2,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    run = subprocess.run(
        [sys.executable, "-m", "shoal", "grpo", *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr
    for expected in (
        "step 15/15",
        "push",
        "accuracy: 0.0% -> 100.0%",
        "Saved the model in checkpoints/grpo-1",
    ):
        assert expected in run.stdout
    assert not (tmp_path / "checkpoints/grpo-1/unfinished").exists()
    assert greedy_answer(tmp_path / "checkpoints/grpo-1") == "2" != greedy_answer(tiny_model)


def test_without_pushes_the_trainers_change_but_the_samplers_do_not(tiny_model, prompt_file, tmp_path):
    options = grpo.Options(
        model=str(tiny_model), data=prompt_file, out=tmp_path / "out", push=False, **SETTINGS
    )
    result = grpo.train(options)
    assert result.accuracy_after == result.accuracy_before
    assert "push" not in result.seconds
    assert (result.folder / "model.safetensors").read_bytes() != (
        tiny_model / "model.safetensors"
    ).read_bytes()
