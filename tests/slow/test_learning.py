"""`shoal grpo` makes a pretrained model better, and only by way of the pushes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from shoal.recipes.grpo import Options
from shoal.recipes.grpo._data.tasks import built_in_task
from shoal.recipes.grpo._options import DEFAULT_MODEL

pytestmark = pytest.mark.slow


def accuracies(folder, *flags):
    """Before and after, in percent."""
    command = [sys.executable, "-m", "shoal", "grpo", "--out", folder, *flags]
    output = subprocess.check_output(command, text=True)
    print(output)
    before, after = re.search(r"Held-out accuracy: (\S+)% -> (\S+)%", output).groups()
    return float(before), float(after)


def points_gained(folder, *flags):
    before, after = accuracies(folder, *flags)
    return after - before


@pytest.mark.parametrize("seed", range(3))
def test_held_out_accuracy_rises_by_20_points(tmp_path, seed):
    assert points_gained(tmp_path, f"--seed={seed}") >= 20


@pytest.mark.parametrize(
    "flags",
    [
        "--algo=dr-grpo",
        "--algo=dapo --updates=1 --resample=0",
        "--algo=gspo --steps=12",
        "--lora=8 --lr=5e-4",
        "--staleness=1",
    ],
)
def test_so_it_does_in_the_manuals_examples(tmp_path, flags):
    assert points_gained(tmp_path, *flags.split()) >= 20


def test_without_pushes_it_stays_the_same(tmp_path):
    assert points_gained(tmp_path, "--no-push") == 0


def extraction(folder, *flags):
    """The held-out figures of examples/extract_json.py before and after, and its last step's."""
    example = Path(__file__).parents[2] / "examples/extract_json.py"
    subprocess.run([sys.executable, example, "--out", folder, *flags], check=True)
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    before, after = (line for line in lines if "held_out" in line)
    return before, after, [line for line in lines if "length" in line][-1]


@pytest.mark.timeout(20 * 60)
@pytest.mark.parametrize("seed", range(3))
def test_with_long_answers_it_rises_by_30_points(tmp_path, seed):
    before, after, last_step = extraction(tmp_path, f"--seed={seed}")
    assert after["held_out/exact"] - before["held_out/exact"] >= 0.3
    assert after["held_out/all_facts"] - before["held_out/all_facts"] >= 0.3  # not just by learning to stop
    assert last_step["length"] >= 24


@pytest.mark.timeout(20 * 60)
def test_with_long_answers_and_no_pushes_it_stays_the_same(tmp_path):
    before, after, _ = extraction(tmp_path, "--no-push")
    assert after["held_out/exact"] == before["held_out/exact"]


@pytest.mark.timeout(20 * 60)
@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("seed", range(3))
def test_with_a_calculator_failures_fall_by_half(tmp_path, seed, staleness):
    before, after = accuracies(tmp_path, "--task=calculator", f"--seed={seed}", f"--staleness={staleness}")
    assert after >= 85
    assert 100 - after <= (100 - before) / 2


@pytest.mark.timeout(20 * 60)
def test_with_a_calculator_and_no_pushes_they_stay(tmp_path):
    assert points_gained(tmp_path, "--task=calculator", "--no-push") == 0


def test_without_its_calculator_the_model_cannot_do_that_task():
    problems = built_in_task(Options(task="calculator")).held_out
    chats = [
        [one for one in problem.prompt if one["content"] and one["role"] != "tool"] for problem in problems
    ]
    generate = transformers.pipeline("text-generation", DEFAULT_MODEL)
    generate.tokenizer.padding_side = "left"
    replies = generate(chats, max_new_tokens=96, do_sample=False, batch_size=30, return_full_text=False)
    right = sum(
        problem.answer in re.findall(r"\d+", reply["generated_text"].replace(",", ""))
        for problem, [reply] in zip(problems, replies, strict=True)
    )
    print(f"{right} of {len(problems)} replies have the answer anywhere in them")
    assert right <= len(problems) / 4
