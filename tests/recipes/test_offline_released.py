"""What the first release stored still opens. `expected.json` has what that release itself made of it.

The discrete run's data has columns that the release did not read: `next_state` and `episode_terminals`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from shoal._cli import main
from shoal.recipes import BadInput, offline
from shoal.recipes._output import Output
from shoal.recipes.offline._resuming import load_data
from shoal.recipes.offline.policy import Policy

STORED = Path(__file__).parents[1] / "released/offline"
EXPECTED = json.loads((STORED / "expected.json").read_text())
SETTINGS = {"width": 4, "depth": 1, "batch": 4, "lr": 0.05, "beta": 2, "episodes": 1, "final_episodes": 1}
DATA = {"data": "continuous.npz", "env": "Pendulum-v1"}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def assert_went_on_as_the_release_does(run):
    tensors = safetensors.numpy.load_file(f"{run}/policy/policy.safetensors")
    weights = np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
    assert weights == pytest.approx(EXPECTED[run]["weights_at_step_8"], abs=1e-4)


@pytest.mark.parametrize("run", EXPECTED)
def test_a_policy_gives_the_same_actions(run):
    actions = Policy.load(f"{run}/policy").act_on_each(np.array(EXPECTED[run]["observations"]))
    assert actions.ravel() == pytest.approx(EXPECTED[run]["actions"], abs=1e-5)


def test_a_run_goes_on_with_its_own_settings_and_its_data_as_it_was_read(capsys):
    assert main(["offline", "--resume", "--out=discrete", "--steps=8"]) == 0
    assert_went_on_as_the_release_does("discrete")
    assert "discrete.npz is read as it was when this run began" in capsys.readouterr().err


def test_the_program_that_began_a_run_goes_on_with_it(capsys):
    offline.train(offline.Options(out="continuous", resume=True, steps=8, **DATA, **SETTINGS))
    assert_went_on_as_the_release_does("continuous")
    assert "is read as it was" not in capsys.readouterr().err


def test_a_run_on_rllibs_actions_goes_on_though_a_new_one_must_be_told_their_units():
    """The release passed over these two columns, so the stored run is also its run on this file."""
    np.savez(
        "continuous.npz", **np.load("continuous.npz"), eps_id=np.arange(10) // 5, action_logp=np.zeros(10)
    )
    with pytest.raises(BadInput, match="--no-unit-actions"):
        offline.train(offline.Options(out="new", **DATA))
    began_with = json.loads(Path("continuous/checkpoints/step-4/checkpoint.json").read_text())["data"]
    for units in None, False:  # as its program leaves it, and as `--resume` finds it in options.json
        options = offline.Options(out="continuous", resume=True, unit_actions=units, **DATA, **SETTINGS)
        with Output("offline", options) as output:
            assert load_data(options, output).digest() == began_with
