"""The trainer's options, its memory, and what is said when there is none left."""

import dataclasses
import functools
import math
import re
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from recipes.made_up_episodes import as_sampled_by, episode_of, plain_scores, trace_of
from recipes.test_grpo_passes import saved_model

import shoal
from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._model import memory
from shoal.recipes.grpo._model.checks import with_adapters_rank
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._out_of_memory import explaining_memory
from shoal.recipes.grpo._roles import _TUNING
from shoal.recipes.grpo._training.batch import batch_to_score, make_batch
from shoal.recipes.grpo._training.optimizer import learning_rate
from shoal.recipes.grpo._training.reference import Reference
from shoal.recipes.grpo._training.trainer import Trainer
from shoal.rollouts import Episode

OPTIONS = Options(lr=1e-2, dtype="float32")
TRAINERS_ADVICE = "a trainer ran out of memory while training.*--micro-batch-tokens"
FREES_AT_ONCE = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that each peak is its own


def batch_of(*lengths):
    """One group."""
    rng = np.random.default_rng(0)
    return dataclasses.replace(
        batch_to_score([[episode_of([2, 3, 4], rng.integers(1, 8, one).tolist()) for one in lengths]]),
        advantages=np.linspace([1], [-1], len(lengths), axis=1, dtype=np.float32),
        weights=np.full((1, len(lengths)), 1 / sum(lengths), np.float32),
    )


def gradient_of(weights):
    return torch.cat([weight.grad.flatten() for weight in weights])


@pytest.fixture
def start(tiny_model):
    return Pretrained("tiny", tiny_model)


@pytest.fixture
def trainer_of(start, monkeypatch):
    """In this process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield lambda **options: Trainer(start, dataclasses.replace(OPTIONS, **options))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_the_rate_warms_up_and_follows_its_schedule(schedule, after_warmup):
    options = Options(lr=1, warmup=2, steps=6, schedule=schedule)
    rates = [learning_rate(step, options) for step in range(1, 7)]
    assert rates == pytest.approx([0.5, 1, *after_warmup], abs=1e-4)


def test_a_resumed_trainer_goes_on_exactly_in_bfloat16_and_follows_new_steps(trainer_of, tmp_path):
    options = {"dtype": "bfloat16", "warmup": 1, "schedule": "linear", "weight_decay": 0.1, "steps": 3}
    first, batch = trainer_of(**options), batch_of(5, 3)
    first.step(batch)
    first.step(batch)
    first.save_checkpoint(tmp_path)
    resumed, longer = trainer_of(**options), trainer_of(**options | {"steps": 5})
    for trainer in resumed, longer:
        trainer.load_checkpoint(tmp_path)
    assert [one.step(batch)["learning_rate"] for one in (first, resumed, longer)] == [0.005, 0.005, 0.0075]
    torch.testing.assert_close(resumed.weights(), first.weights(), atol=0, rtol=0)


def test_bfloat16_has_the_gradient_of_float32_and_loses_no_small_update(trainer_of, start, tmp_path):
    half, full = (trainer_of(dtype=dtype, lr=1e-6, micro_batch_tokens=8) for dtype in ("bfloat16", "float32"))
    figures = [trainer.step(batch_of(5, 3)) for trainer in (half, full)]
    gradients = [gradient_of(one.trained().values()) for one in (half, full)]
    assert half.model.dtype == torch.bfloat16
    assert torch.dist(*gradients) < 0.05 * gradients[1].norm()
    assert figures[0]["entropy"] == pytest.approx(figures[1]["entropy"], abs=0.02)
    assert 0 < figures[1]["entropy"] < math.log(8)

    half.save_model(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert 5e-7 < (saved.lm_head.weight - start.model().lm_head.weight).abs().median() < 2e-6


def assert_learns_as_plain(trainer, model, group):
    """From two episodes, with rewards of 1 and 0."""
    batch = make_batch(as_sampled_by(model, [group], 1), np.array([[1.0, 0]]), trainer.options)
    figures = trainer.step(batch)
    for episode, advantage in zip(group, batch.advantages[0], strict=True):
        log_probs = torch.cat([plain_scores(model, trace, 1)[0] for trace in episode.traces])
        (-advantage * log_probs.mean() / 2).backward()
    norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1))
    assert (figures["gradient_norm"], figures["drift"]) == pytest.approx((norm, 0), abs=1e-4)
    torch.testing.assert_close(gradient_of(trainer.trained().values()), gradient_of(model.parameters()))


@pytest.mark.parametrize("packs", [True, False])
def test_with_pad_equal_to_eos_each_sampled_eos_trains_and_tool_output_is_only_read(
    trainer_of, start, monkeypatch, packs
):
    if not packs:
        monkeypatch.setattr("shoal.recipes.grpo._training.packed_attention.FAMILIES", ())
    trainer, end = trainer_of(), 0  # which passes are padded with
    assert trainer.packs == packs
    group = [
        episode_of([2, end, 3], [5, end], [6, end, 4], [7, end]),
        episode_of([2, end, 3], [end], [7], [end]),
    ]
    assert_learns_as_plain(trainer, start.model(), group)


@pytest.mark.parametrize("algo", ["grpo", "gspo"])
@pytest.mark.parametrize("budget", [4, 100])
def test_rewritten_history_trains_each_sampled_token_once_in_the_context_it_saw(
    trainer_of, start, algo, budget
):
    # The second turn is shown the first's answer without its reasoning, which is 5 and 6.
    rewritten = Episode([trace_of([2, 3], [5, 6, 7, 0]), trace_of([2, 3, 7, 0, 4], [6, 0])])
    trainer = trainer_of(algo=algo, updates=1, micro_batch_tokens=budget)
    assert_learns_as_plain(trainer, start.model(), [rewritten, episode_of([2, 3], [7, 0])])


def test_gspo_has_one_ratio_for_an_episode_however_it_is_cut_into_traces(trainer_of, start):
    one_trace = episode_of([2, 3], [5, 0], [4], [6, 7, 0])
    two_traces = Episode([trace_of([2, 3], [5, 0]), trace_of([2, 3, 5, 0, 4], [6, 7, 0])])
    figures = []
    for episode in one_trace, two_traces:
        trainer = trainer_of(algo="gspo", clip_low=0.9, clip_high=9, micro_batch_tokens=4)
        groups = as_sampled_by(start.model(), [[episode, episode_of([2, 3], [7, 0])]], 1)
        figures.append(trainer.step(make_batch(groups, np.array([[1.0, 0]]), trainer.options)))
    for name in "loss", "gradient_norm":
        assert figures[1][name] == pytest.approx(figures[0][name], rel=1e-4)


def test_matrices_decay_and_norms_do_not(trainer_of):
    trainer = trainer_of(weight_decay=10)
    batch = make_batch([[episode_of([2], [0])] * 2], np.ones((1, 2)), OPTIONS)
    wanted = {name: one.detach() * (0.9 if one.ndim > 1 else 1) for name, one in trainer.trained().items()}
    trainer.step(batch)
    torch.testing.assert_close(trainer.trained(), wanted)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    "options",
    [
        {"save_dtype": "bfloat16"},
        {"lora": 2, "merge": True, "save_dtype": "bfloat16"},
        {"lora": 2, "merge": True, "lora_targets": "lm_head,v_proj", "lora_alpha": 7},
    ],
)
def test_a_saved_whole_model_scores_as_its_trainer_does(trainer_of, tmp_path, options):
    trainer, batch = trainer_of(lr=0.1, **options), batch_of(5, 5)
    [part], _ = trainer.plan(batch)
    before, _ = trainer.scores(batch, part)
    trainer.step(batch)
    trainer.save_model(tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()
    saved = Pretrained("saved", tmp_path)
    assert saved.model().dtype == getattr(torch, trainer.options.save_dtype)
    after, _ = Reference(saved, OPTIONS).scores(batch, part)
    assert (after - before).abs().max() > 0.3
    tolerance = 0.05 if "save_dtype" in options else 1e-4
    torch.testing.assert_close(after, trainer.scores(batch, part)[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lora": 2, "lora_targets": "q_proj,query"}, "no layer 'query'.*k_proj"), ({"merge": True}, "--lora")],
)
def test_adapter_options_that_would_do_nothing_are_refused(start, options, message):
    with pytest.raises(BadInput, match=message):
        with_adapters_rank(Options(**options), start)


@pytest.mark.parametrize(
    ("error", "place", "words"),
    [
        (
            torch.OutOfMemoryError("CUDA out of memory."),
            "sampler[1] in plain_generate()",
            "sampling.*--sampler-tokens",
        ),
        (MemoryError(), "reference[0] in annotate()", "log-probabilities.*--micro-batch-tokens"),
        (shoal.WorkerDied("trainer[0] ran out of memory during __init__()"), "", "loading.*--fsdp"),
    ],
)
def test_each_roles_lack_of_memory_gets_its_advice(error, place, words):
    error.add_note(place)
    with pytest.raises(shoal.Error, match=words), explaining_memory(OPTIONS):
        raise error


def test_the_kernels_kill_gets_advice_too(cgroup):
    join = cgroup("memory", ("memory.limit_in_bytes", "memory.max"), 400 << 20)
    program = [sys.executable, Path(__file__).with_name("hoarding_trainer.py")]
    run = subprocess.run(program, preexec_fn=join, capture_output=True, text=True, check=False)
    assert re.search(TRAINERS_ADVICE, run.stderr)


def test_other_errors_pass_unchanged():
    with pytest.raises(shoal.WorkerDied), explaining_memory(OPTIONS):
        raise shoal.WorkerDied("trainer[0] was killed by SIGKILL, but the kernel killed nothing for memory")


def status(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def leave(spare):
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + spare, resource.RLIM_INFINITY))


class Measured:
    def load(self, start, options, role=Trainer):
        """Returns the peak growth of memory other than mapped files, which ranks share."""
        sizes = [status("RssAnon")]
        with ThreadPoolExecutor(1) as thread:
            loading = thread.submit(role, start, options)
            while wait([loading], timeout=0.002).not_done:
                sizes.append(status("RssAnon"))
        self.role = loading.result()
        return max(sizes) - sizes[0]

    def step(self, batch):
        """Returns the peak growth of memory."""
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = status("VmRSS")
        self.role.step(batch)
        return status("VmHWM") - before

    def annotate(self, batch):
        return self.role.annotate(batch)

    def estimate(self):
        return self.role._token_bytes

    def call(self, function):
        function()

    def ignore_the_limit(self):
        memory.room = lambda device: 2**40


@pytest.fixture
def spawn():
    with shoal.start() as cluster:
        yield lambda count, env=_TUNING: cluster.spawn(Measured, count, name="trainer", env=env)()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_large_vocabulary_costs_little_and_memory_grows_linearly(spawn, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    trainer, peaks = spawn(1), []
    for vocabulary, length in (152_000, 8192), (50, 32768):
        start = saved_model(tmp_path / str(vocabulary), "llama", vocab_size=vocabulary, **sizes)
        trainer.all(Measured.load)(start, Options())
        peaks += trainer.all(Measured.step)(batch_of(length)).result()
    print(f"{peaks[0] / 1e6:.0f} MB for the vocabulary, {peaks[1] / 1e6:.0f} MB for the length")
    assert peaks[0] < 0.5e9
    assert peaks[1] < 32768**2  # not even a byte for each pair of tokens


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("limit", ["rlimit", "cgroup"])
def test_activations_are_recomputed_to_fit_and_a_failure_names_the_flag(cgroup, spawn, tmp_path, limit):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 24, "head_dim": 32}
    trainer, batch = spawn(1, FREES_AT_ONCE), batch_of(2048)
    trainer.all(Measured.load)(saved_model(tmp_path, "llama", **sizes), OPTIONS)
    _, half, kept = (
        trainer.all(Measured.step)(one).result()[0] for one in (batch_of(2), batch_of(1024), batch)
    )
    assert kept < 2.2 * half
    assert 0.6 < kept / 2048 / trainer.all(Measured.estimate)().result()[0] < 1.3

    if limit == "cgroup":
        confine = cgroup("memory", ("memory.limit_in_bytes", "memory.max"), kept * 3 // 4)
    else:
        confine = functools.partial(leave, kept // 2)
    trainer.all(Measured.call)(confine).result()
    [recomputed] = trainer.all(Measured.step)(batch).result()
    print(f"{half / 1e6:.0f}, {kept / 1e6:.0f} and, recomputed, {recomputed / 1e6:.0f} MB")
    assert recomputed < kept / 4
    if limit == "rlimit":
        trainer.all(Measured.ignore_the_limit)()
        with pytest.raises(shoal.Error, match=TRAINERS_ADVICE), explaining_memory(OPTIONS):
            trainer.all(Measured.step)(batch).result()


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
def test_sharded_models_score_and_learn_with_a_rank_that_has_no_rows(spawn, tmp_path, family):
    start, ranks = saved_model(tmp_path, family), spawn(2)
    sharded = dataclasses.replace(OPTIONS, fsdp=True, micro_batch_tokens=8)
    ranks.all(Measured.load)(start, sharded, Reference)
    got = ranks.map(Measured.annotate)(shoal.rows(batch_of(5, 3), cost="cost")).result()
    wanted = Reference(start, OPTIONS).annotate(batch_of(5, 3))
    for one, other in zip(*got.tails, *wanted.tails, strict=True):
        np.testing.assert_allclose(one.log_probs["reference"], other.log_probs["reference"], atol=1e-4)
    ranks.all(Measured.load)(start, dataclasses.replace(sharded, dtype="bfloat16"))
    ranks.all(Measured.step)(shoal.rows(batch_of(5, 3))).result()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_under_fsdp_no_rank_holds_the_whole_model(spawn, start, tmp_path):
    large = saved_model(tmp_path, "llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=32)
    whole, ranks = (tmp_path / "model.safetensors").stat().st_size / 2, spawn(4, FREES_AT_ONCE)
    sharded = dataclasses.replace(OPTIONS, fsdp=True, dtype="bfloat16")  # converted, so not just mapped
    ranks.all(Measured.load)(start, sharded, Reference)  # for its imports
    peaks = ranks.all(Measured.load)(large, sharded, Reference).result()
    print(f"{max(peaks) / 1e6:.0f} MB for a model of {whole / 1e6:.0f} MB")
    assert max(peaks) < 0.8 * whole
