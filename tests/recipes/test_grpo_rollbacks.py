"""Deaths and errors at chosen points of a run."""

import dataclasses
import os
import signal

import pytest
from recipes.conftest import lines_of, save_tiny_model, write_rows
from recipes.doors import DOORS, save_door_model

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


def test_resampling_with_tools_spends_each_prompt_once_through_deaths_and_a_resume(tmp_path):
    model, out = save_door_model(tmp_path / "model"), tmp_path / "out"
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Game {at}.", "prize": 2} for at in range(16)])
    given = {"tools": f"{DOORS}:open_door", "reward": f"{DOORS}:found", "max_turns": 2, "tool_workers": 1}
    given |= {"model": model, "teacher": model, "data": rows, "out": out, "held_out": 2, "dtype": "float32"}
    options = grpo.Options(**given, steps=9, prompts=2, group=2, resample=2, staleness=2, checkpoint_every=2)
    victims = {2: "teacher", 5: "trainer"}

    def strike(step, figures):
        if "reward" in figures and step in victims:
            kill(victims.pop(step))
        if step == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        grpo.train(options, strike)
    assert lines_of(out / "metrics.jsonl", "reward")[-1]["rollbacks"] == 2
    grpo.train(dataclasses.replace(options, resume=True, staleness=0, steps=12))

    batches = lines_of(out / "batches.jsonl", "positions")
    positions = sorted(position for batch in batches for position in batch["positions"])
    assert positions == list(range(len(positions)))
    assert len(positions) > 12 * 2
    ages = [batch["step"] - 1 - min(batch["versions"]) for batch in batches]
    assert (len(ages), max(ages[6:])) == (12, 0)
    assert 0 < max(ages) <= 2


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
