"""Deaths and errors at chosen points of a run."""

import os
import signal

import pytest
from recipes.conftest import lines_of, save_tiny_model

import shoal
from shoal.recipes import grpo
from shoal.recipes.grpo import _roles
from shoal.recipes.grpo._sampling.samplers import Samplers
from shoal.recipes.grpo._training.reference import Reference

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture
def options(tiny_model, prompt_file, tmp_path):
    given = {"model": tiny_model, "data": prompt_file, "out": tmp_path / "out", "dtype": "float32"}
    return lambda **more: grpo.Options(**given, steps=5, prompts=2, max_new_tokens=1, **more)


def kill(*names):
    for name in names:
        [worker] = shoal.find(name).status()
        os.kill(worker.pid, signal.SIGKILL)


def test_a_run_outlives_its_only_sampler_and_its_trainer_dying_together(options, tmp_path, monkeypatch):
    """The new sampler has nobody to get weights from, so no group ends until the trainer is back."""
    push, pushes = Samplers.push, []

    def push_then_kill(self):
        pushes.append(push(self))
        if len(pushes) == 3:
            kill("trainer", "sampler")

    monkeypatch.setattr(Samplers, "push", push_then_kill)
    grpo.train(options(checkpoint_every=2, kl=0.01))
    steps = lines_of(tmp_path / "out/metrics.jsonl", "reward")
    assert [(one["step"], one["rollbacks"]) for one in steps] == [(1, 0), (2, 0), (3, 1), (4, 1), (5, 1)]
    assert {one["staleness"] for one in steps} == {0}


class TiringTeacher(Reference):
    lessons = 0

    def teach(self, batch):
        self.lessons += 1
        if self.lessons == 3:
            raise RuntimeError("no more")
        return super().teach(batch)


def test_a_teachers_error_costs_no_finished_step(options, tmp_path, monkeypatch):
    monkeypatch.setattr(_roles, "Reference", TiringTeacher)
    with pytest.raises(RuntimeError, match="no more"):
        grpo.train(options(teacher=save_tiny_model(tmp_path / "teacher"), reward="exact"))
    assert os.listdir(tmp_path / "out/checkpoints") == ["step-2"]
