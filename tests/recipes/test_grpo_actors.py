"""Samplers against plain transformers, and trainers against TRL and against each other."""

import dataclasses
import itertools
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

import shoal
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._model.checks import checked, with_adapters_rank
from shoal.recipes.grpo._model.pretrained import Pretrained, find
from shoal.recipes.grpo._sampling.sampler import TransformersSampler
from shoal.recipes.grpo._training.batch import make_batch
from shoal.recipes.grpo._training.parallel import whole
from shoal.recipes.grpo._training.reference import Reference
from shoal.recipes.grpo._training.trainer import Trainer

# With its default, Adam makes a whole step of the rounding error in a gradient that is nearly zero.
ADAM_EPSILON = 1e-4
# A budget that cuts groups in two, and gives ranks different numbers of passes.
OPTIONS = Options(group=4, max_new_tokens=4, temperature=0.8, lr=1e-3, micro_batch_tokens=14, dtype="float32")
TEXTS = ["say", "please please say now", "say 1", "now say 0"]
PROMPTS = list(map(tokens_of, TEXTS))
REQUESTS = [(prompt, seed) for seed, prompt in enumerate(PROMPTS)]
REWARDS = np.array([[1.0, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1], [0, 1, 1, 1]])


@pytest.fixture(scope="module")
def start(tiny_model):
    return Pretrained("tiny", tiny_model)


@pytest.fixture(scope="module")
def sampler(start):
    return TransformersSampler(start, OPTIONS)


def plain_log_probs(model, rollouts, row, copy):
    prompt = rollouts.prompts[row]
    completion = rollouts.tokens[row, copy, : rollouts.lengths[row, copy]].tolist()
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / OPTIONS.temperature).log_softmax(dim=1)[range(len(completion)), completion]


def test_samples_stop_at_the_end_token_and_carry_their_log_probs(sampler):
    rollouts = sampler.sample(REQUESTS)
    assert rollouts.lengths.min() < rollouts.lengths.max() == OPTIONS.max_new_tokens
    for row, copy in itertools.product(range(len(PROMPTS)), range(OPTIONS.group)):
        length = rollouts.lengths[row, copy]
        *body, last = rollouts.tokens[row, copy, :length]
        assert 0 not in body
        assert last == 0 or length == OPTIONS.max_new_tokens
        assert rollouts.truncated[row, copy] == (last != 0)
        expected = plain_log_probs(sampler.policy.model, rollouts, row, copy).detach()
        np.testing.assert_allclose(rollouts.log_probs[row, copy, :length], expected.numpy(), atol=1e-5)


def test_samples_follow_the_models_distribution(start):
    sampler = TransformersSampler(start, dataclasses.replace(OPTIONS, group=4000, max_new_tokens=1))
    rollouts = sampler.sample(REQUESTS[:2])  # so many that the prompts go one by one
    for tokens, log_probs in zip(rollouts.tokens, rollouts.log_probs, strict=True):
        _, first, counts = np.unique(tokens, return_index=True, return_counts=True)
        np.testing.assert_allclose(counts / 4000, np.exp(log_probs.flat[first]), atol=0.03)


def test_samples_depend_on_the_seed_but_not_on_the_rest_of_the_batch(sampler):
    texts = sampler.sample(REQUESTS).texts
    assert sampler.sample(REQUESTS[2:]).texts == texts[2:]
    assert sampler.sample([(prompt, 9) for prompt in PROMPTS]).texts != texts
    assert sampler.sample([]).tokens.shape == (0, OPTIONS.group, OPTIONS.max_new_tokens)


def test_answers_equal_transformers_greedy_search(sampler, tiny_model):
    rollouts = sampler.answer(PROMPTS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    for prompt, [text] in zip(rollouts.prompts, rollouts.texts, strict=True):
        tokens = sampler.policy.model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
        assert text == tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def test_a_reward_sees_all_special_tokens_but_the_stop_and_the_pad(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "tagged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["now"], "pad_token": "please"})
    tokenizer.save_pretrained(folder)
    rollouts = TransformersSampler(Pretrained("tagged", folder), OPTIONS).sample(REQUESTS)
    assert set(tokens_of("now please")) <= set(rollouts.tokens.flat)
    for texts, group in zip(rollouts.texts, rollouts.tokens.tolist(), strict=True):
        shown = [[token for token in tokens if token not in tokens_of("<end> please")] for tokens in group]
        assert list(map(tokens_of, texts)) == shown


def test_samplers_and_the_reference_avoid_cudnn_attention_and_free_a_shared_gpu(start, monkeypatch):
    freed = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    for role in Reference, TransformersSampler:
        torch.backends.cuda.enable_cudnn_sdp(True)
        role(start, OPTIONS)
        assert not torch.backends.cuda.cudnn_sdp_enabled()

    rollouts = TransformersSampler(start, OPTIONS).sample(REQUESTS)
    assert not freed
    colocated = TransformersSampler(start, dataclasses.replace(OPTIONS, colocate=True))
    colocated.sample(REQUESTS)
    colocated.answer(PROMPTS)
    Reference(start, OPTIONS).annotate(make_batch(rollouts, REWARDS, OPTIONS))
    assert len(freed) == 3


SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "initializer_range": 0.5, "pad_token_id": None, "eos_token_id": 0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}


@pytest.mark.parametrize(
    "config",
    [
        transformers.Phi3Config(
            **SIZES, max_position_embeddings=64, original_max_position_embeddings=8, rope_parameters=LONGROPE
        ),
        transformers.Llama4TextConfig(
            **SIZES,
            head_dim=8,
            num_key_value_heads=2,
            moe_layers=[],
            no_rope_layers=[0],
            floor_scale=8,
            intermediate_size_mlp=16,
        ),
    ],
    ids=["longrope", "attention temperature"],
)
def test_a_model_is_limited_to_lengths_at_which_its_batch_changes_nothing(tiny_model, tmp_path, config):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    start = checked(find(str(folder)))
    sampler = TransformersSampler(start, OPTIONS)

    def error_beside(longest):
        rollouts = sampler.sample([([2], 0), ([3] * (longest - OPTIONS.max_new_tokens), 0)])
        pairs = [(plain_log_probs(sampler.policy.model, rollouts, 0, copy), copy) for copy in range(4)]
        return max(
            abs(one.detach().numpy() - rollouts.log_probs[0, copy, : len(one)]).max() for one, copy in pairs
        )

    assert error_beside(start.limit.tokens) < 1e-4 < error_beside(2 * start.limit.tokens)


class Bench:
    """Makes trainers one after another, which spares the tests a start of torch for each."""

    def train(self, start, options, *batches):
        self.trainer = Trainer(start, options)
        for group in self.trainer._optimizer.adam.param_groups:
            group["eps"] = ADAM_EPSILON
        return [(self.trainer.step(batch), *self.state()) for batch in batches]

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
def test_two_trainers_make_the_same_update_as_one(meshes, start, sampler, tmp_path, fsdp, lora):
    options = dataclasses.replace(OPTIONS, algo="dapo", updates=2, lora=lora)
    # Even shares; uneven ones, with no advantage on the second rank; no rows there; no advantage anywhere.
    batches = [
        make_batch(sampler.sample(REQUESTS[rows]), REWARDS[rows], options)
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


def test_every_role_goes_on_from_saved_adapters(meshes, tiny_model, sampler, tmp_path):
    one, options = meshes[0], dataclasses.replace(OPTIONS, lora=2, lr=0.05, kl=0.1)
    batch = make_batch(rollouts := sampler.sample(REQUESTS), REWARDS, options)
    [[(_, _, first_stage)]] = one.all(Bench.train)(find(str(tiny_model)), options, batch).result()
    one.all(Bench.save)(tmp_path).result()

    start = checked(find(str(tmp_path / "model")))
    assert with_adapters_rank(OPTIONS, start).lora == 2
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    expected = plain_log_probs(saved, rollouts, 0, 0).detach().numpy()
    assert abs(expected - rollouts.log_probs[0, 0, : len(expected)]).max() > 0.01
    referred = Reference(start, options).annotate(batch).reference_log_probs[0, 0, : len(expected)]
    np.testing.assert_allclose(referred, expected, atol=1e-5)
    held = TransformersSampler(start, options).policy.trained().values()
    torch.testing.assert_close(torch.cat([weight.flatten() for weight in held]), first_stage)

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

    mask = seen["completion_mask"]
    padded = torch.nn.functional.pad(
        seen["completion_ids"] * mask, (0, options.max_new_tokens - mask.shape[1])
    )
    prompts = [
        ids[real == 1].tolist() for ids, real in zip(seen["prompt_ids"], seen["prompt_mask"], strict=True)
    ]
    rollouts = dataclasses.replace(
        TransformersSampler(start, options).sample(REQUESTS[:3]),
        prompts=prompts[:: options.group],
        tokens=padded.reshape(*rewards.shape, -1).numpy(),
        lengths=mask.sum(dim=1).reshape(rewards.shape).numpy(),
    )
    reference = Reference(start, options)
    everything = reference.annotate(make_batch(rollouts, rewards, dataclasses.replace(options, kl=1.0)))
    batch = make_batch(
        dataclasses.replace(rollouts, log_probs=everything.reference_log_probs), rewards, options
    )
    [[(figures, gradient, _)]] = (
        meshes[0].all(Bench.train)(start, options, reference.annotate(batch)).result()
    )

    np.testing.assert_allclose(batch.advantages.flatten(), seen["advantages"].numpy(), atol=1e-6)
    assert figures["clipped"] > 0
    assert figures["loss"] == pytest.approx(last["loss"], abs=1e-4)
    torch.testing.assert_close(
        gradient, last["gradient"] / max(1, last["gradient"].norm()), atol=1e-4, rtol=0
    )
