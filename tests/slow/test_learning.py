"""`shoal grpo` makes a pretrained model better, and only by way of the pushes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def points_gained(folder, *flags):
    command = [sys.executable, "-m", "shoal", "grpo", "--out", folder, *flags]
    output = subprocess.check_output(command, text=True)
    print(output)
    before, after = re.search(r"Held-out accuracy: (\S+)% -> (\S+)%", output).groups()
    return float(after) - float(before)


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
