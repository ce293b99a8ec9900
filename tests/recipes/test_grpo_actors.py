"""Trainers against TRL and against each other."""

import dataclasses
import shutil

import datasets
import huggingface_hub.constants
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
import transformers
import trl
from recipes.conftest import tokens_of
from recipes.made_up_episodes import as_sampled_by, episode_of, plain_scores, trace_of, traces_of
from recipes.test_grpo_passes import saved_model

import shoal
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._model.checks import checked, with_adapters_rank
from shoal.recipes.grpo._model.pretrained import Pretrained, find
from shoal.recipes.grpo._training.batch import batch_to_score, make_batch
from shoal.recipes.grpo._training.parallel import whole
from shoal.recipes.grpo._training.reference import Reference
from shoal.recipes.grpo._training.trainer import Trainer
from shoal.rollouts import Episode

# With its default, Adam makes a whole step of the rounding error in a gradient that is nearly zero.
ADAM_EPSILON = 1e-4
# A budget that cuts groups in two, and gives ranks different numbers of passes.
OPTIONS = Options(group=4, max_new_tokens=4, temperature=0.8, lr=1e-3, micro_batch_tokens=14, dtype="float32")
TEXTS = ["say", "please please say now", "say 1", "now say 0"]
REWARDS = np.array([[1.0, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1], [0, 1, 1, 1]])


@pytest.fixture(scope="module")
def start(tiny_model):
    return Pretrained("tiny", tiny_model)


@pytest.fixture(scope="module")
def groups(start):
    """In each, two episodes of one turn, one of two turns, and one of two traces."""
    rng = np.random.default_rng(0)

    def some():
        return rng.integers(0, 8, rng.integers(1, 5)).tolist()

    made = [
        [
            *(episode_of(prompt, some()) for _ in range(2)),
            episode_of(prompt, some(), some(), some()),
            Episode([trace_of(prompt, some()), trace_of(prompt + some(), some())]),
        ]
        for prompt in map(tokens_of, TEXTS)
    ]
    return as_sampled_by(start.model(), made, OPTIONS.temperature)


def test_the_reference_avoids_cudnn_attention_and_frees_a_shared_gpu(start, groups, monkeypatch):
    freed = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    torch.backends.cuda.enable_cudnn_sdp(True)
    Reference(start, OPTIONS).annotate(make_batch(groups, REWARDS, OPTIONS))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert len(freed) == 1


class Bench:
    """Makes trainers one after another, which spares the tests a start of torch for each."""

    def train(self, start, options, *batches):
        self.trainer = Trainer(start, options)
        for group in self.trainer._optimizer.adam.param_groups:
            group["eps"] = ADAM_EPSILON
        return [(self.trainer.step(batch), *self.state()) for batch in batches]

    def score(self, batch, method, start):
        return method(Reference(start, OPTIONS), batch)

    def make_batch(self, *arguments):
        return make_batch(*arguments)

    def state(self):
        weights = self.trainer.trained().values()
        gradient = torch.cat([whole(weight.grad).flatten() for weight in weights])
        return gradient, torch.cat([whole(weight.detach()).flatten() for weight in weights])

    def save(self, folder):
        self.trainer.save_checkpoint(folder / "checkpoint")
        self.trainer.save_model(folder / "model")

    def uses_cudnn_attention(self):
        return torch.backends.cuda.cudnn_sdp_enabled()

    def listens_on(self):
        sockets = psutil.Process().net_connections()
        return {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}

    def go_on(self, folder, batch):
        self.trainer.load_checkpoint(folder / "checkpoint")
        return self.trainer.step(batch), *self.state()


@pytest.fixture(scope="module")
def meshes():
    with shoal.start() as cluster:
        yield cluster.spawn(Bench, 1)(), cluster.spawn(Bench, 2)()


def assert_same_step(got, expected):
    for name in "loss", "gradient_norm", "clipped":
        assert got[0][name] == pytest.approx(expected[0][name], rel=1e-4, abs=1e-6)
    torch.testing.assert_close(got[1:], expected[1:], atol=2e-5, rtol=0)


@pytest.mark.timeout(180)
@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_trainers_make_the_same_update_as_one(meshes, start, groups, tmp_path, fsdp, lora):
    options = dataclasses.replace(OPTIONS, algo="dapo", updates=2, lora=lora)
    # Even shares; uneven ones, with no advantage on the second rank; no rows there; no advantage anywhere.
    batches = [
        make_batch(groups[rows], REWARDS[rows], options)
        for rows in (slice(4), slice(3), slice(1), slice(2, 3))
    ]
    one, two = meshes
    [expected] = one.all(Bench.train)(start, options, *batches).result()
    assert expected[0][0]["gradient_norm"] > 0
    parallel = dataclasses.replace(options, fsdp=fsdp)
    for steps in two.all(Bench.train)(start, parallel, *map(shoal.rows, batches)).result():
        for got, wanted in zip(steps, expected, strict=True):
            assert_same_step(got, wanted)

    # What two save, one can go on from, and transformers can load.
    two.all(Bench.save)(tmp_path).result()
    one.all(Bench.train)(start, options)
    [next_of_two, _] = two.all(Bench.go_on)(tmp_path, shoal.rows(batches[0])).result()
    assert_same_step(one.all(Bench.go_on)(tmp_path, batches[0]).result()[0], next_of_two)
    if lora:
        (tmp_path / "tiny").symlink_to(start.folder)
    else:  # tied weights are written once
        assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "model/model.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    trained = [weight.flatten() for name, weight in saved.named_parameters() if not lora or "lora_" in name]
    torch.testing.assert_close(torch.cat(trained), expected[-1][2], atol=2e-5, rtol=0)


def test_a_batch_goes_unread_through_the_teacher_and_the_reference_to_the_trainers(
    meshes, start, groups, tmp_path
):
    (one, two), teacher = meshes, saved_model(tmp_path, "llama")
    options = dataclasses.replace(OPTIONS, teacher="large", kl=0.1)
    groups = [*groups[:3], [Episode(ending="error"), *groups[3][1:]]]
    batch = one.one(Bench.make_batch)(groups, REWARDS, options)
    for method, model in (Reference.teach, teacher), (Reference.annotate, start):
        batch = two.map(Bench.score)(shoal.rows(batch, cost="cost"), method, model)
    [(figures, *_)], _ = two.all(Bench.train)(start, options, shoal.rows(batch, cost="cost")).result()

    model = teacher.model().requires_grad_(False)
    taught = [
        [
            sum(float(plain_scores(model, one, OPTIONS.temperature)[0].sum()) for one in episode.traces)
            for episode in group
        ]
        for group in groups
    ]
    sampled, whole = sum(sum(trace.log_probs) for trace in traces_of(groups)), batch_to_score(groups)
    assert figures["teacher_kl"] == pytest.approx((sampled - np.sum(taught)) / whole.lengths.sum(), abs=1e-4)
    assert figures["kl"] == pytest.approx(0, abs=1e-6)
    means = two.map(Bench.score)(shoal.rows(whole, cost="cost"), Reference.mean_log_probs, teacher).result()
    np.testing.assert_allclose(means, taught / np.where(whole.lengths, whole.lengths, np.nan), atol=1e-4)


def test_trainers_listen_on_loopback_only_and_avoid_cudnn_attention(meshes, start):
    meshes[1].all(Bench.train)(start, OPTIONS)
    assert meshes[1].all(Bench.listens_on)().result() == [{"127.0.0.1"}] * 2
    assert meshes[1].all(Bench.uses_cudnn_attention)().result() == [False] * 2


def test_generation_settings_that_transformers_will_not_save_are_kept(meshes, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "base")
    (folder / "generation_config.json").write_text(settings := '{"do_sample": false, "temperature": 0.5}')
    meshes[0].all(Bench.train)(Pretrained("base", folder), OPTIONS)
    meshes[0].all(Bench.save)(tmp_path).result()
    assert (tmp_path / "model/generation_config.json").read_text() == settings
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")


def test_trainers_and_the_reference_go_on_from_saved_adapters(meshes, tiny_model, groups, tmp_path):
    one, options = meshes[0], dataclasses.replace(OPTIONS, lora=2, lr=0.05)
    batch = make_batch(groups, REWARDS, options)
    [[(_, _, first_stage)]] = one.all(Bench.train)(find(str(tiny_model)), options, batch).result()
    one.all(Bench.save)(tmp_path).result()

    start = checked(find(str(tmp_path / "model")))
    assert with_adapters_rank(OPTIONS, start).lora == 2
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    expected = plain_scores(saved, groups[0][0].traces[0], OPTIONS.temperature)[0].detach().numpy()
    log_probs = Reference(start, options).annotate(batch).tails[0][0].log_probs
    assert abs(expected - log_probs["sampler"]).max() > 0.01
    np.testing.assert_allclose(log_probs["reference"], expected, atol=1e-5)

    [[(_, _, second_stage)]] = one.all(Bench.train)(start, options, batch).result()
    assert 0 < (second_stage - first_stage).abs().max() <= options.lr * 1.001
    one.all(Bench.save)(tmp_path / "second").result()
    assert find(str(tmp_path / "second/model")).folder == tiny_model


TRL_SETTINGS = {
    "grpo": {"loss_type": "grpo"},
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.05},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
}


@pytest.mark.parametrize("kl", [0.0, 0.5])
@pytest.mark.parametrize("algo", TRL_SETTINGS)
def test_the_loss_and_the_gradient_equal_trls(meshes, start, tmp_path, monkeypatch, algo, kl):
    """TRL samples and updates three times; a trainer gets the same samples. Later updates are clipped."""
    monkeypatch.setenv("CI", "1")  # either of these stops TRL's usage report
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    rewards = REWARDS[[0, 1, 3]]  # TRL keeps the groups of equal rewards that DAPO drops
    options = dataclasses.replace(OPTIONS, algo=algo, kl=kl, updates=3, lr=0.01)
    if algo == "cispo":  # low enough to be reached
        options = dataclasses.replace(options, clip_high=0.05)
    seen, last = {}, {}

    class Watched(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            seen.update(made := super()._generate_and_score_completions(inputs))
            return made

        def compute_loss(self, *arguments, **keywords):
            loss = super().compute_loss(*arguments, **keywords)
            gradient = torch.autograd.grad(loss, list(self.model.parameters()), retain_graph=True)
            last.update(loss=loss.item(), gradient=torch.cat([piece.flatten() for piece in gradient]))
            return loss

    settings = trl.GRPOConfig(
        output_dir=tmp_path,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        gradient_checkpointing=False,
        per_device_train_batch_size=rewards.size,
        num_generations=options.group,
        max_completion_length=options.max_new_tokens,
        temperature=options.temperature,
        max_steps=options.updates,
        num_iterations=options.updates,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        adam_beta2=0.99,
        adam_epsilon=ADAM_EPSILON,
        beta=kl,
        use_bias_correction_kl=False,
        **TRL_SETTINGS[algo],
    )
    Watched(
        str(start.folder),
        lambda completions, **_: rewards.flatten().tolist(),
        settings,
        datasets.Dataset.from_dict({"prompt": TEXTS[:3]}),
    ).train()

    prompts, completions = (
        [ids[real == 1].tolist() for ids, real in zip(seen[f"{part}_ids"], seen[f"{part}_mask"], strict=True)]
        for part in ("prompt", "completion")
    )
    episodes = list(map(episode_of, prompts, completions))
    groups = [episodes[at : at + options.group] for at in range(0, rewards.size, options.group)]
    batch = make_batch(as_sampled_by(start.model(), groups, options.temperature), rewards, options)
    batch = Reference(start, options).annotate(batch)
    [[(figures, gradient, _)]] = meshes[0].all(Bench.train)(start, options, batch).result()

    np.testing.assert_allclose(batch.advantages.flatten(), seen["advantages"].numpy(), atol=1e-6)
    assert figures["clipped"] > 0
    assert figures["loss"] == pytest.approx(last["loss"], abs=1e-4)
    torch.testing.assert_close(
        gradient, last["gradient"] / max(1, last["gradient"].norm()), atol=1e-4, rtol=0
    )
