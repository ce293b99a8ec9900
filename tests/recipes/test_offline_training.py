"""Whole runs, with real learners and evaluators."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import shoal
from shoal._cli import main
from shoal.recipes import BadInput, offline
from shoal.recipes.offline._loop import is_clearly_better
from shoal.recipes.offline.policy import Policy

STEPS = 600
SMALL = "--env=Pendulum-v1 --learners=2 --width=16 --batch=16 --episodes=2 --final-episodes=3"
SCHEDULE = f"--steps={STEPS} --log-every=20 --eval-every=50"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(path, env_id, steps):
    """Random play."""
    env, rows = gymnasium.make(env_id), []
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        action = env.action_space.sample()
        following, reward, terminal, timed_out, _ = env.step(action)
        rows.append((observation, action, reward, following, terminal, timed_out))
        observation = env.reset()[0] if terminal or timed_out else following
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    np.savez(path, **dict(zip(names, zip(*rows, strict=True), strict=True)))
    return path


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    data = record(tmp_path_factory.mktemp("data") / "play.npz", "Pendulum-v1", 600)
    return ["offline", f"--data={data}", *SMALL.split(), *SCHEDULE.split()]


@pytest.fixture(scope="module")
def finished(flags, tmp_path_factory):
    """The folder of a run that nothing disturbed."""
    out = tmp_path_factory.mktemp("finished")
    assert main([*flags, f"--out={out}"]) == 0
    return out


def metrics_of(out):
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [{name: value for name, value in line.items() if name != "updates_per_second"} for line in lines]


def checkpoints_of(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*[0-9]"))


@pytest.mark.timeout(180)
def test_a_run_leaves_metrics_a_plot_and_one_checkpoint(finished):
    lines = metrics_of(finished)
    assert [line["step"] for line in lines if "return" in line] == list(range(50, STEPS + 1, 50))
    assert [line["step"] for line in lines if "q_loss" in line][:4] == [20, 40, 50, 60]
    assert [line["step"] for line in lines] == sorted(line["step"] for line in lines)
    assert (finished / "return.png").read_bytes().startswith(b"\x89PNG")
    assert any(path.stat().st_size > 1000 for path in (finished / "tensorboard").iterdir())
    assert checkpoints_of(finished) == [STEPS]


def test_the_saved_policy_earns_the_reported_return(finished):
    policy, env, total = Policy.load(finished / "policy"), gymnasium.make("Pendulum-v1"), 0
    for seed in np.random.SeedSequence(0).generate_state(3).tolist():
        observation, _ = env.reset(seed=seed)
        for _ in range(200):
            action = policy.act(observation)
            assert action in env.action_space
            observation, reward, *_ = env.step(action)
            total += reward
    assert total / 3 == pytest.approx(metrics_of(finished)[-1]["final_return"], rel=1e-2)
    with pytest.raises(ValueError, match="has 3 numbers, not 4"):
        policy.act(np.zeros(4))


def test_a_policy_of_another_version_is_refused(finished, tmp_path):
    with pytest.raises(BadInput, match=r"policy\.json"):
        Policy.load(finished)
    (tmp_path / "policy.json").write_text('{"version": 2}')
    with pytest.raises(BadInput, match="version 2"):
        Policy.load(tmp_path)


@pytest.mark.timeout(180)
def test_a_run_that_is_preempted_and_then_killed_ends_as_if_it_was_not(finished, flags, python, tmp_path):
    out = tmp_path / "run"
    resume = "offline", "--resume", f"--out={out}"

    first = python("-m", "shoal", *flags, f"--out={out}")
    while not (line := first.read_line()).startswith("step"):
        assert line, first.stderr
    assert checkpoints_of(out) == []
    first.process.send_signal(signal.SIGTERM)
    output = first.finish(143)
    [preempted] = checkpoints_of(out)
    assert f"Saved step {preempted}." in output

    second = python("-m", "shoal", *resume, "--checkpoint-every=100")
    while max(checkpoints_of(out), default=0) <= preempted:
        assert second.process.poll() is None, second.stderr
        time.sleep(0.005)
    second.process.kill()
    assert f"from step {preempted}" in second.finish(-signal.SIGKILL)
    second.wait_until_nothing_is_left()
    assert checkpoints_of(out)[-1] < STEPS

    assert main(resume) == 0
    for name in "policy/policy.safetensors", f"checkpoints/step-{STEPS}/learner.safetensors":
        assert (out / name).read_bytes() == (finished / name).read_bytes()
    # An evaluation that was under way at the preemption is not made again.
    resumed, whole = (
        [line for line in metrics_of(run) if "q_loss" in line or "final_return" in line]
        for run in (out, finished)
    )
    assert resumed == whole


def test_sigterm_does_not_wait_for_the_end_of_a_long_period(flags, python, terminal, tmp_path):
    forever = "--steps=100000000 --log-every=100000000 --eval-every=0 --checkpoint-every=0 --learners=1"
    run = python("-m", "shoal", *flags, *forever.split(), f"--out={tmp_path}/run")
    terminal.until(len, "ps")
    terminal.until(lambda status: "train" in str(status["workers"]), "status")
    run.process.send_signal(signal.SIGTERM)
    output = run.finish(143)
    [step] = checkpoints_of(tmp_path / "run")
    assert step > 0
    assert f"Saved step {step}." in output


@pytest.mark.timeout(180)
def test_the_clone_is_kept_if_it_plays_better_and_is_that_of_a_run_of_its_own(capsys):
    """The file's rewards mislead the critics: they favour the fifth of its actions that topple the pole."""
    random = np.random.default_rng(0)
    seen = random.normal(size=(1000, 4)) * [0.5, 0.5, 0.05, 0.5]
    wrong = random.random(1000) < 0.2
    actions = (seen @ [0.1, 0.3, 10, 1] > 0) ^ wrong
    np.savez("play.npz", obs=seen, next_obs=seen, acts=actions, rews=wrong, terminals=np.ones(1000))
    settings = {"data": "play.npz", "env": "CartPole-v1", "time_limit": 100, "reward_scale": 2, "width": 16}
    settings |= {"steps": 200, "lr": 0.01, "target_rate": 0.5, "eval_every": 0, "final_episodes": 5}
    both, alone = (offline.train(offline.Options(algo=algo, **settings)) for algo in ("iql", "bc"))
    assert (both.algo, both.returns) == ("bc", alone.returns)
    assert len({(result.policy / "policy.safetensors").read_bytes() for result in (both, alone)}) == 1
    assert "so the policy is the clone" in capsys.readouterr().out
    [during] = [line for line in metrics_of(both.policy.parent) if "return" in line]
    assert during["step"] == 200
    assert during["return"] < 30 < 60 < both.mean_return


def test_a_tie_or_a_lucky_episode_is_no_clear_gain():
    clone = [-100.0, -900.0, -300.0, -500.0, -700.0]
    assert is_clearly_better([value + 5 for value in clone], clone)
    assert not is_clearly_better(clone, clone)
    assert not is_clearly_better([-110.0, -400.0, -310.0, -510.0, -710.0], clone)


def test_resuming_a_finished_run_gives_the_same_policy(finished):
    weights = finished / "policy/policy.safetensors"
    before, lines = weights.read_bytes(), metrics_of(finished)
    assert main(["offline", "--resume", f"--out={finished}", "--learners=1", "--evaluators=2"]) == 0
    assert weights.read_bytes() == before
    assert metrics_of(finished)[-1] == pytest.approx(lines[-1], rel=1e-2)


@pytest.mark.slow
def test_iql_learns_discrete_actions_from_random_play():
    """Random play, which is all that a clone could learn, holds the pole for about 22 steps."""
    data = record(Path("play.npz"), "CartPole-v1", 4000)
    settings = {"width": 32, "steps": 600, "lr": 3e-3, "target_rate": 0.1, "reward_scale": 1}
    options = offline.Options(data=data, env="CartPole-v1", final_episodes=12, checkpoint_every=0, **settings)
    result = offline.train(options)
    assert checkpoints_of(result.policy.parent) == []
    assert len(result.returns) == 12
    assert result.algo == "iql"
    assert result.mean_return > 100
    assert result.policy == Path("outputs/offline-1/policy")
    assert Policy.load(result.policy).act(np.zeros(4)) in gymnasium.spaces.Discrete(2)


def test_a_run_that_diverges_says_so_and_saves_nothing(flags, capsys):
    assert main([*flags, "--learners=1", "--reward-scale=1e30", "--checkpoint-every=1", "--out=run"]) == 1
    assert "q_loss is inf by step 1" in capsys.readouterr().err
    assert checkpoints_of(Path("run")) == []


@pytest.fixture
def refusal(capsys, monkeypatch):
    monkeypatch.setattr(shoal, "start", lambda: pytest.fail("a run was started"))

    def refusal(*arguments):
        assert main(arguments) == 2
        assert not Path("outputs").exists()
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--env=CartPole-v1", "--env CartPole-v1 needs --data"),
        ("--unit-actions", "needs --data"),
        ("--learners=4 --batch=3", "--batch 3 is too small"),
        ("--hosts=2", "--hosts 2 needs at least as many --learners"),
        ("--expectile=1.5", "--expectile must be"),
        ("--data=absent.npz", "absent.npz does not exist"),
    ],
)
def test_bad_options_start_nothing(refusal, arguments, message):
    assert message in refusal("offline", *arguments.split())


def test_data_of_another_environment_starts_nothing(refusal, flags):
    assert "has 3 numbers, but CartPole-v1 has 4" in refusal(*flags, "--env=CartPole-v1")


def test_a_resumed_folder_cannot_choose_a_module_to_import(refusal, finished, monkeypatch):
    saved = Path(shutil.copytree(finished, "theirs"), "options.json")
    saved.write_text(saved.read_text().replace("Pendulum-v1", "theirs.mine:Pendulum-v1"))
    Path("theirs/mine.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(".")
    assert "add --env theirs.mine:Pendulum-v1" in refusal("offline", "--resume", "--out=theirs")
    assert not Path("ran").exists()


def test_a_run_is_not_resumed_with_other_settings_or_data(refusal, finished):
    resume = "offline", "--resume", f"--out={finished}"
    assert "--algo was iql and is bc" in refusal(*resume, "--algo=bc")
    assert "its data has changed" in refusal(*resume, f"--data={record('other.npz', 'Pendulum-v1', 400)}")


@pytest.mark.parametrize("flag", ["--help", "--data=absent.npz", "--steps=0"])
def test_help_and_early_errors_need_neither_torch_nor_numpy(flag):
    command = [sys.executable, "-X", "importtime", "-m", "shoal", "offline", flag]
    imports = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "shoal.recipes.offline" in imports
    assert not re.search(r"\| +(torch|numpy|gymnasium)$", imports, re.M)
