"""Asynchronous runs that are resized, struck and preempted. `make chaos-grpo` does so for half an hour."""

import contextlib
import copy
import random
from collections import Counter
from pathlib import Path

import pytest
from chaos.grpo import faults
from chaos.grpo.audit import BOUND, GROUP, PROMPTS, Accounts
from chaos.grpo.run import Training


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_resume_neither_repeats_nor_skips_a_prompt(tmp_path):
    chance = random.Random(0)
    with contextlib.closing(Training(tmp_path, ["--checkpoint-every=3"], patience=180)) as run:
        run.go_on()
        [episodes] = run.workers("episode")
        assert (
            "libtorch" not in Path(f"/proc/{episodes['pid']}/maps").read_text()
        )  # it would block their loop
        faults.kill_member(run, "episode", chance)
        run.go_on()
        assert run.figures()["replayed_groups"] > 0

        samplers = [one["pid"] for one in run.workers("sampler")]
        faults.kill_trainer(run, chance)
        assert [one["pid"] for one in run.workers("sampler")] == samplers
        assert run.figures()["abandoned_groups"] > 0
        assert "The trainers go back to step" in run.driver.stderr

        run.preempt_and_resume()
        accounts = run.finish()
    assert list(accounts.complaints()) == []
    assert accounts.failed == 0
    assert any(batch["step"] - 1 - min(batch["versions"]) == BOUND for batch in accounts.batches)


@pytest.mark.slow
def test_samplers_come_and_go_during_a_run(tmp_path):
    with contextlib.closing(Training(tmp_path, [], patience=180)) as run:
        run.go_on()
        faults.resize_samplers(run, 2)
        first, _ = run.workers("sampler")
        faults.kill_member(run, "sampler", random.Random(0), spared={run.workers("sampler")[1]["pid"]})
        run.go_on()
        assert first["pid"] not in [one["pid"] for one in run.workers("sampler")]
        faults.resize_samplers(run, 1)
        run.go_on()
        figures = run.figures()
        assert (figures["restarts"], figures["replayed_groups"], figures["rollbacks"]) == (1, 0, 0)
        accounts = run.finish()
    assert list(accounts.complaints()) == []
    assert accounts.failed == 0


def sound_accounts():
    rows = [list(range(at, at + PROMPTS)) for at in range(0, 4 * PROMPTS, PROMPTS)]
    batches = [
        {"step": at + 1, "positions": list(row), "rows": row, "versions": [at] * PROMPTS}
        for at, row in enumerate(rows)
    ]
    episodes = Counter(dict.fromkeys(range(4 * PROMPTS), GROUP))
    return Accounts(batches, episodes, copy.copy(episodes), failed=0, repeated=0, restarted=0)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda one: one.batches.reverse(), "steps out of order"),
        (lambda one: one.batches[1]["positions"].append(0), "prompts repeated"),
        (lambda one: one.batches[1]["positions"].pop(), "prompts skipped"),
        (lambda one: one.batches[3]["versions"].append(0), "beyond the bound"),
        (lambda one: one.learnt.update([1]), "learnt twice"),
        (lambda one: one.learnt.subtract([1]), "lost uncounted"),
        (lambda one: one.started.update([1]), "played again uncounted"),
    ],
)
def test_each_check_of_the_audit_can_fail(spoil, complaint):
    accounts = sound_accounts()
    assert list(accounts.complaints()) == []
    spoil(accounts)
    assert [found.partition(":")[0] for found in accounts.complaints()] == [complaint]
