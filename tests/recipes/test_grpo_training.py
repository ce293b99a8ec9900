"""Whole runs on a tiny model, which has to learn to say 2."""

import itertools
import json
import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest
import transformers
from recipes.conftest import lines_of, save_tiny_model
from scripting import script_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shoal.recipes import BadInput, grpo
from shoal.recipes.grpo import _job

SETTINGS = {"steps": 15, "lr": 0.01, "max_new_tokens": 1}


# Makes the run wait where a test wants to strike: at the given call, while the file `hold` exists.
def holding_reward():
    calls, hold = itertools.count(1), pathlib.Path("hold")

    def score(completions, answer, **_):
        if len(completions) > 1 and str(next(calls)) in (hold.read_text().split() if hold.exists() else ()):
            print("holding", flush=True)
            pathlib.Path("held").touch()
            while pathlib.Path("held").exists():
                time.sleep(0.01)
        rewards = [float(text.endswith(str(answer[0]))) for text in completions]
        return [*rewards[:-1], None] if len(completions) > 1 else rewards


def greedy_answer(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits = model(tokenizer("please say now", return_tensors="pt").input_ids).logits
    return tokenizer.decode(logits[0, -1].argmax())


class Run:
    def __init__(self, folder, *flags):
        self.folder, self.output = folder, ""
        self._environment = os.environ | {"SHOAL_RUNS_DIR": str(folder / "runs")}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "shoal", "grpo", *flags],
            cwd=folder,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def until(self, text):
        for line in self.process.stdout:
            self.output += line
            if text in line:
                return
        pytest.fail(self.output)

    def release(self):
        while not (self.folder / "held").exists():
            assert self.process.poll() is None
        (self.folder / "held").unlink()

    def pid(self, mesh):
        command = [sys.executable, "-m", "shoal", "status", "--json"]
        workers = json.loads(subprocess.check_output(command, env=self._environment))["workers"]
        return next(one["pid"] for one in workers if one["mesh"] == mesh and one["phase"] != "dead")

    def finish(self, status=0):
        self.output += self.process.stdout.read()
        assert self.process.wait() == status, self.output
        return self.output


@pytest.fixture
def launch(tiny_model, prompt_file, tmp_path):
    (tmp_path / "mine.py").write_text(script_of(holding_reward))
    settings = SETTINGS | {"model": str(tiny_model), "data": str(prompt_file)}
    (tmp_path / "run.json").write_text(json.dumps(settings))
    runs = []

    def launch(*flags, config=True):
        runs.append(Run(tmp_path, *["--config=run.json"] * config, *flags))
        return runs[-1]

    yield launch
    for run in runs:
        run.process.kill()
        run.process.communicate()


@pytest.mark.timeout(300)
def test_the_command_trains_and_leaves_a_model_metrics_samples_and_a_plot(launch, tiny_model, tmp_path):
    # One prompt a step, so that a sampler, a trainer and a reference are always left without rows.
    flags = "--prompts=1 --group=8 --trainers=2 --fsdp --samplers=2 --colocate --kl=0.01 --eval-every=10"
    output = launch(*flags.split(), "--dtype=float32").finish()
    for expected in "step 15/15", "accuracy: 0.0% -> 100.0%", "Saved the model in outputs/grpo-1/model":
        assert expected in output
    assert "Warning" not in output
    assert "Nothing was learnt" not in output
    out = tmp_path / "outputs/grpo-1"
    assert greedy_answer(out / "model") == "2" != greedy_answer(tiny_model)

    steps = lines_of(out / "metrics.jsonl", "reward")
    assert [(line["step"], line["staleness"]) for line in steps] == [(step, 0) for step in range(1, 16)]
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert steps[-1]["kl"] > 0.01
    assert all(line["tokens_per_second"] > 0 for line in steps)
    assert all(line["flat_groups"] == (line["reward_std"] == 0) for line in steps)
    assert "\r" not in output
    assert max(line["drift"] for line in steps) < 1e-4
    assert [line["step"] for line in lines_of(out / "metrics.jsonl", "held_out")] == [0, 10, 15]
    board = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("reward")
    assert [event.value for event in board] == [line["reward"] for line in steps]
    assert (
        len([line for line in lines_of(out / "samples.jsonl", "reward") if line["split"] == "train"])
        == 15 * 8
    )
    assert (out / "reward.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_kills_and_preemption_leave_the_weights_as_they_would_have_been(launch, tmp_path):
    flags = "--reward=mine.py:score", "--prompts=1", "--group=8", "--checkpoint-every=4", "--updates=2"
    undisturbed = launch(*flags, "--out=calm").finish()
    failures = sum(line["reward_failures"] for line in lines_of(tmp_path / "calm/metrics.jsonl", "reward"))
    assert 15 == failures == len(lines_of(tmp_path / "calm/samples.jsonl", "failure"))
    assert "completions, which are left out. The first, for" in undisturbed

    (tmp_path / "hold").write_text("3 7")
    run = launch(*flags, "--out=rough")
    run.until("holding")
    os.kill(run.pid("sampler"), signal.SIGKILL)
    run.release()
    run.until("holding")
    run.process.kill()
    run.finish(-signal.SIGKILL)
    assert lines_of(tmp_path / "rough/metrics.jsonl", "reward")[-1]["restarts"] == 1
    (tmp_path / "held").unlink()

    run = launch("--out=rough", "--resume", config=False)
    run.until("holding")
    run.process.terminate()
    run.until("Step 6 is saved")
    run.release()
    assert "Resuming after step 4" in run.finish(128 + signal.SIGTERM)
    assert sorted(os.listdir(tmp_path / "rough/checkpoints")) == ["step-4", "step-6"]

    (tmp_path / "hold").unlink()
    assert "--seed was 0 and is 1" in launch(*flags, "--out=rough", "--resume", "--seed=1").finish(2)
    launch(*flags, "--out=rough", "--resume").finish()
    calm, rough = (tmp_path / name for name in ("calm", "rough"))
    assert (calm / "model/model.safetensors").read_bytes() == (rough / "model/model.safetensors").read_bytes()
    figures = [
        [(line["step"], line["reward"], line["loss"]) for line in lines_of(out / "metrics.jsonl", "reward")]
        for out in (calm, rough)
    ]
    assert figures[0] == figures[1]


@pytest.mark.slow
def test_a_trainers_death_leaves_the_weights_as_they_would_have_been(launch, tmp_path):
    flags = "--reward=mine.py:score", "--prompts=1", "--group=8", "--checkpoint-every=4", "--steps=8"
    launch(*flags, "--out=calm").finish()
    (tmp_path / "hold").write_text("3 10")  # before the first checkpoint, and in step 7
    run = launch(*flags, "--out=rough")
    for _ in range(2):
        run.until("holding")
        os.kill(run.pid("trainer"), signal.SIGKILL)
        run.release()
    output = run.finish()
    assert "The trainers go back to the start." in output
    assert "The trainers go back to step 4." in output
    calm, rough = (tmp_path / name / "model/model.safetensors" for name in ("calm", "rough"))
    assert calm.read_bytes() == rough.read_bytes()
    steps = lines_of(tmp_path / "rough/metrics.jsonl", "reward")
    assert [line["step"] for line in steps] == list(range(1, 9))
    assert [steps[-1][name] for name in ("rollbacks", "abandoned_groups", "restarts")] == [2, 6, 0]


@pytest.mark.slow
def test_sampling_runs_ahead_within_its_bound_and_outlives_a_sampler(launch, tmp_path):
    (tmp_path / "hold").write_text("21")
    flags = "--reward=mine.py:score --steps=30 --group=8 --staleness=2 --lora=4 --lr=0.02 --out=out"
    run = launch(*flags.split())
    run.until("holding")
    os.kill(run.pid("sampler"), signal.SIGKILL)
    run.release()
    run.finish()
    steps = lines_of(tmp_path / "out/metrics.jsonl", "reward")
    assert max(line["staleness"] for line in steps) == 2
    assert (len(steps), steps[-1]["restarts"]) == (30, 1)
    before, after = (line["held_out"] for line in lines_of(tmp_path / "out/metrics.jsonl", "held_out"))
    assert (before, after) == (0, 1)
    assert (tmp_path / "out/model/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_without_pushes_the_trainers_change_but_the_samplers_do_not(tiny_model, prompt_file, tmp_path):
    options = grpo.Options(model=tiny_model, data=prompt_file, out=tmp_path / "out", push=False, **SETTINGS)
    result = grpo.train(options)
    assert result.score_after == result.score_before
    assert (result.model / "model.safetensors").read_bytes() != (
        tiny_model / "model.safetensors"
    ).read_bytes()


class Stop(Exception):
    pass


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_dapo_fills_its_steps_and_resumes_exactly_after_a_callback_stops_it(
    tiny_model, prompt_file, tmp_path
):
    def stop(step, figures):
        seen.append((step, figures))
        if step == 3:
            raise Stop

    def options(out):
        given = SETTINGS | {"steps": 6, "prompts": 3, "algo": "dapo", "resume": True}
        return grpo.Options(model=tiny_model, data=prompt_file, out=tmp_path / out, **given)

    seen = []
    with pytest.raises(Stop):
        grpo.train(options("stopped"), stop)
    assert [{"version": 1, "step": step} | one for step, one in seen] == lines_of(
        tmp_path / "stopped/metrics.jsonl", "step"
    )
    models = [grpo.train(options(out)).model / "model.safetensors" for out in ("stopped", "whole")]
    assert models[0].read_bytes() == models[1].read_bytes()
    steps = lines_of(tmp_path / "whole/metrics.jsonl", "reward")
    assert all(line["resampled"] <= 9 for line in steps)
    assert any(line["resampled"] for line in steps[:3])
    varied = [round((3 + line["resampled"]) * (1 - line["flat_groups"])) for line in steps]
    assert max(varied) == 3
    assert all(count == 3 or line["resampled"] >= 3 for count, line in zip(varied, steps, strict=True))


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_a_model_comes_close_to_its_teacher_with_no_reward_and_no_answers(tiny_model, prompt_file, tmp_path):
    prompt_file.write_text(prompt_file.read_text().replace(', "answer": 2', ""))
    given = SETTINGS | {"steps": 25, "group": 16, "max_new_tokens": 2, "trainers": 2}
    teacher = save_tiny_model(tmp_path / "teacher", width=32)
    result = grpo.train(
        grpo.Options(model=tiny_model, teacher=teacher, data=prompt_file, out=tmp_path / "out", **given)
    )
    gaps = [line["teacher_kl"] for line in lines_of(tmp_path / "out/metrics.jsonl", "teacher_kl")]
    assert sum(gaps[-5:]) / 5 < gaps[0] / 3
    assert result.learnt
    assert result.score_before < result.score_after < 0


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_a_sharded_teacher_adds_to_a_reward_as_a_whole_one_does(tiny_model, prompt_file, tmp_path):
    given = SETTINGS | {"steps": 3, "prompts": 1, "group": 16, "max_new_tokens": 2, "dtype": "float32"}
    given |= {"teacher": save_tiny_model(tmp_path / "teacher", width=32), "reward": "exact"}
    figures = []
    for name, layout in ("whole", {}), ("sharded", {"trainers": 2, "fsdp": True}):
        grpo.train(grpo.Options(model=tiny_model, data=prompt_file, out=tmp_path / name, **given, **layout))
        steps = lines_of(tmp_path / name / "metrics.jsonl", "reward")
        figures.append([line[key] for line in steps for key in ("reward", "teacher_kl", "gradient_norm")])
        assert all(line["gradient_norm"] > 0 for line in steps)
    assert figures[1] == pytest.approx(figures[0], rel=1e-2)


def flat_rewards():
    def score(completions, number, **_):
        return [float(at * (number[0] % 2)) for at in range(len(completions))]


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_resampling_behind_stale_steps_neither_repeats_nor_skips_a_prompt_at_a_resume(tiny_model, tmp_path):
    def stop(step, figures):
        if step == 3:
            raise Stop

    words = itertools.product(["please", "say", "now", "2"], repeat=3)
    rows = [{"prompt": " ".join(one), "number": number} for number, one in enumerate(words)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "mine.py").write_text(script_of(flat_rewards))
    given = SETTINGS | {"steps": 6, "prompts": 2, "algo": "dapo", "staleness": 2, "held_out": 1}
    given |= {"data": tmp_path / "rows.json", "reward": f"{tmp_path}/mine.py:score", "resume": True}
    options = grpo.Options(model=tiny_model, out=tmp_path / "out", **given)
    with pytest.raises(Stop):
        grpo.train(options, stop)
    grpo.train(options)

    steps = lines_of(tmp_path / "out/metrics.jsonl", "reward")
    seen = [row for line in lines_of(tmp_path / "out/batches.jsonl", "rows") for row in line["rows"]]
    assert any(line["resampled"] for line in steps[:3])
    assert 0 < max(line["staleness"] for line in steps) <= 2
    assert len(seen) == len(set(seen)) == sum(2 + line["resampled"] for line in steps)
    place = json.loads((tmp_path / "out/checkpoints/step-6/checkpoint.json").read_text())["place"]
    assert place == {"next": len(seen), "unused": []}


def dying_rewards():
    calls = itertools.count(1)

    def ten(completions):
        return [10] * len(completions)

    def dying(completions):
        if next(calls) > 13:  # after a held-out prompt and 12 steps
            raise ConnectionError("the judge is down")
        return [1] * len(completions)


@pytest.mark.timeout(180)
def test_a_run_says_that_it_learns_nothing_and_stops_when_its_reward_dies(launch, tmp_path):
    (tmp_path / "mine.py").write_text(script_of(dying_rewards))
    output = launch(
        *["--reward=mine.py:ten", "--reward=mine.py:dying", "--prompts=1", "--held-out=1", "--out=out"]
    ).finish(1)
    assert "Nothing has been learnt in 10 steps: every completion got a reward of 11, and" in output
    assert "Step 12 is saved" in output
    assert "has stopped working, even on what it scored before: dying: ConnectionError" in output
    assert not (tmp_path / "out/model").exists()
    last = lines_of(tmp_path / "out/metrics.jsonl", "reward")[-1]
    assert [last[name] for name in ("step", "reward/ten", "reward/dying", "flat_groups")] == [12, 10, 1, 1]
    samples = [line for line in lines_of(tmp_path / "out/samples.jsonl", "reward") if line["step"] == 12]
    assert 0 < last["truncated"] == sum(bool(line["completion"]) for line in samples) / len(samples)


@pytest.mark.slow
def test_a_run_that_learnt_nothing_ends_by_saying_so(tiny_model, prompt_file, tmp_path, capsys):
    options = grpo.Options(
        model=tiny_model, data=prompt_file, out=tmp_path / "out", temperature=1e-3, **SETTINGS
    )
    assert not grpo.train(options).learnt
    assert "Nothing was learnt in this run: every completion got a reward of 0" in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_that_looks_ahead_is_refused_before_anything_is_written(tiny_model, prompt_file, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertGenerationConfig(vocab_size=len(tokenizer), **sizes)
    for part in tokenizer, transformers.BertGenerationDecoder(config):
        part.save_pretrained(tmp_path / "encoder")
    options = grpo.Options(model=tmp_path / "encoder", data=prompt_file, out=tmp_path / "out", **SETTINGS)
    with pytest.raises(BadInput, match=r"bert-generation model .* attend to later ones$"):
        grpo.train(options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_folder_that_the_trainers_do_not_see_is_refused(tiny_model, prompt_file, tmp_path, monkeypatch):
    def as_on_another_host(*arguments):
        (tmp_path / "out/.lock").unlink()
        return spawn_roles(*arguments)

    spawn_roles = _job.spawn_roles
    monkeypatch.setattr(_job, "spawn_roles", as_on_another_host)
    with pytest.raises(BadInput, match="Put --out on a shared file system"):
        grpo.train(grpo.Options(model=tiny_model, data=prompt_file, out=tmp_path / "out", **SETTINGS))
