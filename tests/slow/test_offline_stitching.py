"""In a maze that no recorded episode solves, IQL joins pieces of them and cloning gets nowhere."""

import json
import os
import runpy
import subprocess
from pathlib import Path

import frameworks
import minari
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
WORKLOAD = runpy.run_path(ROOT / "benchmarks" / "offline" / "workload.py")
DATASET, SETTINGS, STEPS = (WORKLOAD[name] for name in ("DATASET", "SETTINGS", "STEPS"))

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return tmp_path_factory.mktemp("minari")


@pytest.fixture(scope="module")
def run(datasets):
    """Records the data set. Then runs a module where it and MuJoCo are found."""
    python = frameworks.python_with("pointmaze")
    env = os.environ | {"MINARI_DATASETS_PATH": str(datasets), "OMP_NUM_THREADS": "1"}

    def run(*words):
        return subprocess.check_output([python, "-m", *map(str, words)], cwd=ROOT, env=env, text=True)

    run("benchmarks.offline.pointmaze")
    return run


def test_no_episode_that_reaches_the_goal_has_been_in_the_starts_arm_of_the_maze(run, datasets):
    episodes = minari.MinariDataset(datasets / DATASET / "data").iterate_episodes()
    lowest = [one.observations["achieved_goal"][:, 1].min() for one in episodes if one.rewards.any()]
    assert len(lowest) > 100
    assert np.min(lowest) > -0.5


@pytest.mark.parametrize("seed", range(3))
def test_iql_solves_the_maze_and_cloning_does_not(run, tmp_path, seed):
    settings = SETTINGS | {"steps": STEPS, "seed": seed, "episodes": 100, "out": tmp_path}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
    assert "so the policy is IQL's" in run("shoal", "offline", "--data", DATASET, *flags)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    last = {name: value for line in lines for name, value in line.items()}
    assert last["final_return"] >= 0.8
    assert last["bc_return"] <= 0.2
