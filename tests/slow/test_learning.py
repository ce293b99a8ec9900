"""`shoal grpo` with its defaults makes a pretrained model better, and only by way of the pushes."""

import re
import subprocess
import sys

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
